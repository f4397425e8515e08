"""Direct paths through a hard NAT: by a mapping in its router, and by birthday probing."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import get_args

import pytest

from lab import routers, wire
from lab.host import wait_for
from lab.miniupnpd import MappingRouter, Protocol
from support.estate import Estate, equip
from support.overlay_cluster import PORT, UNIT, OverlayCluster, OverlayNode
from support.streams import MEGABYTE, conversation, transfer

pytestmark = pytest.mark.full

MAPPING, PROBING = "portMapping: true", "portProbing: true"


@contextmanager
def mapping_router(mesh: OverlayCluster, label: str) -> Iterator[MappingRouter]:
    router = MappingRouter(mesh.site(label))
    router.give_ordinary_address()
    try:
        yield router
    finally:
        router.daemon.kill()
        print(router.daemon.last_output())


def assert_bypasses_the_hub(first: OverlayNode, second: OverlayNode) -> None:
    first.wait_for_path(second, "direct")
    hub = first.lab.hub.machine.link
    before = wire.bytes_received(hub)
    transfer(first.host, second.host, 10)
    transfer(second.host, first.host, 10)
    assert wire.bytes_received(hub) - before < 5 * MEGABYTE


def target_of(node: OverlayNode) -> str:
    return f"{node.machine.address}:{PORT}"


@pytest.mark.parametrize("protocol", get_args(Protocol))
def test_a_mapping_gives_two_hard_nats_a_direct_path_and_goes_with_the_node(
    mesh: OverlayCluster, protocol: Protocol
) -> None:
    label = f"hard/{protocol.lower().replace('-', '')}"
    with mapping_router(mesh, label) as router:
        router.start(protocol)
        node, neighbour, far = mesh(label, f"{label}/b", "hard")
        far.wait_for_path(node, "relay")
        assert "spec.overlay.portMapping" in node.ask("netcheck")["advice"]
        assert "spec.overlay.portMapping" in far.peer(node.name)["reason"]
        assert router.mappings() == {}

        for each in (neighbour, node):
            each.configure(MAPPING)
            wait_for("a mapping", lambda: each.ask("netcheck")["mapped_address"])  # noqa: B023
        mapped = node.ask("netcheck")["mapped_address"]
        assert f"Port mapping: {mapped}, by {protocol}" in node.say("netcheck")
        both = {PORT: target_of(neighbour), int(mapped.split(":")[1]): target_of(node)}
        assert router.mappings() == both
        assert_bypasses_the_hub(far, node)
        assert far.peer(node.name)["endpoint"] == mapped

        # After a crash it takes its own mapping over, and makes no second one.
        node.machine.sh(f"systemctl kill --signal=KILL {UNIT}; systemctl restart {UNIT}")
        wait_for("the same mapping", lambda: node.ask("netcheck")["mapped_address"] == mapped)
        assert router.mappings() == both

        neighbour.configure()
        assert list(router.mappings().values()) == [target_of(node)]

        router.start(protocol)
        wait_for("the mapping to be made again", router.mappings, 90)
        assert_bypasses_the_hub(far, node)

        node.machine.run("nodegraft", "uninstall", "--force")
        assert router.mappings() == {}


def test_a_mapping_is_renewed_before_a_short_lease_ends(mesh: OverlayCluster) -> None:
    with mapping_router(mesh, "hard/brief") as router:
        router.start("PCP", "min_lifetime=10", "max_lifetime=12")
        [node] = mesh("hard/brief")
        node.configure(MAPPING)
        wait_for("a mapping", router.mappings)

        def renewals() -> int:
            return router.daemon.log.read_text().count(f"already redirected to {target_of(node)}")

        wait_for("two lifetimes of renewals", lambda: renewals() >= 4, 50)
        # None of them has found the mapping gone.
        assert router.daemon.log.read_text().count("PCP MAP: added") <= renewals() + 1


def test_a_router_that_maps_nothing_is_explained_and_harms_nothing(mesh: OverlayCluster) -> None:
    node, other = mesh("hard/plain", "easy")
    node.configure(MAPPING)
    wait_for("all three to fail", lambda: "UPnP: " in node.ask("netcheck")["port_mapping"])
    assert node.ask("netcheck")["mapped_address"] is None
    node.wait_for_relay(other, "udp")


def probed_ports(frames: list[bytes], target: OverlayNode) -> set[bytes]:
    address = socket.inet_aton(target.site.public_address)
    udp = (frame for frame in frames if frame[wire.IP_PROTOCOL] == socket.IPPROTO_UDP)
    return {frame[36:38] for frame in udp if frame[30:34] == address}


def udp_sockets(node: OverlayNode) -> int:
    return node.machine.sh("ss -Hanup").count('"nodegraft"')


def test_probing_finds_a_direct_path_once_both_allow_it(mesh: OverlayCluster) -> None:
    hard, easy = mesh("hard/probing", "easy/probing")
    hard.configure(PROBING)
    usual = udp_sockets(hard)
    estate = Estate(mesh.fleet(nat="easy"), [], "")
    equip(mesh.lab, estate.workstation, mesh.fleet.cleanup)
    with wire.capture(easy.machine.link) as frames, conversation(hard.host, easy.host) as talk:

        def advises_it() -> bool:
            [row] = estate.rows(hard.name)
            return any("portProbing on both" in peer["reason"] for peer in row["peers"])

        wait_for("`nodes` to name the setting", advises_it, 180)
        assert talk.goes_on() < 30
    assert len(probed_ports(frames, hard)) < 10
    assert udp_sockets(hard) == usual

    easy.configure(PROBING)
    with conversation(hard.host, easy.host) as talk:
        assert_bypasses_the_hub(hard, easy)
        wait_for("the losing sockets to close", lambda: udp_sockets(hard) == usual + 1)

        routers.forget_connections(hard.site)
        hard.wait_for_path(easy, "relay")
        assert_bypasses_the_hub(hard, easy)
        print(f"pause when the hard NAT forgets the path: {talk.goes_on():.2f} s")


def test_probing_that_fails_keeps_its_budget(mesh: OverlayCluster) -> None:
    hard, easy = mesh("hard/budget", "easy/budget")
    for node in (hard, easy):
        node.configure(PROBING)
    with (
        routers.udp_cut(hard.site, easy.site),
        wire.capture(easy.machine.link) as from_easy,
        wire.capture(hard.machine.link) as from_hard,
        conversation(hard.host, easy.host),
    ):
        for node in (hard, easy):
            wait_for(
                "the attempt to end",
                lambda: "probing has found no" in node.machine.journal(UNIT),  # noqa: B023
                90,
            )
    # The usual probes go to two announced ports.
    assert 500 < len(probed_ports(from_easy, hard)) <= 2002
    address = socket.inet_aton(easy.site.public_address)
    assert len({frame[34:36] for frame in from_hard if frame[30:34] == address}) == 256 + 1
    assert udp_sockets(hard) == udp_sockets(easy)
