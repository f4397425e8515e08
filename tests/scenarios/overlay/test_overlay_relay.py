"""The hub's relay over UDP, and the way back to TCP. Run with `-rP` to see the pauses."""

import socket

import pytest

from lab import routers, wire
from support.overlay_cluster import OverlayCluster, OverlayNode
from support.streams import MEGABYTE, connected, conversation, send_intact, transfer

pytestmark = pytest.mark.full


def megabytes_at_hub(mesh: OverlayCluster, sender: OverlayNode, receiver: OverlayNode) -> list[int]:
    """What the hub's link carries over UDP and over TCP for ten megabytes, in and out."""
    with wire.capture(mesh.lab.hub.machine.link) as frames:
        transfer(sender.host, receiver.host, 10)
    return [
        sum(len(frame) for frame in frames if frame[wire.IP_PROTOCOL] == protocol) // MEGABYTE
        for protocol in (socket.IPPROTO_UDP, socket.IPPROTO_TCP)
    ]


def test_two_hard_nats_are_relayed_over_udp_with_the_full_mtu(mesh: OverlayCluster) -> None:
    first, second = mesh("hard", "hard/2")
    first.wait_for_relay(second, "udp")
    pinged = first.ask("ping", second.name)
    assert (pinged["path"], pinged["relay_protocol"], pinged["mtu"]) == ("relay", "udp", 1420)
    assert "relay (udp)" in first.say("status")
    udp, tcp = megabytes_at_hub(mesh, first, second)
    assert udp > 10 > 5 * tcp


def test_a_pair_with_udp_at_one_end_is_relayed_over_tcp(mesh: OverlayCluster) -> None:
    first, second = mesh("hard", "no-udp")
    assert first.ask("ping", second.name)["relay_protocol"] == "tcp"
    udp, tcp = megabytes_at_hub(mesh, first, second)
    assert tcp > 10 > 5 * udp


def test_a_stream_survives_the_loss_of_udp_and_returns_to_it(mesh: OverlayCluster) -> None:
    first, second = mesh("hard", "hard/2")
    first.wait_for_relay(second, "udp")
    with conversation(first.host, second.host) as talk, connected(first.host, second.host) as ends:
        send_intact(*ends, 5)
        with routers.udp_blocked(first.site):
            send_intact(*ends, 5)
            print(f"pause when the relay's UDP is cut: {talk.goes_on():.2f} s")
            first.wait_for_relay(second, "tcp")
        first.wait_for_relay(second, "udp")
        send_intact(*ends, 5)
        print(f"pause on the way back to it: {talk.goes_on():.2f} s")


def test_a_connection_survives_a_new_public_address_and_takes_udp_again(
    mesh: OverlayCluster,
) -> None:
    first, second = mesh("hard", "hard/2")
    first.wait_for_relay(second, "udp")
    with conversation(first.host, second.host) as talk:
        routers.change_public_address(first.site, mesh.lab.spare_public_address())
        print(f"pause on the relay when the public address changes: {talk.goes_on():.2f} s")
        first.wait_for_relay(second, "udp")
        talk.goes_on()


def test_the_mtu_of_a_narrow_link_leaves_room_for_the_header(mesh: OverlayCluster) -> None:
    with routers.narrow_link(mesh.site("hard/narrow"), 1400, silent=True):
        inside, outside = mesh("hard/narrow", "hard")
        inside.wait_for_relay(outside, "udp")
        for near, far in ((inside, outside), (outside, inside)):
            transfer(near.host, far.host, 10)
            seen = near.peer(far.name)
            assert (seen["relay_protocol"], seen["mtu"]) == ("udp", 1320)
