"""Input that a port must drop, and proof that the service behind it took no harm."""

import random
import socket
import struct
from collections.abc import Callable, Iterator
from pathlib import Path

from lab.host import wait_for
from lab.machine import Machine
from support.streams import NetEndpoint
from support.wireguard import SIZES

STUN_COOKIE = 0x2112A442
ALLOWED_GROWTH = 2 << 20
"""A small part of what is sent after the first round, so that keeping even a tenth would show."""


def bad_packets(seed: int, largest: int = 65_000) -> Iterator[bytes]:
    """About 7 MB: cut, overlong and forged WireGuard and STUN, then noise of every size."""
    noise = random.Random(seed)
    for kind, size in SIZES.items():
        for length in (*range(1, size + 2), 1500, 9000, largest):
            yield (struct.pack("<I", kind) + noise.randbytes(length))[:length]
    for claimed in (4, 400, 0xFFFC):
        request = struct.pack("!HHI", 1, claimed, STUN_COOKIE) + noise.randbytes(12)
        yield from (request[:length] for length in range(1, len(request) + 1))
    for first in range(256):
        for length in (
            noise.randrange(100),
            noise.randrange(1400),
            noise.randrange(largest * 3 // 4),
        ):
            yield bytes([first]) + noise.randbytes(length)


def backlog(machine: Machine, port: int) -> tuple[int, int]:
    """The bytes that wait at a UDP port, and how many datagrams the kernel had no room for."""
    tables = (Path(f"/proc/{machine.network.holder.pid}/net", name) for name in ("udp", "udp6"))
    rows = [line.split() for table in tables for line in table.read_text().splitlines()]
    ours = [row for row in rows if row[1].endswith(f":{port:04X}")]
    assert ours, f"nothing listens at UDP port {port}"
    return sum(int(row[4][9:], 16) for row in ours), sum(int(row[-1]) for row in ours)


def send_garbage(source: NetEndpoint, machine: Machine, address: str, port: int, seed: int) -> int:
    """Send bad packets no faster than they are read. Returns how many reached the service."""
    packets = list(bad_packets(seed))
    overflowed = backlog(machine, port)[1]
    with source.open(socket.SOCK_DGRAM) as sender:
        for number, packet in enumerate(packets):
            sender.sendto(packet, (address, port))
            if number % 16 == 0:
                wait_for("the port to be read", lambda: backlog(machine, port)[0] == 0)
    return len(packets) - (backlog(machine, port)[1] - overflowed)


class MonitoredService:
    """A service that must stay the same process, at about the same size."""

    def __init__(self, machine: Machine, unit: str, dropped: Callable[[], dict[str, int]]) -> None:
        self.machine = machine
        self.unit = unit
        self._dropped = dropped
        self.pid = self._main_pid()

    def _main_pid(self) -> str:
        return self.machine.sh(f"systemctl show --value --property=MainPID {self.unit}")

    def memory(self) -> int:
        return int(self.machine.sh(f"grep RssAnon /proc/{self.pid}/status").split()[1]) << 10

    def dropped(self) -> int:
        return sum(self._dropped().values())

    def wait_for_drops(self, goal: int) -> None:
        wait_for(f"the drop counters to reach {goal}", lambda: self.dropped() >= goal, 30)

    def assert_unharmed(self) -> None:
        assert self._main_pid() == self.pid
        assert "panicked" not in self.machine.journal(self.unit)

    def assert_drops_and_counts(self, send: Callable[[int], int]) -> None:
        """`send(seed)` returns how many bad things it delivered. The first round warms buffers."""
        sizes = []
        for seed in range(4):
            self.wait_for_drops(self.dropped() + send(seed))
            sizes.append(self.memory())
        self.assert_unharmed()
        assert sizes[-1] - sizes[0] < ALLOWED_GROWTH, sizes
