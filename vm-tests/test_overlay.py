"""One VM behind a NAT boots with a wrong clock and joins the overlay. The tests run in order."""

import hashlib
import random
import select
import socket
import threading
import time
from base64 import b64encode
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path

import images
import pytest
from candidate import Candidate, candidate, serve_binary
from seed import HOME
from vm import TIMEOUT, Vm

from lab.fleet import Fleet
from lab.instance import Lab
from support.fake_peer import PACKET, PING, PONG, HubConnection, enrol_fake_peer, frame, relayed
from support.overlay_cluster import OverlayNode, join_overlay
from support.streams import MEGABYTE, NetEndpoint, receive

INSIDE = "ip netns exec kernel"


@pytest.fixture(scope="module")
def unset(lab: Lab, image: Path) -> Iterator[Candidate]:
    # Ahead, since systemd moves a clock that is far behind.
    with candidate(lab, image, overlay=True, clock_error=timedelta(days=800)) as made:
        serve_binary(made.vm)
        made.vm.boot()
        yield made


@pytest.fixture(scope="module")
def node(unset: Candidate) -> Candidate:
    set_clock(unset.vm)
    return unset


@pytest.fixture(scope="module")
def peer(lab: Lab, image: Path) -> Iterator[OverlayNode]:
    """A node in a container, on nodegraft's own tunnel."""
    with ExitStack() as cleanup:
        yield join_overlay(lab, Fleet(lab, cleanup)())


def set_clock(vm: Vm, error: float = 0) -> None:
    # The time is read only once the guest is there to be told.
    vm.run("true")
    vm.run("date", f"--set=@{time.time() + error}")


def wait_for_error(vm: Vm, words: str) -> str:
    def lines() -> list[str]:
        return [each for each in vm.journal("nodegraft").splitlines() if words in each]

    return vm.wait_for(f"a error that says {words!r}", lines, pause=10)[0]


def test_a_clock_that_is_years_off_is_named(unset: Candidate) -> None:
    assert "timedatectl" in wait_for_error(unset.vm, "by this machine's clock")
    assert not unset.identities()


def test_a_clock_that_is_hours_off_is_named(unset: Candidate) -> None:
    set_clock(unset.vm, -3 * 3600)
    assert "behind AWS's" in wait_for_error(unset.vm, "this machine's clock is wrong")
    assert not unset.nodes()


def test_it_joins_once_the_clock_is_right(lab: Lab, node: Candidate) -> None:
    joined = node.wait_until_ready()
    name = joined["metadata"]["name"]
    assert node.identities() == [name]
    address = {"type": "InternalIP", "address": lab.hub.peers()[name]["address"]}
    assert address in joined["status"]["addresses"]
    node.wait_until_healthy()


def test_a_pod_is_reached_through_the_overlay(node: Candidate, peer: OverlayNode) -> None:
    node.wait_until_ready()
    serve = "mkdir /web; head -c 2000000 /dev/urandom >/web/data; httpd -p 8080 -h /web"
    with node.pod(serve) as pod:
        inside = ("exec", pod["metadata"]["name"], "--", "sha256sum", "/web/data")
        digest = node.lab.kubectl(*inside).stdout.split()[0]
        url = f"http://{pod['status']['podIP']}:8080/data"
        assert peer.machine.sh(f"curl -fsS {url} | sha256sum").split()[0] == digest


@contextmanager
def ferry(
    line: HubConnection, near: socket.socket, kernel: tuple[str, int], far: str
) -> Iterator[None]:
    """Carry datagrams, unopened, between the kernel's UDP port and the hub's relay.

    nodegraft sends by UDP only to a peer that answers its probes, which the kernel does not.
    """
    over = threading.Event()
    hub = line.connection

    def carry() -> None:
        while not over.is_set():
            readable = [hub] if hub.pending() else select.select([hub, near], [], [], 0.2)[0]
            if near in readable:
                hub.sendall(relayed(far, near.recv(1 << 16)))
            if hub in readable:
                header = receive(hub, 4)
                body = receive(hub, int.from_bytes(header[1:]))
                if header[0] == PACKET:
                    near.sendto(body[4:], kernel)
                elif header[0] == PING:
                    hub.sendall(frame(PONG, body))

    with ThreadPoolExecutor(1) as thread:
        carrying = thread.submit(carry)
        try:
            yield
        finally:
            over.set()
            carrying.result()


@pytest.mark.parametrize("initiator", ["kernel", "nodegraft"])
def test_a_tunnel_with_the_kernels_wireguard(
    lab: Lab, node: Candidate, peer: OverlayNode, initiator: str
) -> None:
    vm = node.vm
    port = 51820
    if vm.run("modprobe", "wireguard", check=not images.GIVEN).returncode:
        pytest.skip("this image's kernel has no WireGuard")
    with ExitStack() as cleanup:
        fake_peer = enrol_fake_peer(lab, cleanup)
        line = cleanup.enter_context(fake_peer.attached())
        router = NetEndpoint(vm.link.site.router.path, str(vm.link.site.lan[1]))
        near = cleanup.enter_context(router.listen(kind=socket.SOCK_DGRAM))
        cleanup.enter_context(ferry(line, near, (vm.address, port), peer.address))

        # The interface has a namespace of its own, away from the routes of the VM's own overlay.
        vm.write(
            "/run/wg.key", b64encode(fake_peer.csr_client.wireguard.private_bytes_raw()), 0o600
        )
        cleanup.callback(vm.sh, "ip -n kernel link delete wg0; ip netns delete kernel")
        vm.sh(f"""
            ip netns add kernel
            ip link add wg0 type wireguard
            {HOME}/wg set wg0 listen-port {port} private-key /run/wg.key \\
                peer {b64encode(line.keys[peer.address]).decode()} allowed-ips {peer.address} \\
                endpoint {router.address}:{near.getsockname()[1]}
            ip link set wg0 netns kernel
            ip -n kernel address add {fake_peer.address} peer {peer.address} dev wg0
            ip -n kernel link set wg0 up
        """)
        vm.wait_for("the peer to hear of the kernel", lambda: peer.peer(fake_peer.name))
        assert last_handshake(vm) == 0
        if initiator == "nodegraft":
            vm.wait_for("an answer to a ping", lambda: peer.reaches(fake_peer.address))
            assert last_handshake(vm)

        listener = cleanup.enter_context(peer.host.listen())
        listener.settimeout(TIMEOUT)
        thread = cleanup.enter_context(ThreadPoolExecutor(1))
        echo = f"exec 3<>/dev/tcp/{peer.address}/{listener.getsockname()[1]}; cat <&3 >/run/got"
        echoing = thread.submit(vm.sh, f"{INSIDE} bash -ec '{echo}; cat /run/got >&3'")
        connection, (caller, _) = listener.accept()
        with connection:
            connection.settimeout(TIMEOUT)
            sent = random.randbytes(2 * MEGABYTE)
            connection.sendall(sent)
            connection.shutdown(socket.SHUT_WR)
            returned = receive(connection, len(sent))
        echoing.result()
        assert caller == fake_peer.address
        assert hashlib.sha256(returned).digest() == hashlib.sha256(sent).digest()
        _, received, transmitted = vm.sh(f"{INSIDE} {HOME}/wg show wg0 transfer").split()
        assert min(int(received), int(transmitted)) > len(sent)


def last_handshake(vm: Vm) -> int:
    return int(vm.sh(f"{INSIDE} {HOME}/wg show wg0 latest-handshakes").split()[1])
