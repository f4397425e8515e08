"""A Prometheus on a hybrid node, with the shipped scrape example, rules and dashboard."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass

import pytest

from lab import addresses as at
from lab.host import CLUSTER_VERSION, wait_for
from lab.machine import install
from support.driver import SAVED_CONFIG
from support.groups import node_group
from support.host_firewall import join_closed, neighbour_of, private_network
from support.joined import spec
from support.node import KUBECTL, scrape
from support.overlay_cluster import OverlayCluster, OverlayNode
from support.prometheus import (
    Prometheus,
    dashboard_queries,
    needs_prometheus,
    pod_running,
    prometheus_on,
    rules,
    serving_metrics,
)
from support.streams import control_plane

PORT = 9641
LISTEN = spec(metrics={"listen": "overlay"})

pytestmark = needs_prometheus


@dataclass(frozen=True)
class Watched:
    node: OverlayNode
    prometheus: Prometheus


@pytest.fixture(scope="module")
def watched(mesh: OverlayCluster) -> Iterator[Watched]:
    hub = mesh.lab.hub
    machine = mesh.fleet(nat="easy", preinstalled=CLUSTER_VERSION)
    with serving_metrics(hub, to_overlay=True):
        node = join_closed(mesh, machine, LISTEN + spec(node={"zone": "shop"}))
        with prometheus_on(node, hub.machine.address) as prometheus:
            yield Watched(node, prometheus)


def answering(node: OverlayNode) -> str:
    labels = f'node="{node.name}", hostname="{node.machine.name}"'
    return f'up{{job="nodegraft-nodes", {labels}}} == 1'


def test_the_port_is_open_to_the_overlay_and_not_to_a_neighbour_that_routes_there(
    mesh: OverlayCluster, watched: Watched
) -> None:
    node = watched.node
    neighbour = neighbour_of(mesh, node.machine, str(at.OVERLAY_NODES))
    guest = private_network(node.machine, "guests", 78, bridged=True)
    wait_for("the port", lambda: control_plane(mesh.lab).dial(node.address, PORT, 1)).close()
    assert "healthy" in scrape(node.machine, f"{node.address}:{PORT}")
    for stranger in (neighbour, guest):
        with node.host.listen(PORT + 100):
            other = stranger.dial(node.address, PORT + 100)
        assert other, "Linux lets it reach the overlay's address"
        other.close()
        assert stranger.dial(node.address, PORT, timeout=1) is None
    assert neighbour.dial(node.machine.address, PORT, timeout=1) is None


def test_each_query_gives_data_and_each_rule_has_its_metrics(watched: Watched) -> None:
    node, prometheus = watched.node, watched.prometheus
    selector = {"matchLabels": {"kubernetes.io/hostname": node.name}}
    reboot = f'nodegraft_reboot_needed{{node="{node.name}"}}'
    prometheus.wait_for_data(f"{reboot} == 0")
    node.machine.sh(f"touch /run/reboot-required; rm {KUBECTL}")
    expressions = " ".join(rule["expr"] for rule in rules())
    series = set(re.findall(r"\b(?:nodegraft_\w+|up\b)(?:\{[^}]*\})?", expressions))
    # A cluster has a hub or else that pod, which has a test of its own.
    series.remove('up{job="nodegraft-controller"}')
    queries = dashboard_queries()
    assert len(queries) > 30
    with node_group(node.lab.cluster, "watched", nodeSelector=selector):
        prometheus.wait_for_data(answering(node), f"{reboot} == 1", *series, *queries)

    loaded = [rule for group in prometheus.get("rules")["groups"] for rule in group["rules"]]
    assert {rule["name"]: rule["health"] for rule in loaded} == {
        rule["alert"]: "ok" for rule in rules()
    }
    assert prometheus.query('ALERTS{alertstate="firing"}') == []


@pytest.mark.full
def test_an_edit_opens_a_node_at_another_site_through_its_ufw(
    mesh: OverlayCluster, watched: Watched
) -> None:
    machine = mesh.fleet(nat="hard", preinstalled=CLUSTER_VERSION)
    install(machine, "ufw")
    machine.sh("ufw logging off; ufw --force enable")
    node = join_closed(mesh, machine)
    owners = machine.sh("ufw show added")
    pending = f'ALERTS{{alertname="NodegraftNodeUnreachable", node="{node.name}"}}'
    watched.prometheus.wait_for_data(pending)

    machine.write(SAVED_CONFIG, machine.read(SAVED_CONFIG) + LISTEN, 0o600)
    watched.prometheus.wait_for_data(answering(node), f"absent({pending})")
    assert machine.sh("ufw show added") == owners


@pytest.mark.full
def test_the_controllers_pod_is_found(watched: Watched) -> None:
    node, cluster = watched.node, watched.node.lab.cluster
    arguments = ("controller", "--metrics-listen", "0.0.0.0:9643")
    ports = [{"name": "metrics", "containerPort": 9643}]
    pod = pod_running(node, "/usr/bin/nodegraft", *arguments, ports=ports)
    name, namespace = "nodegraft-controller", "nodegraft-system"
    own = {"apiVersion": "v1", "metadata": {"name": name, "namespace": namespace}}
    with ExitStack() as cleanup:
        cleanup.callback(
            cluster.kubectl, "delete", "pod,serviceaccount", name, f"--namespace={namespace}"
        )
        cluster.apply(
            own | {"kind": "ServiceAccount"},
            own | {"kind": "Pod", "spec": pod | {"serviceAccountName": name}},
        )
        labels = f'{{job="nodegraft-controller", pod="{name}"}}'
        watched.prometheus.wait_for_data(f"up{labels} == 1", f"nodegraft_controller_groups{labels}")
