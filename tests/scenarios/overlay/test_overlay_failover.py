"""Open connections when the network changes under them. Run with `-rP` to see the pauses."""

import socket
import time
from dataclasses import replace

import pytest

from lab import routers, wire
from lab.host import wait_for
from lab.network import Site
from support.overlay_cluster import UNIT, OverlayCluster, Path
from support.streams import MEGABYTE, NetEndpoint, connected, conversation, send_intact, transfer

IP_MTU_DISCOVER, NEVER_SET_DONT_FRAGMENT = 10, 0


@pytest.mark.full
def test_a_connection_survives_a_cut_direct_path_and_returns_to_it(mesh: OverlayCluster) -> None:
    first, second = mesh("easy", "easy/2")
    first.wait_for_path(second, "direct")
    with conversation(first.pod, second.pod) as talk:
        with routers.udp_cut(first.site, second.site):
            print(f"pause when the direct path is cut: {talk.goes_on():.2f} s")
            first.wait_for_path(second, "relay")
        first.wait_for_path(second, "direct")
        print(f"pause on the way back to it: {talk.goes_on():.2f} s")


@pytest.mark.full
def test_a_connection_survives_a_new_public_address_and_goes_direct_again(
    mesh: OverlayCluster,
) -> None:
    first, second = mesh("easy", "easy/2")
    first.wait_for_path(second, "direct")
    with conversation(first.pod, second.pod) as talk:
        address = mesh.lab.spare_public_address()
        routers.change_public_address(first.site, address)
        print(f"pause when the public address changes: {talk.goes_on():.2f} s")
        wait_for(
            "a direct path to the new address",
            lambda: (second.peer(first.name)["endpoint"] or "").startswith(f"{address}:"),
            90,
        )
        first.wait_for_path(second, "direct")
    mesh.lab.cluster.wait_until_serving(first.name)


@pytest.mark.full
@pytest.mark.parametrize(("label", "path"), [("easy", "direct"), ("hard", "relay")])
def test_a_node_on_two_uplinks_follows_the_default_route(
    mesh: OverlayCluster, label: str, path: Path
) -> None:
    node, other = mesh(label, "easy/2")
    backup = mesh.site(f"easy/backup-for-{label}")

    def wait_for_direct_path(site: Site) -> None:
        wait_for(
            "a direct path by that uplink",
            lambda: (other.peer(node.name)["endpoint"] or "").startswith(f"{site.public_address}:"),
        )

    node.wait_for_path(other, path)
    with conversation(node.host, other.host) as talk:
        with routers.second_uplink(node.machine.network, replace(node.machine.link, site=backup)):
            wait_for_direct_path(backup)
            print(f"pause when the default route moves from {path}: {talk.goes_on():.2f} s")
            assert "another uplink" in node.machine.journal(UNIT)
        node.wait_for_path(other, path)
        if path == "direct":
            wait_for_direct_path(node.site)
        print(f"pause when that uplink is unplugged: {talk.goes_on():.2f} s")


@pytest.mark.full
def test_a_direct_path_needs_no_hub_and_a_relayed_one_waits_for_it(mesh: OverlayCluster) -> None:
    lab, (first, second, relayed) = mesh.lab, mesh("easy", "easy/2", "no-udp")
    first.wait_for_path(second, "direct")
    with (
        conversation(first.pod, second.pod) as direct,
        conversation(first.pod, relayed.pod) as relay,
    ):
        lab.stop("hub")
        try:
            wait_for("the hub to be missed", lambda: not first.status()["hubs"][0]["connected"])
            direct.goes_on()
            assert not first.reaches(relayed.address)
        finally:
            lab.start("hub")
        print(f"pause on the relay across a restart of the hub: {relay.goes_on():.2f} s")
    for node in (first, second, relayed):
        node.wait_for_hub()
    lab.cluster.wait_until_serving(relayed.name)


def lost_sizes(source: NetEndpoint, target: NetEndpoint) -> list[int]:
    """Send one datagram of each large size, in a way that lets the sender fragment it."""
    lost = []
    with (
        target.listen(kind=socket.SOCK_DGRAM) as listener,
        source.open(socket.SOCK_DGRAM) as sender,
    ):
        sender.setsockopt(socket.IPPROTO_IP, IP_MTU_DISCOVER, NEVER_SET_DONT_FRAGMENT)
        listener.settimeout(3)
        for size in (*range(1200, 1480, 16), 4000):
            sender.sendto(bytes(size), listener.getsockname())
            try:
                assert len(listener.recv(5000)) == size
            except TimeoutError:
                lost.append(size)
    return lost


@pytest.mark.full
@pytest.mark.parametrize(
    "silent",
    [
        pytest.param(False, id="with-icmp"),
        pytest.param(True, id="without-icmp"),
    ],
)
def test_a_1400_byte_link_loses_no_large_packet(mesh: OverlayCluster, silent: bool) -> None:
    label = f"easy/narrow{int(silent)}"
    with routers.narrow_link(mesh.site(label), 1400, silent=silent):
        inside, outside = mesh(label, "easy/2")
        inside.wait_for_path(outside, "direct")
        hub = mesh.lab.hub.machine.link
        before = wire.bytes_received(hub)
        for near, far in ((inside, outside), (outside, inside)):
            assert lost_sizes(near.pod, far.pod) == []
            transfer(near.pod, far.pod, 10)
            # WireGuard over UDP and IPv4 adds 60 bytes.
            mtu = near.peer(far.name)["mtu"]
            assert 1200 <= mtu <= 1340
            with connected(near.pod, far.pod) as (caller, _):
                assert caller.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG) <= mtu - 40
        assert wire.bytes_received(hub) - before < 5 * MEGABYTE

        mesh.lab.cluster.wait_until_serving(inside.name)
        text = "large\n" * 50_000
        echoed = mesh.lab.kubectl("exec", "-i", inside.pod_name, "--", "cat", stdin=text)
        assert echoed.stdout == text


@pytest.mark.full
def test_a_connection_survives_its_link_becoming_narrow(mesh: OverlayCluster) -> None:
    first, second = mesh("easy", "easy/2")
    first.wait_for_path(second, "direct")
    transfer(first.pod, second.pod)
    with (
        connected(first.pod, second.pod) as ends,
        routers.narrow_link(first.site, 1400, silent=True),
    ):
        began = time.monotonic()
        for sender, receiver in (ends, ends[::-1]):
            send_intact(sender, receiver, 1)
        print(f"a megabyte each way once large packets vanish: {time.monotonic() - began:.2f} s")
