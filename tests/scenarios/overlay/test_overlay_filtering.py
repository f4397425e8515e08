"""What a node refuses from other members of the overlay, and from anyone at its port."""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from ipaddress import ip_address, ip_network

import pytest

from lab import addresses as at
from lab import routers
from lab.host import wait_for
from lab.nodeconfig import CONFIG_PATH
from support.driver import init, refusal
from support.enrolment import CsrClient
from support.fake_peer import FakePeer, HubConnection, relayed
from support.garbage import MonitoredService, bad_packets, send_garbage
from support.overlay_cluster import PORT, UNIT, OverlayCluster, OverlayNode
from support.streams import NetEndpoint, control_plane, transfer
from support.wireguard import Tunnel, datagram


@pytest.fixture(scope="module")
def nodes(mesh: OverlayCluster) -> list[OverlayNode]:
    routers.give_ipv6(mesh.site("none"))
    return mesh("none", "easy")


@dataclass(frozen=True)
class RawTunnel:
    """A fake peer with a real tunnel to one peer."""

    fake_peer: FakePeer
    tunnel: Tunnel
    post: Callable[[bytes], object]

    def send(self, source: str, listener: socket.socket, payload: bytes) -> None:
        self.post(self.tunnel.seal(datagram(source, listener.getsockname(), payload)))

    def assert_next_is_valid(self, listener: socket.socket) -> None:
        """Packets keep their order, so whatever was sent before this one has been dealt with."""
        self.send(self.fake_peer.address, listener, b"valid")
        assert listener.recv(100) == b"valid"


@contextmanager
def raw_tunnel(
    fake_peer: FakePeer, name: str, udp_address: tuple[str, int] | None
) -> Iterator[RawTunnel]:
    """Packets go to the UDP address `udp_address`, or with None by relay."""
    address = fake_peer.hub.peers()[name]["address"]
    with fake_peer.attached() as hub, fake_peer.endpoint.open(socket.SOCK_DGRAM) as udp:
        yield RawTunnel(
            fake_peer,
            fake_peer.handshake(hub, address),
            (lambda packet: udp.sendto(packet, udp_address))
            if udp_address
            else (lambda packet: hub.connection.sendall(relayed(address, packet))),
        )


def assert_nothing_waits(listener: socket.socket) -> None:
    listener.setblocking(False)
    with pytest.raises(BlockingIOError):
        listener.recv(100)


def udp_address_of(node: OverlayNode, path: str) -> tuple[str, int] | None:
    return (node.machine.address, PORT) if path == "direct" else None


def known_to(node: OverlayNode, fake_peer: FakePeer) -> FakePeer:
    wait_for(f"{node.name} to learn of {fake_peer.name}", lambda: node.peer(fake_peer.name))
    return fake_peer


@pytest.mark.full
@pytest.mark.parametrize("path", ["direct", "relay"])
def test_a_peer_cannot_send_from_the_addresses_of_another(
    nodes: list[OverlayNode], new_fake_peer: Callable[[], FakePeer], path: str
) -> None:
    target, other = nodes
    fake_peer = known_to(target, new_fake_peer())
    own_pod = str(ip_network(fake_peer.hub.peers()[fake_peer.name]["pod_range"])[5])
    foreign = (other.address, other.pod.address, target.address, at.CONTROL_PLANE, at.WEB)
    before = target.status()["dropped"].get("foreign_source", 0)
    with (
        raw_tunnel(fake_peer, target.name, udp_address_of(target, path)) as sender,
        target.pod.listen(kind=socket.SOCK_DGRAM) as listener,
    ):
        sender.send(own_pod, listener, b"from its own pod")
        assert listener.recv(100) == b"from its own pod"
        for source in foreign:
            sender.send(source, listener, f"as {source}".encode())
        sender.assert_next_is_valid(listener)
    assert target.status()["dropped"]["foreign_source"] == before + len(foreign)


@pytest.mark.full
@pytest.mark.parametrize("path", ["direct", "relay"])
def test_a_node_forwards_neither_to_its_lan_nor_to_other_nodes(
    nodes: list[OverlayNode], new_fake_peer: Callable[[], FakePeer], path: str
) -> None:
    target, other = nodes
    fake_peer = known_to(target, new_fake_peer())
    beyond = (
        NetEndpoint(target.site.router.path, str(target.site.lan[1])),
        NetEndpoint(target.machine.network.path, target.machine.address),
        other.pod,
    )
    before = target.status()["dropped"].get("foreign_destination", 0)
    with (
        raw_tunnel(fake_peer, target.name, udp_address_of(target, path)) as sender,
        target.host.listen(kind=socket.SOCK_DGRAM) as allowed,
    ):
        for endpoint in beyond:
            with endpoint.listen(kind=socket.SOCK_DGRAM) as forbidden:
                sender.send(fake_peer.address, forbidden, b"through")
                sender.assert_next_is_valid(allowed)
                assert_nothing_waits(forbidden)
    assert target.status()["dropped"]["foreign_destination"] == before + len(beyond)


def test_the_gateway_forwards_only_valid_packets_and_only_to_its_networks(
    mesh: OverlayCluster, nodes: list[OverlayNode], new_fake_peer: Callable[[], FakePeer]
) -> None:
    lab, hub = mesh.lab, mesh.lab.hub.machine
    beyond = (
        NetEndpoint(lab.cloud.path, at.WEB),
        NetEndpoint(hub.network.path, hub.address),
        nodes[0].host,
    )
    with (
        raw_tunnel(new_fake_peer(), lab.hub.name, None) as sender,
        control_plane(lab).listen(kind=socket.SOCK_DGRAM) as allowed,
    ):
        sender.send(nodes[0].address, allowed, b"as another node")
        sender.assert_next_is_valid(allowed)
        for endpoint in beyond:
            with endpoint.listen(kind=socket.SOCK_DGRAM) as forbidden:
                sender.send(sender.fake_peer.address, forbidden, b"through")
                sender.assert_next_is_valid(allowed)
                assert_nothing_waits(forbidden)


def test_an_address_that_the_hub_gains_is_closed_to_the_overlay(
    mesh: OverlayCluster, new_fake_peer: Callable[[], FakePeer]
) -> None:
    lab = mesh.lab
    network = lab.hub.machine.network
    gained = NetEndpoint(network.path, str(ip_address(lab.hub.machine.address) + 100))

    def refused() -> int:
        return int(lab.hub.status()["dropped"]["foreign_destination"])

    with raw_tunnel(new_fake_peer(), lab.hub.name, None) as sender:
        network.ip(f"address add {gained.address}/32 dev lo")
        try:
            with gained.listen(kind=socket.SOCK_DGRAM) as listener:
                before = refused()

                def is_closed() -> bool:
                    sender.send(sender.fake_peer.address, listener, b"through")
                    return refused() > before

                wait_for("the hub to close its new address", is_closed)
        finally:
            network.ip(f"address delete {gained.address}/32 dev lo")


@pytest.mark.full
def test_a_replayed_packet_is_delivered_once(
    nodes: list[OverlayNode], new_fake_peer: Callable[[], FakePeer]
) -> None:
    target = nodes[0]
    fake_peer = known_to(target, new_fake_peer())
    with (
        raw_tunnel(fake_peer, target.name, udp_address_of(target, "direct")) as sender,
        target.host.listen(kind=socket.SOCK_DGRAM) as listener,
    ):
        packet = sender.tunnel.seal(datagram(fake_peer.address, listener.getsockname(), b"once"))
        sender.post(packet)
        sender.post(packet)
        assert listener.recv(100) == b"once"
        sender.assert_next_is_valid(listener)


def watch(node: OverlayNode) -> MonitoredService:
    return MonitoredService(node.machine, UNIT, lambda: node.status()["dropped"])


@pytest.mark.parametrize("version", [4, pytest.param(6, marks=pytest.mark.full)])
def test_bad_packets_at_the_port_are_dropped_and_counted(
    nodes: list[OverlayNode], version: int
) -> None:
    target, other = nodes
    link = target.machine.link
    lan, address = (
        (link.site.lan, link.address) if version == 4 else (link.site.lan6, link.address6)
    )
    assert lan
    assert address
    source = NetEndpoint(link.site.router.path, str(lan[1]))
    watch(target).assert_drops_and_counts(
        partial(send_garbage, source, target.machine, address, PORT)
    )
    assert {"malformed", "unauthenticated"} <= set(target.status()["dropped"])
    transfer(other.host, target.host)


@pytest.mark.full
def test_bad_packets_by_relay_or_inside_a_tunnel_are_dropped_and_counted(
    nodes: list[OverlayNode], new_fake_peer: Callable[[], FakePeer]
) -> None:
    target, other = nodes
    fake_peer, monitored = known_to(target, new_fake_peer()), watch(target)

    def send(hub: HubConnection, seed: int) -> int:
        """In batches that no queue along the path is too short for."""
        tunnel = fake_peer.handshake(hub, target.address)
        packets = list(bad_packets(seed, largest=1400))[seed::16]
        packets = [each for each in packets if len(each) <= 1400]
        for batch in (packets, [tunnel.seal(each) for each in packets]):
            goal = monitored.dropped() + len(batch)
            hub.connection.sendall(b"".join(relayed(target.address, each) for each in batch))
            monitored.wait_for_drops(goal)
        return 2 * len(packets)

    with fake_peer.attached() as hub:
        monitored.assert_drops_and_counts(partial(send, hub))
    transfer(other.host, target.host)


@pytest.mark.full
def test_a_revoked_node_is_shut_out_until_it_is_allowed(
    mesh: OverlayCluster, nodes: list[OverlayNode]
) -> None:
    lab, (keeper, revoked) = mesh.lab, nodes
    revoked.wait_for_path(keeper, "direct")
    lab.hub.run("revoke", revoked.name)
    try:
        wait_for("its peers to forget it", lambda: not keeper.peer(revoked.name))
        wait_for("the hub to drop it", lambda: revoked.name not in lab.hub.status()["connected"])
        assert lab.hub.peers()[revoked.name]["state"] == "revoked"
        assert not revoked.reaches(keeper.address)
        assert not keeper.reaches(revoked.address)
        assert control_plane(lab).dial(revoked.address, 10250, timeout=1) is None

        wait_for("status to say so", lambda: "revoked" in revoked.say("status"))
        assert "revoked" in CsrClient(revoked.name).enrol(lab).denial
        message = refusal(revoked.machine, "init", "-c", CONFIG_PATH)
        assert "revoked" in message
        assert f"hub allow {revoked.name}" in message
    finally:
        lab.hub.run("allow", revoked.name)
    assert init(revoked.machine)["status"] == "Ready"
    assert lab.hub.peers()[revoked.name]["state"] == "enrolled"
    assert revoked.status()["address"] == revoked.address
    revoked.wait_for_path(keeper, "direct")
    lab.cluster.wait_until_serving(revoked.name)
