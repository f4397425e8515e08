"""The hub's three ports: what they answer, what they drop, and who can hold up the relay."""

import json
import random
import secrets
import socket
import ssl
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial

import pytest

from lab.host import wait_for
from lab.hub import UNIT
from lab.instance import Lab
from support.fake_peer import MESSAGE, PACKET, FakePeer, HubConnection, frame, relayed
from support.garbage import STUN_COOKIE, MonitoredService, send_garbage
from support.streams import MEGABYTE, NetEndpoint

STUN_PORTS = (3478, 3479)
BINDING_REQUEST, BINDING_SUCCESS, XOR_MAPPED_ADDRESS = 0x0001, 0x0101, 0x0020
FLOOD_MEGABYTES = 100
CONNECTIONS = 6


@pytest.fixture
def monitored(lab: Lab) -> MonitoredService:
    return MonitoredService(lab.hub.machine, UNIT, lambda: lab.hub.status()["dropped"])


@pytest.fixture
def outside(lab: Lab) -> NetEndpoint:
    site = lab.site("fake-peers", "none")
    return NetEndpoint(site.router.path, site.public_address)


def assert_stun_answers(lab: Lab, source: NetEndpoint, port: int) -> None:
    transaction = secrets.token_bytes(12)
    with source.listen(kind=socket.SOCK_DGRAM) as asker:
        asker.connect((lab.hub.machine.address, port))
        asker.send(struct.pack("!HHI", BINDING_REQUEST, 0, STUN_COOKIE) + transaction)
        answer, (host, own_port) = asker.recv(1500), asker.getsockname()
    assert (
        answer[:20]
        == struct.pack("!HHI", BINDING_SUCCESS, len(answer) - 20, STUN_COOKIE) + transaction
    )
    hidden = (own_port ^ STUN_COOKIE >> 16, int.from_bytes(socket.inet_aton(host)) ^ STUN_COOKIE)
    assert struct.pack("!HHHHI", XOR_MAPPED_ADDRESS, 8, 1, *hidden) in answer[20:]


@pytest.mark.parametrize("port", STUN_PORTS)
def test_a_udp_port_counts_bad_packets_and_still_answers_stun(
    lab: Lab, monitored: MonitoredService, outside: NetEndpoint, port: int
) -> None:
    hub = lab.hub.machine
    monitored.assert_drops_and_counts(partial(send_garbage, outside, hub, hub.address, port))
    assert_stun_answers(lab, outside, port)


@pytest.mark.full
def test_the_hub_talks_only_to_its_own_certificates_and_its_own_version(
    lab: Lab, new_fake_peer: Callable[[], FakePeer]
) -> None:
    fake_peer = new_fake_peer()
    with pytest.raises((ssl.SSLError, ConnectionError)), fake_peer.line(anonymous=True) as line:
        line.hello()
    with fake_peer.line() as line:
        answer = line.hello(version=0)
        assert answer["type"] == "refused"
        assert "version" in json.dumps(answer)
        line.wait_until_closed()
    with fake_peer.line() as line:
        assert line.hello(version=99)["version"] == 1
    with fake_peer.attached():
        assert fake_peer.name in lab.hub.status()["connected"]


def test_connections_that_do_not_speak_tls_are_dropped_and_counted(
    lab: Lab,
    monitored: MonitoredService,
    outside: NetEndpoint,
    new_fake_peer: Callable[[], FakePeer],
) -> None:
    def send(seed: int) -> int:
        noise, handshake = random.Random(seed), b"\x16\x03\x01"
        openings = [b"GET / HTTP/1.1\r\n\r\n", handshake, handshake + b"\x02\x00\x01"]
        openings += [handshake + b"\xff\xff" + noise.randbytes(70_000)]
        openings += [noise.randbytes(noise.randrange(1, 200_000)) for _ in range(60)]
        for opening in openings:
            caller = outside.dial(lab.hub.machine.address, 443)
            assert caller
            with caller:
                send_and_close(caller, opening)
        return len(openings)

    monitored.assert_drops_and_counts(send)
    with new_fake_peer().attached():
        pass


def send_and_close(connection: socket.socket, words: bytes) -> None:
    """Send them, hang up, and wait for the other side to do so too."""
    with suppress(ConnectionError, ssl.SSLError):
        connection.sendall(words)
        with suppress(OSError):
            connection.shutdown(socket.SHUT_WR)
        while connection.recv(1 << 16):
            pass


@pytest.mark.full
def test_bad_frames_from_a_member_are_dropped_and_counted(
    monitored: MonitoredService, new_fake_peer: Callable[[], FakePeer]
) -> None:
    fake_peer = new_fake_peer()

    def send(seed: int) -> int:
        noise = random.Random(seed)
        endpoints = [f"192.0.2.200:{port}" for port in range(1, 60_000)]
        attach = frame(MESSAGE, b'{"type": "endpoints", "endpoints": []}')
        frames = [
            b"\x02\x00",
            frame(PACKET, noise.randbytes(1000))[:500],
            frame(PACKET, b"\x0a"),
            frame(PACKET, noise.randbytes(3 * MEGABYTE)),
            relayed(fake_peer.address, noise.randbytes(100)),
            attach + relayed("10.127.255.254", noise.randbytes(100)),
            b"\x01\xff\xff\xff" + noise.randbytes(MEGABYTE),
            frame(MESSAGE, noise.randbytes(100)),
            frame(MESSAGE, b"[" * 50_000),
            frame(MESSAGE, b'{"type": "endpoints", "endpoints": 7}'),
            frame(MESSAGE, json.dumps({"type": "endpoints", "endpoints": endpoints}).encode()),
            *(noise.randbytes(400_000) for _ in range(2)),
        ]
        for each in frames:
            goal = monitored.dropped() + 1
            with fake_peer.line() as line:
                assert line.hello()["type"] == "welcome"
                send_and_close(line.connection, each)
            monitored.wait_for_drops(goal)
        return len(frames)

    monitored.assert_drops_and_counts(send)


@pytest.mark.full
def test_one_node_holds_few_connections_and_none_that_it_does_not_attach(
    new_fake_peer: Callable[[], FakePeer],
) -> None:
    def closed(line: HubConnection) -> bool:
        try:
            line.settle()
        except (ConnectionError, ssl.SSLError):
            return True
        return False

    fake_peer = new_fake_peer()
    with ExitStack() as stack:
        *allowed, extra = (stack.enter_context(fake_peer.line()) for _ in range(CONNECTIONS + 1))
        for line in (*allowed, extra):
            line.hello()
        assert [closed(line) for line in (*allowed, extra)] == [False] * CONNECTIONS + [True]
        wait_for("the hub to hang up, pings or not", lambda: all([*map(closed, allowed)]))
    with fake_peer.attached():
        pass


def flood(line: HubConnection, address: str, megabytes: int) -> None:
    burst = relayed(address, b"\x04" + bytes(999)) * 1000
    for _ in range(megabytes):
        line.connection.sendall(burst)
    line.settle()


def test_a_flood_at_a_node_that_does_not_read_is_bounded_and_holds_up_nobody(
    monitored: MonitoredService, new_fake_peer: Callable[[], FakePeer]
) -> None:
    flooder, deaf, first, other = (new_fake_peer() for _ in range(4))
    with (
        flooder.attached() as flooding,
        deaf.attached(),
        first.attached() as speaking,
        other.attached() as hearing,
        ThreadPoolExecutor(1) as thread,
    ):
        memory, dropped = monitored.memory(), monitored.dropped()
        running, turns = thread.submit(flood, flooding, deaf.address, FLOOD_MEGABYTES), 0
        while not running.done():
            word = b"\x04" + turns.to_bytes(63)
            speaking.connection.sendall(relayed(deaf.address, word) + relayed(other.address, word))
            assert hearing.next(PACKET) == socket.inet_aton(first.address) + word
            turns += 1
        running.result()
        growth = monitored.memory() - memory
    print(f"{turns} packets passed during the flood, and the hub grew by {growth >> 10} kB")
    assert turns > 10
    assert growth < FLOOD_MEGABYTES * MEGABYTE / 5
    assert monitored.dropped() > dropped
    monitored.assert_unharmed()


def test_a_flood_at_a_slow_node_leaves_room_for_its_other_peers(
    new_fake_peer: Callable[[], FakePeer],
) -> None:
    flooder, slow, friend = (new_fake_peer() for _ in range(3))
    word = b"\x04" + secrets.token_bytes(999)
    with flooder.attached() as flooding, slow.attached() as hearing, friend.attached() as speaking:
        flood(flooding, slow.address, 20)
        speaking.connection.sendall(relayed(slow.address, word))
        speaking.settle()
        flood(flooding, slow.address, 20)
        hearing.connection.settimeout(10)
        while hearing.next(PACKET) != socket.inet_aton(friend.address) + word:
            pass
