"""A Prometheus on a cloud node scrapes the hubs, and a hybrid node through them."""

from contextlib import ExitStack

import pytest

from lab.host import CLUSTER_VERSION
from lab.vpc.instance import VpcLab
from support.gateway import cloud_node, own_fleet, roles
from support.host_firewall import join_closed
from support.joined import spec
from support.prometheus import needs_prometheus, prometheus_on, serving_metrics


@needs_prometheus
@pytest.mark.full
def test_it_reaches_a_node_behind_a_hard_nat_and_both_hubs(vpc: VpcLab) -> None:
    with ExitStack() as stack:
        sites = stack.enter_context(own_fleet(vpc))
        machine = sites.fleet(nat="hard", preinstalled=CLUSTER_VERSION)
        node = join_closed(sites, machine, spec(metrics={"listen": "overlay"}))
        leader, standby = roles(vpc, node)
        for hub in (leader, standby):
            stack.enter_context(serving_metrics(hub))
        cloud = stack.enter_context(cloud_node(vpc))
        addresses = (hub.machine.address for hub in (leader, standby))
        prometheus = stack.enter_context(prometheus_on(cloud, *addresses))
        prometheus.wait_for_data(
            f'nodegraft_healthy{{node="{node.name}"}}',
            f'nodegraft_hub_role{{role="gateway", instance=~"{leader.machine.address}:.*"}} == 1',
            f'nodegraft_hub_role{{role="standby", instance=~"{standby.machine.address}:.*"}} == 1',
        )
        assert prometheus.query(f'up{{node="{cloud.name}"}}') == []
