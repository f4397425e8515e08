"""A fleet in which some nodes are routed to the VPC, and others are on the overlay."""

from collections.abc import Iterator

import pytest

from lab.nodeconfig import CONFIG_PATH, overlay_block
from lab.vpc import plan
from lab.vpc.instance import VpcLab
from support.assertions import fix_of, harmless_refusal
from support.gateway import hubs_with, own_fleet, plain_node, start_pods, through_service
from support.joined import join
from support.overlay_cluster import OverlayNode
from support.streams import seen_as, transfer


@pytest.fixture(scope="module")
def nodes(vpc: VpcLab) -> Iterator[tuple[OverlayNode, OverlayNode]]:
    """A routed node, whose networks the hubs list, and one behind a hard NAT."""
    networks = [str(each) for each in (plan.NETWORK, vpc.site("default").lan, plan.SITE_PODS)]
    with hubs_with(vpc, networks=networks), own_fleet(vpc) as mesh:
        routed = mesh.adopt("routed", plain_node(vpc, join(vpc, mesh.fleet()).machine))
        (overlaid,) = mesh("hard")
        start_pods(routed, overlaid)
        yield routed, overlaid


@pytest.mark.full
def test_their_pods_reach_each_other_through_the_gateway(
    nodes: tuple[OverlayNode, OverlayNode],
) -> None:
    for near, far in (nodes, nodes[::-1]):
        assert seen_as(near.pod, far.pod) == near.pod.address
        assert seen_as(near.pod, far.host) == near.pod.address
        assert through_service(near.pod, far) == near.pod.address
        transfer(near.pod, far.pod, 5)


@pytest.mark.parametrize("change", ["adding", "removing"])
@pytest.mark.full
def test_a_joined_node_cannot_change_sides(
    vpc: VpcLab, nodes: tuple[OverlayNode, OverlayNode], change: str
) -> None:
    block = overlay_block([hub.endpoint for hub in vpc.hubs])
    machine = nodes[change == "removing"].machine
    text = machine.read(CONFIG_PATH)
    changed = text + block if change == "adding" else text.replace(block, "")
    assert changed != text
    machine.write("/root/changed.yaml", changed, 0o600)
    assert "uninstall" in fix_of(harmless_refusal(machine, source="/root/changed.yaml"))
    assert nodes[0].name not in vpc.hub.peers()
    transfer(nodes[0].pod, nodes[1].pod)
