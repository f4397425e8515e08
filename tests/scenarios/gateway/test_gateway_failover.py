"""The gateway changes hands under open connections. Run with `-rP` to see the pauses."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from lab.host import wait_for
from lab.hub import UNIT
from lab.vpc.instance import VpcLab
from support.gateway import (
    TIMEOUT,
    balancer,
    cloud_node,
    interface_of,
    lease_holder,
    roles,
    route_writes,
    start_pods,
    targets,
    wait_for_routes,
)
from support.node import outage
from support.overlay_cluster import OverlayCluster, OverlayNode
from support.streams import NetEndpoint, connected, conversation, send_intact, transfer

pytestmark = pytest.mark.full

Report = Callable[[str], None]


@pytest.fixture(scope="module")
def nodes(sites: OverlayCluster) -> list[OverlayNode]:
    return sites("hard", "hard/2")


@pytest.fixture(scope="module")
def cloud(vpc: VpcLab, nodes: list[OverlayNode]) -> Iterator[OverlayNode]:
    with cloud_node(vpc) as node:
        start_pods(node, *nodes)
        yield node


@contextmanager
def download(client: NetEndpoint, server: NetEndpoint) -> Iterator[None]:
    """Checked megabytes on one connection, from before the block until after it."""
    over = threading.Event()
    with connected(client, server) as (receiver, sender), ThreadPoolExecutor(1) as thread:

        def keep_sending() -> None:
            while not over.wait(0.05):
                send_intact(sender, receiver, 1)
            send_intact(sender, receiver, 1)

        sending = thread.submit(keep_sending)
        try:
            yield
        finally:
            over.set()
        sending.result()


@pytest.fixture
def report(vpc: VpcLab, nodes: list[OverlayNode], cloud: OverlayNode) -> Iterator[Report]:
    """Keeps connections busy for the test. Calling it waits for each, and prints its pause."""
    first, other = nodes
    roles(vpc, *nodes)
    paths = {
        "from the balancer": (balancer(vpc), first.pod),
        "to the cloud node": (first.pod, cloud.pod),
        "on the relay": (first.pod, other.pod),
    }
    with ExitStack() as stack:
        stack.enter_context(download(cloud.pod, other.pod))
        talks = {path: stack.enter_context(conversation(*ends)) for path, ends in paths.items()}

        def pauses(when: str) -> None:
            each = (f"{talk.goes_on():.2f} s {path}" for path, talk in talks.items())
            print(f"pause {when}: {', '.join(each)}")

        yield pauses


def test_a_planned_stop_hands_over(vpc: VpcLab, nodes: list[OverlayNode], report: Report) -> None:
    leader, standby = roles(vpc, *nodes)
    try:
        leader.stop()
        assert lease_holder(vpc) == standby.name
        assert targets(vpc) == {vpc.attachment(standby.machine.name).interface.id}
        report("at a planned stop")
        assert leader.machine.sh(f"systemctl show --value --property=Result {UNIT}") == "success"
    finally:
        leader.start()
    assert roles(vpc, *nodes) == (standby, leader)
    report("when that hub returns")


def test_the_leader_loses_power_and_a_node_enrols_meanwhile(
    vpc: VpcLab, sites: OverlayCluster, nodes: list[OverlayNode], report: Report
) -> None:
    leader, standby = roles(vpc, *nodes)
    try:
        leader.machine.power_off()
        wait_for_routes(vpc, standby)
        report("when the leader loses power")
        (late,) = sites("hard/late")
        transfer(late.host, nodes[0].pod)
        vpc.cluster.wait_until_serving(late.name)
    finally:
        leader.machine.boot()
    assert roles(vpc, *nodes, late) == (standby, leader)


def test_the_leader_is_killed(vpc: VpcLab, nodes: list[OverlayNode], report: Report) -> None:
    """systemd starts it again, so either hub may come out as the gateway."""
    machine = roles(vpc, *nodes)[0].machine
    run = f"systemctl show --value --property=InvocationID,ActiveState {UNIT}"
    before = set(machine.sh(run).split())
    machine.sh(f"systemctl kill --signal=KILL {UNIT}")
    wait_for("a new run", lambda: set(machine.sh(run).split()) & before == {"active"}, TIMEOUT)
    roles(vpc, *nodes)
    report("when the leader is killed")


@pytest.mark.parametrize("cut_from", ["everything", "the API server"])
def test_a_partitioned_leader_gives_way_and_does_not_fight(
    vpc: VpcLab, nodes: list[OverlayNode], report: Report, cut_from: str
) -> None:
    leader, standby = roles(vpc, *nodes)
    lost = [] if cut_from == "everything" else vpc.endpoint.private_addresses
    with vpc.attachment(leader.machine.name).partitioned(*lost):
        wait_for_routes(vpc, standby)
        since = time.time()
        report(f"when the leader is cut off from {cut_from}")
        wait_for("it to step down", lambda: not leader.status()["gateway"], TIMEOUT)
    assert roles(vpc, *nodes) == (standby, leader)
    report("when the partition ends")
    assert route_writes(vpc, since, leader) == []


def test_a_leader_that_the_sites_cannot_reach_is_relieved(
    vpc: VpcLab, sites: OverlayCluster, nodes: list[OverlayNode], report: Report
) -> None:
    leader, standby = roles(vpc, *nodes)
    addresses = {each.machine.source_address for each in sites.members.values()}
    with vpc.attachment(leader.machine.name).partitioned(*addresses):
        wait_for_routes(vpc, standby)
        report("when the leader is cut off from the sites")
    assert roles(vpc, *nodes) == (standby, leader)


def test_a_leader_whose_packets_ec2_drops_is_relieved(
    vpc: VpcLab, nodes: list[OverlayNode]
) -> None:
    leader, standby = roles(vpc, *nodes)
    vpc.aws.set_source_dest_check(interface_of(vpc, leader), True)
    try:
        wait_for_routes(vpc, standby)
        transfer(balancer(vpc), nodes[0].pod)
    finally:
        vpc.aws.set_source_dest_check(interface_of(vpc, leader), False)
    assert roles(vpc, *nodes) == (standby, leader)


def test_the_gateway_forwards_while_the_api_server_is_away(
    vpc: VpcLab, nodes: list[OverlayNode], cloud: OverlayNode, report: Report
) -> None:
    leader, _ = roles(vpc, *nodes)
    routes = targets(vpc)
    with outage(vpc, "api"):
        wait_for("the Lease to lapse", lambda: not leader.status()["gateway"], TIMEOUT)
        report("while the API server is away")
        transfer(nodes[1].pod, cloud.pod)
        transfer(balancer(vpc), nodes[1].pod)
        assert targets(vpc) == routes
    roles(vpc, *nodes)
    report("when it returns")


def test_a_handover_outlasts_ec2s_failures(
    vpc: VpcLab, nodes: list[OverlayNode], report: Report
) -> None:
    leader, standby = roles(vpc, *nodes)
    with ExitStack() as undo:
        undo.callback(leader.start)
        faults = [
            vpc.aws.add_fault("DescribeRouteTables", "fail"),
            vpc.aws.add_fault("ReplaceRoute", "throttle", times=2),
            vpc.aws.add_fault("ReplaceRoute", "apply-then-drop"),
        ]
        for fault in faults:
            undo.callback(vpc.aws.remove_fault, fault)
        leader.stop()
        wait_for_routes(vpc, standby)
        for fault in faults:
            vpc.aws.wait_for_fault(fault)
        report("at a planned stop while EC2 fails")
