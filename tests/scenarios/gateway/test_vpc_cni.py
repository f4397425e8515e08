"""Another CNI over the overlay, with the hubs' pod network set to `external`."""

import json
from collections.abc import Iterator

import pytest

from lab.host import CLUSTER_VERSION, wait_for
from lab.vpc.instance import VpcLab
from support.driver import init, init_command
from support.gateway import TIMEOUT, api_answers, hubs_with, own_fleet, through_service, timed
from support.node import report_of
from support.other_cni import LABEL, OURS, POD_MTU, TUNNEL_MTU, install_vxlan, labels
from support.overlay_cluster import INTERFACE, UNIT, OverlayNode
from support.streams import conversation, seen_as, transfer


def others_wiring(node: OverlayNode) -> list[str]:
    """All rules and routes but nodegraft's own."""
    listing = node.machine.sh("iptables-save | grep ^-A; ip -4 rule; ip -4 route show table all")
    own = ("NODEGRAFT", "41641", INTERFACE)
    return [line for line in listing.splitlines() if not any(word in line for word in own)]


@pytest.fixture(scope="module")
def joined(vpc: VpcLab) -> Iterator[dict[str, tuple[OverlayNode, str]]]:
    """Two nodes that have no CNI yet, each with what its `init` logged."""
    with hubs_with(vpc, pod_network="external"), own_fleet(vpc) as mesh:
        nodes = {}
        for nat in ("hard", "easy"):
            machine = mesh.fleet(nat=nat, preinstalled=CLUSTER_VERSION)
            vpc.config(machine, "iam-ra", overlay=True)
            result = machine.run(*init_command("-o", "json"))
            assert json.loads(result.stdout)["status"] == "NotReady"
            member = mesh.adopt(machine.name, OverlayNode(vpc, machine, machine.name))
            nodes[machine.name] = member, result.stderr
        yield nodes


@pytest.fixture(scope="module")
def nodes(joined: dict[str, tuple[OverlayNode, str]]) -> list[OverlayNode]:
    nodes = [member for member, _ in joined.values()]
    install_vxlan(nodes)
    for node in nodes:
        node.lab.cluster.wait_until_ready("node", node.name)
    return nodes


def test_there_is_no_cni_file_and_no_label_but_the_mtu(
    joined: dict[str, tuple[OverlayNode, str]],
) -> None:
    for node, log in joined.values():
        assert not node.machine.exists(OURS)
        assert labels(node).get(LABEL) != "builtin"
        assert node.status()["mtu"] == TUNNEL_MTU
        assert str(POD_MTU) in log


def test_pods_talk_over_vxlan_between_overlay_addresses(nodes: list[OverlayNode]) -> None:
    for near, far in (nodes, nodes[::-1]):
        assert seen_as(near.pod, far.pod) == near.pod.address
        transfer(near.pod, far.pod, 5)
        near.machine.run("ping", "-c1", "-W30", "-Mdo", f"-s{POD_MTU - 28}", far.pod.address)
    first, other = nodes
    (link,) = json.loads(first.machine.sh("ip -json -stats link show vxlan0"))
    assert link["stats64"]["tx"]["bytes"] > 5_000_000
    assert through_service(first.pod, other) == first.pod.address
    through_service(first.host, other)


def test_its_pods_reach_the_api_service(vpc: VpcLab, nodes: list[OverlayNode]) -> None:
    timed("the API's Service", lambda: api_answers(vpc, nodes[0].pod))


def test_its_rules_and_kube_proxys_outlast_repair_init_and_a_restart(
    nodes: list[OverlayNode],
) -> None:
    first, other = nodes
    with conversation(first.pod, other.pod):
        # kube-proxy takes a moment to forget an earlier test's Services.
        wait_for("kube-proxy", lambda: "default/service-" not in str(others_wiring(first)))
        before = others_wiring(first)
        assert all(word in str(before) for word in ("KUBE-SVC", "0x400", "2004", "vxlan0"))
        first.machine.sh("ip route flush table 41641; iptables -w -t nat -F NODEGRAFT-POSTROUTING")
        wait_for("a repair", lambda: report_of(first.machine, "repair")["healthy"], TIMEOUT)
        assert first.machine.sh("ip route show table 41641")
        first.machine.sh(f"systemctl restart {UNIT}")
        assert init(first.machine)["status"] == "Ready"
        assert others_wiring(first) == before
