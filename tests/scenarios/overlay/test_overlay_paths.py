"""Which path each pair of networks gets, what travels on it, and how the commands explain it."""

import itertools
import json
import re
import secrets
import socket
import subprocess
import time
from collections.abc import Iterator

import pytest

from lab import routers, wire
from lab.host import ENVIRONMENT
from lab.instance import Lab
from lab.network import Link
from support.driver import refusal
from support.overlay_cluster import PORT, OverlayCluster, OverlayNode, Path
from support.streams import MEGABYTE, NetEndpoint, connected, on_lan, receive, transfer

NATS = ("none", "easy", "hard", "no-udp")
DIRECT = {("none", "none"), ("none", "easy"), ("none", "hard"), ("easy", "easy")}

SAMPLE: list[tuple[str, str, Path, int]] = [
    ("easy", "easy/1/b", "lan", 10),
    ("easy", "easy/2", "direct", 10),
    ("no-udp", "none", "relay", 10),
    ("easy", "hard", "relay", 10),
]


def grid() -> Iterator[tuple[str, str, Path]]:
    for nat in NATS:
        yield nat, f"{nat}/1/b", "lan"
    for first, second in itertools.combinations_with_replacement(NATS, 2):
        yield first, f"{second}/2", "direct" if (first, second) in DIRECT else "relay"


def carried_in_the_clear(link: Link, source: NetEndpoint, target: NetEndpoint) -> bool:
    """Send a marker many times each way, and look for it on one cable."""
    marker = secrets.token_hex(8).encode()
    text = marker * 2000
    with wire.capture(link) as frames, connected(source, target) as ends:
        for sender, receiver in (ends, ends[::-1]):
            sender.sendall(text)
            assert receive(receiver, len(text)) == text
    assert sum(map(len, frames)) > 2 * len(text)
    return any(marker in frame for frame in frames)


@pytest.mark.parametrize(
    ("first", "second", "path", "megabytes"),
    [*SAMPLE, *(pytest.param(*pair, 100, marks=pytest.mark.full) for pair in grid())],
)
def test_pods_talk_by_the_best_path_and_never_in_the_clear(
    mesh: OverlayCluster, first: str, second: str, path: Path, megabytes: int
) -> None:
    sender, receiver = mesh(first, second)
    transfer(sender.pod, receiver.pod)
    sender.wait_for_path(receiver, path)

    hub = mesh.lab.hub.machine.link
    before, began = wire.bytes_received(hub), time.monotonic()
    transfer(sender.pod, receiver.pod, megabytes)
    print(f"{first} to {second}, {path}: {megabytes} MB in {time.monotonic() - began:.1f} s")
    through_hub = (wire.bytes_received(hub) - before) / (megabytes * MEGABYTE)
    assert through_hub > 1 if path == "relay" else through_hub < 0.5
    assert sender.peer(receiver.name)["path"] == path

    for link in (sender.machine.link, *([hub] if path == "relay" else [])):
        assert not carried_in_the_clear(link, sender.pod, receiver.pod)


def test_a_capture_does_show_what_bypasses_the_overlay(mesh: OverlayCluster) -> None:
    first, second = (each.machine for each in mesh("easy", "easy/1/b"))
    assert carried_in_the_clear(first.link, on_lan(first), on_lan(second))


def test_a_stream_leaves_in_batches_that_the_kernel_cuts_up(mesh: OverlayCluster) -> None:
    first, second = mesh("easy", "easy/1/b")
    transfer(first.pod, second.pod)
    first.wait_for_path(second, "lan")
    with wire.capture(first.machine.link) as frames:
        # Long enough for TCP to reach its largest segments.
        transfer(first.pod, second.pod, 30)
    sizes = [len(frame) for frame in frames if frame[wire.IP_PROTOCOL] == socket.IPPROTO_UDP]
    assert sum(sizes) > 15 * MEGABYTE
    batched = sum(size for size in sizes if size > 2 * 1500) / sum(sizes)
    assert batched > 0.75


@pytest.mark.full
def test_a_tunnel_is_made_by_its_first_packet_which_is_not_lost(mesh: OverlayCluster) -> None:
    sender, receiver = mesh("easy/2", "no-udp")
    sender.machine.run("systemctl", "restart", "nodegraft-overlay")
    sender.wait_for_hub()
    assert sender.peer(receiver.name)["path"] == "idle"
    with (
        receiver.host.listen(kind=socket.SOCK_DGRAM) as listener,
        sender.host.open(socket.SOCK_DGRAM) as caller,
    ):
        caller.sendto(b"first", listener.getsockname())
        assert listener.recv(100) == b"first"
    assert sender.peer(receiver.name)["path"] == "relay"


def test_two_hard_nats_go_direct_over_ipv6(mesh: OverlayCluster) -> None:
    labels = ("hard/v6a", "hard/v6b")
    for label in labels:
        routers.give_ipv6(mesh.site(label))
    first, second = mesh(*labels)
    first.wait_for_path(second, "direct")
    assert first.peer(second.name)["endpoint"] == f"[{second.machine.link.address6}]:{PORT}"
    assert first.ask("netcheck")["ipv6"] is True

    before = wire.bytes_received(mesh.lab.hub.machine.link)
    transfer(first.pod, second.pod, 10)
    assert wire.bytes_received(mesh.lab.hub.machine.link) - before < 5 * MEGABYTE


@pytest.mark.full
@pytest.mark.parametrize("label", ["easy", "hard"])
def test_the_forward_that_netcheck_advises_gives_one_machine_of_a_site_a_direct_path(
    mesh: OverlayCluster, label: str
) -> None:
    chosen, neighbour, far = mesh("hard/forwarding", "hard/forwarding/b", label)
    assert f"forwards its UDP port {PORT} to the same port" in chosen.ask("netcheck")["advice"]
    far.wait_for_path(chosen, "relay")
    with routers.forwarded_port(chosen.site, PORT, chosen.machine.address):
        far.wait_for_path(chosen, "direct")
        assert far.peer(chosen.name)["endpoint"] == f"{chosen.site.public_address}:{PORT}"
        before = wire.bytes_received(mesh.lab.hub.machine.link)
        transfer(far.host, chosen.host, 10)
        assert wire.bytes_received(mesh.lab.hub.machine.link) - before < 5 * MEGABYTE

        # The neighbour announces that port too, so its probes arrive at the wrong machine.
        strays = chosen.status()["dropped"]["unauthenticated"]
        assert far.ask("ping", neighbour.name)["path"] == "relay"
        assert chosen.status()["dropped"]["unauthenticated"] > strays
        transfer(far.host, neighbour.host)
        neighbour.wait_for_path(chosen, "lan")


def forwarded_greeting(lab: Lab, node: OverlayNode) -> bytes:
    inside = NetEndpoint(node.pod.namespace, "127.0.0.1")
    command = lab.cluster.kubectl_command("port-forward", node.pod_name, ":7000")
    with (
        inside.listen(7000) as listener,
        subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True) as forwarder,
    ):
        try:
            assert forwarder.stdout
            announced = re.search(r"127\.0\.0\.1:(\d+)", forwarder.stdout.readline())
            assert announced
            caller = NetEndpoint(lab.cloud.path, "127.0.0.1").dial("127.0.0.1", int(announced[1]))
            assert caller
            with caller, listener.accept()[0] as called:
                called.sendall(b"hello")
                return receive(caller, 5)
        finally:
            forwarder.kill()


@pytest.mark.parametrize("label", ["no-udp", "hard"])
def test_logs_exec_and_port_forward_reach_a_node_behind_nat(
    mesh: OverlayCluster, label: str
) -> None:
    lab, (node,) = mesh.lab, mesh(label)
    lab.cluster.wait_until_serving(node.name)
    pod = lab.cluster.run_pod(node.name, "seq 50000")
    numbers = "".join(f"{each}\n" for each in range(1, 50001))
    assert lab.kubectl("exec", "-i", pod, "--", "cat", stdin=numbers).stdout == numbers
    assert lab.kubectl("logs", pod).stdout == numbers
    assert forwarded_greeting(lab, node) == b"hello"


@pytest.mark.parametrize(
    ("label", "udp", "nat"),
    [
        ("none", True, "none"),
        ("easy", True, "easy"),
        ("hard", True, "hard"),
        ("no-udp", False, "unknown"),
    ],
)
def test_netcheck_names_the_kind_of_nat(
    mesh: OverlayCluster, label: str, udp: bool, nat: str
) -> None:
    (node,) = mesh(label)
    found = node.ask("netcheck")
    assert (found["udp"], found["nat"], found["ipv6"]) == (udp, nat, False)
    words = node.say("netcheck")
    if udp:
        assert found["public_address"].partition(":")[0] == node.machine.source_address
        assert node.machine.source_address in words
    else:
        assert found["public_address"] is None
        assert "UDP" in json.dumps(found["advice"])
        assert "UDP" in words


@pytest.mark.parametrize(
    ("first", "second", "path", "obstacle"),
    [
        ("easy", "easy/1/b", "lan", None),
        ("easy", "easy/2", "direct", None),
        ("easy", "hard", "relay", "NAT"),
        ("no-udp", "none", "relay", "UDP"),
        ("none", "no-udp", "relay", "UDP"),
    ],
)
def test_status_and_ping_give_the_path_and_why_it_is_no_better(
    mesh: OverlayCluster, first: str, second: str, path: Path, obstacle: str | None
) -> None:
    near, far = mesh(first, second)
    near.wait_for_path(far, path)
    pinged, listed = near.ask("ping", far.name), near.peer(far.name)
    assert (pinged["name"], pinged["path"]) == (far.name, path)
    assert pinged["latency_ms"] > 0
    assert listed["address"] == far.address
    if obstacle:
        assert obstacle in pinged["reason"]
        assert obstacle in listed["reason"]
        assert obstacle in near.say("ping", far.name)
    else:
        seen_at = far.machine.address if path == "lan" else far.machine.source_address
        assert listed["endpoint"].partition(":")[0] == seen_at
    (line,) = (each for each in near.say("status").splitlines() if far.address in each.split())
    assert far.name in line
    assert path in line.lower()


def test_ping_refuses_a_name_that_is_no_peer(mesh: OverlayCluster) -> None:
    (node,) = mesh("none")
    assert "unknown-peer" in refusal(node.machine, "overlay", "ping", "unknown-peer")
