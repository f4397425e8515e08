"""Addresses and pod CIDRs under contention and when they run out, in labs of their own."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from ipaddress import ip_address, ip_network
from itertools import combinations

import pytest

from lab.fleet import Fleet
from lab.host import wait_for
from lab.hub import HubSettings
from lab.instance import Lab
from lab.nodeconfig import CONFIG_PATH
from support.assertions import diagnosis_of
from support.driver import refusal
from support.enrolment import CsrClient, answer_to
from support.overlay_cluster import OverlayNode, join_overlay, private_lab
from support.streams import control_plane, conversation, transfer

AT_ONCE = 50


@pytest.fixture(scope="module")
def replicated() -> Iterator[Lab]:
    """With subnets so tight that two hubs choosing at random would collide."""
    with private_lab("replicas", HubSettings(nodes="10.127.0.0/26", pods="10.160.0.0/18")) as lab:
        lab.add_hub()
        yield lab


@pytest.mark.full
def test_fifty_enrolments_at_once_on_two_replicas_get_no_duplicate(replicated: Lab) -> None:
    lab, clients = replicated, [CsrClient() for _ in range(AT_ONCE)]
    with ThreadPoolExecutor(AT_ONCE) as pool:
        requests = list(pool.map(lambda each: each.file(lab), clients))
    answers = [answer_to(lab, each) for each in requests]

    peers = lab.hub.enrolled()
    assert [peers[each.name]["address"] for each in clients] == [a.address for a in answers]
    addresses = [ip_address(each["address"]) for each in peers.values()]
    cidrs = [ip_network(each["pod_range"]) for each in peers.values() if each["role"] == "node"]
    assert len(set(addresses)) == len(addresses) >= AT_ONCE + len(lab.hubs)
    assert len(set(cidrs)) == len(cidrs) >= AT_ONCE
    settings = lab.hub.settings
    assert set(addresses) <= set(ip_network(settings.nodes).hosts())
    assert set(cidrs) <= set(ip_network(settings.pods).subnets(new_prefix=settings.node_prefix))
    assert len({each.chain[-1] for each in answers}) == 1


@pytest.mark.full
def test_replicas_with_different_node_prefixes_give_out_no_overlapping_cidrs() -> None:
    settings = HubSettings(pods="10.160.0.0/18")
    with private_lab("prefixes", settings) as lab:
        other = lab.add_hub()
        other.stop()
        other.configure(replace(settings, node_prefix=22))
        other.start()
        clients = [CsrClient() for _ in range(24)]
        with ThreadPoolExecutor(len(clients)) as pool:
            requests = list(pool.map(lambda each: each.file(lab), clients))
        answers = [answer_to(lab, each) for each in requests]
        assert all(each.chain or "full" in each.denial for each in answers)

        peers = lab.hub.enrolled().values()
        cidrs = [ip_network(each["pod_range"]) for each in peers if each["role"] == "node"]
        assert len(cidrs) > 8
        assert [pair for pair in combinations(cidrs, 2) if pair[0].overlaps(pair[1])] == []


@pytest.mark.full
def test_either_replica_alone_enrols_relays_and_forwards(replicated: Lab) -> None:
    lab = replicated
    with ExitStack() as cleanup:
        fleet = Fleet(lab, cleanup)
        first, other = (join_overlay(lab, fleet(nat="no-udp")) for _ in range(2))
        with conversation(first.host, other.host) as talk:
            for lost, left in (lab.hubs, lab.hubs[::-1]):
                for node in (first, other):
                    wait_for_both_hubs(node)
                lost.machine.power_off()
                try:
                    left.take_routes()
                    print(f"pause when {lost.machine.name} loses power: {talk.goes_on():.2f} s")
                    assert CsrClient().enrol(lab).chain
                    transfer(control_plane(lab), first.host)
                finally:
                    lost.machine.boot()


def wait_for_both_hubs(node: OverlayNode) -> None:
    wait_for("two hubs", lambda: sum(each["connected"] for each in node.status()["hubs"]) == 2, 90)


@pytest.mark.full
@pytest.mark.parametrize(
    ("settings", "exhausted", "room"),
    [
        (HubSettings(nodes="10.127.0.0/29"), "10.127.0.0/29", 5),
        (HubSettings(pods="10.160.0.0/23"), "10.160.0.0/23", 2),
    ],
    ids=["nodes", "pods"],
)
def test_a_full_subnet_is_a_clear_error_on_the_node(
    settings: HubSettings, exhausted: str, room: int
) -> None:
    with private_lab("full", settings) as lab:
        enrolled = [CsrClient() for _ in range(room)]
        addresses = [each.enrol(lab).address for each in enrolled]
        machine = lab.new_machine("late")
        lab.config(machine, "iam-ra", overlay=True)
        diagnosis = diagnosis_of(refusal(machine, "init", "-c", CONFIG_PATH))
        assert exhausted in diagnosis
        assert "full" in diagnosis
        assert "late" not in lab.hub.peers()

        assert enrolled[0].enrol(lab).address == addresses[0]
        lab.hub.run("revoke", enrolled[0].name)
        assert "full" in CsrClient().enrol(lab).denial, "what was revoked is in quarantine"


@pytest.mark.full
def test_a_revoked_names_cidr_is_freed_only_once_its_node_is_gone() -> None:
    with private_lab("freed", HubSettings(pods="10.160.0.0/23", quarantine="20s")) as lab:
        with_node, without = CsrClient(), CsrClient()
        lab.cluster.apply(
            {"apiVersion": "v1", "kind": "Node", "metadata": {"name": with_node.name}}
        )
        for each in (with_node, without):
            assert each.enrol(lab).chain
            lab.hub.run("revoke", each.name)

        def owners() -> set[str]:
            return {each["spec"]["owner"] for each in lab.cluster.find("overlayclaims")["items"]}

        wait_for("a quarantine to end", lambda: without.name not in owners())
        assert CsrClient().enrol(lab).chain
        assert "full" in CsrClient().enrol(lab).denial
        lab.kubectl("delete", "node", with_node.name)
        wait_for("the other to end", lambda: with_node.name not in owners())


@pytest.mark.full
def test_a_subnet_added_to_a_full_subnet_is_reached_by_the_nodes_already_there() -> None:
    settings, added = HubSettings(nodes="10.127.0.0/30"), "10.127.8.0/24"
    with private_lab("grown", settings) as lab:
        early = join_overlay(lab, lab.new_machine("early", nat="easy"))
        assert "full" in CsrClient().enrol(lab).denial
        with conversation(control_plane(lab), early.host):
            lab.hub.configure(replace(settings, more_nodes=added))
            lab.stop("hub")
            lab.start("hub")
            late = join_overlay(lab, lab.new_machine("late", nat="easy"))
        assert ip_address(late.address) in ip_network(added)
        early.wait_for_path(late, "direct")
        transfer(early.host, late.host)
