"""`hub check` finds each mistake in the account and the cluster, and its command fixes it."""

import json
import re
import subprocess
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pytest

from lab import addresses as at
from lab.host import ENVIRONMENT, wait_for
from lab.hub import GROUP, UNIT, Hub
from lab.vpc import plan
from lab.vpc.instance import VpcLab
from support.gateway import NODES, PODS, TIMEOUT, interface_of, restart_hubs, roles

NAMES = [
    "access-entry",
    "rbac",
    "records",
    "ca-secret",
    "network-policy",
    "pod-holding",
    "route-tables",
    "source-destination-check",
    "remote-networks",
    "cluster-subnets",
    "endpoint-access",
]
APPLY_MANIFEST = "nodegraft hub manifest | kubectl apply -f -"


@pytest.fixture
def hub(vpc: VpcLab) -> Iterator[Hub]:
    """The standby. Whatever the test broke is whole again afterwards."""
    hub, settings = roles(vpc)[1], vpc.hub.settings
    yield hub
    if failures(hub) or hub.settings != settings:
        role = vpc.aws.put_role(plan.HUB_ROLE, plan.HUB_ACTIONS)
        vpc.aws.add_access_entry(at.CLUSTER, role, kind="STANDARD", groups=[GROUP])
        vpc.aws.set_source_dest_check(interface_of(vpc, hub), False)
        vpc.aws.set_route(plan.BALANCER_TABLE, PODS, None)
        hub.apply_manifest()
        restart_hubs(vpc, settings)


def failures(hub: Hub) -> dict[str, Any]:
    return {name: each for name, each in hub.checks().items() if each["result"] == "fail"}


def sole_failure(hub: Hub, name: str) -> Any:
    """The API server remembers a token's review for a moment."""
    found = wait_for(f"{name} to fail", lambda: name in (now := failures(hub)) and now, TIMEOUT)
    assert isinstance(found, dict)
    assert list(found) == [name], found
    return found[name]


def apply_fix(vpc: VpcLab, hub: Hub, name: str) -> None:
    """Run what the fix says, as the account's administrator."""
    fix = sole_failure(hub, name)["fix"]
    commands = re.findall(r"`(aws [^`]+)`", fix)
    assert commands, fix
    for command in commands:
        subprocess.run(vpc.aws_command("bash", "-ec", command), env=ENVIRONMENT, check=True)
    wait_for(f"the fix of {name}: {fix}", lambda: not failures(hub), TIMEOUT)


def log_of_restart(hub: Hub) -> tuple[bool, str]:
    """Whether it started, and what it said."""
    hub.stop()
    cursor = hub.machine.sh("journalctl --lines=0 --show-cursor --quiet").rpartition(" ")[2]
    started = hub.machine.run("systemctl", "start", UNIT, check=False).returncode == 0
    return started, hub.machine.sh(f"journalctl --sync; journalctl --after-cursor='{cursor}'")


def test_a_hub_in_order_passes_and_changes_nothing(vpc: VpcLab, hub: Hub) -> None:
    since = time.time()
    assert {name: each["result"] for name, each in hub.checks().items()} == dict.fromkeys(
        NAMES, "pass"
    )
    calls = vpc.aws.calls(client=hub.machine.source_address, since=since)
    writes = {(each.operation, each.error) for each in calls if each.operation.endswith("Route")}
    assert writes == {("CreateRoute", "DryRunOperation"), ("ReplaceRoute", "DryRunOperation")}


def test_a_missing_access_entry_stops_the_hub(vpc: VpcLab, hub: Hub) -> None:
    vpc.aws.remove_access_entry(at.CLUSTER, plan.HUB_ROLE)
    sole_failure(hub, "access-entry")
    started, log = log_of_restart(hub)
    assert not started
    assert "create-access-entry" in log
    apply_fix(vpc, hub, "access-entry")
    hub.start()


@pytest.mark.full
def test_an_access_entry_without_the_group(vpc: VpcLab, hub: Hub) -> None:
    vpc.aws.add_access_entry(at.CLUSTER, plan.HUB_ROLE, kind="STANDARD")
    apply_fix(vpc, hub, next(iter(wait_for("a failure", lambda: failures(hub), TIMEOUT))))


@pytest.mark.full
@pytest.mark.parametrize("lost", ["clusterrolebinding", "rolebinding"])
def test_missing_permissions_stop_the_hub(vpc: VpcLab, hub: Hub, lost: str) -> None:
    vpc.kubectl("delete", "--namespace=nodegraft-system", lost, "nodegraft-hub")
    assert APPLY_MANIFEST in sole_failure(hub, "rbac")["fix"]
    started, log = log_of_restart(hub)
    assert not started
    assert APPLY_MANIFEST in log
    vpc.kubectl("apply", "-f", "-", stdin=hub.run("manifest"))
    assert failures(hub) == {}
    hub.start()


@pytest.mark.full
def test_a_source_destination_check_is_logged_at_start(vpc: VpcLab, hub: Hub) -> None:
    vpc.aws.set_source_dest_check(interface_of(vpc, hub), True)
    started, log = log_of_restart(hub)
    assert started
    assert "--no-source-dest-check" in log
    apply_fix(vpc, hub, "source-destination-check")


@pytest.mark.full
def test_a_route_that_leads_elsewhere(vpc: VpcLab, hub: Hub) -> None:
    vpc.aws.set_route(plan.BALANCER_TABLE, PODS, plan.TRANSIT_GATEWAY)
    detail = sole_failure(hub, "route-tables")["detail"]
    assert plan.BALANCER_TABLE in detail
    assert PODS in detail
    apply_fix(vpc, hub, "route-tables")
    assert vpc.aws.routes(plan.BALANCER_TABLE).get(PODS) != plan.TRANSIT_GATEWAY
    restart_hubs(vpc, hub.settings)


def test_a_table_or_an_interface_that_does_not_exist(hub: Hub) -> None:
    settings, table, interface = hub.settings, "rtb-0123456789abcdef0", "eni-0123456789abcdef0"
    hub.configure(replace(settings, route_tables=[plan.MAIN_TABLE, table]))
    assert table in sole_failure(hub, "route-tables")["detail"]
    hub.configure(replace(settings, interface=interface))
    assert interface in failures(hub)["source-destination-check"]["detail"]
    hub.configure(settings)


@pytest.mark.full
def test_a_table_or_a_range_of_the_clusters_subnets_that_is_left_out(vpc: VpcLab, hub: Hub) -> None:
    settings = hub.settings
    hub.configure(replace(settings, route_tables=[plan.BALANCER_TABLE]))
    assert plan.MAIN_TABLE in sole_failure(hub, "cluster-subnets")["detail"]

    hub.configure(replace(settings, networks=[str(plan.MAIN_SUBNET)]))
    assert hub.checks()["cluster-subnets"]["result"] == "warn"
    vpc.aws.put_role(plan.HUB_ROLE, [*plan.HUB_ACTIONS, "ec2:DescribeSubnets"])
    assert str(plan.SECOND_SUBNET) in sole_failure(hub, "cluster-subnets")["detail"]


def test_each_action_of_the_least_policy_is_named_when_it_is_missing(vpc: VpcLab, hub: Hub) -> None:
    for action in plan.HUB_ACTIONS:
        vpc.aws.put_role(plan.HUB_ROLE, [each for each in plan.HUB_ACTIONS if each != action])
        assert any(action in each["fix"] for each in failures(hub).values()), hub.checks()
    vpc.aws.put_role(plan.HUB_ROLE, plan.HUB_ACTIONS)


@pytest.mark.full
def test_subnets_outside_the_remote_networks_are_added_to_them(vpc: VpcLab, hub: Hub) -> None:
    def set_networks(nodes: object, pods: object) -> None:
        vpc.aws.change_cluster(
            at.CLUSTER, remote_node_cidrs=[str(nodes)], remote_pod_cidrs=[str(pods)]
        )

    set_networks(plan.SITES, plan.SITE_PODS)
    try:
        apply_fix(vpc, hub, "remote-networks")
        describe = vpc.aws_command("aws", "eks", "describe-cluster", f"--name={at.CLUSTER}")
        cluster = json.loads(subprocess.check_output(describe, env=ENVIRONMENT))["cluster"]
        assert {
            key: set(each["cidrs"]) for key, [each] in cluster["remoteNetworkConfig"].items()
        } == {
            "remoteNodeNetworks": {str(plan.SITES), NODES},
            "remotePodNetworks": {str(plan.SITE_PODS), PODS},
        }
    finally:
        set_networks(at.NODES, at.PODS)
