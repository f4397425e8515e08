"""The data plane on a kernel that lacks offloads, whose answers a seccomp filter gives."""

import errno
import platform
import socket
import struct

import pytest

from lab import wire
from support.driver import pause_repair
from support.overlay_cluster import OverlayCluster, OverlayNode
from support.streams import MEGABYTE, transfer

IOCTL, SETSOCKOPT, PRCTL = {"x86_64": (16, 54, 157), "aarch64": (29, 208, 167)}[platform.machine()]
TUNSETOFFLOAD = 0x400454D0
LOAD, JUMP_IF_EQUAL, JUMP_IF_ANY_BIT, RETURN = 0x20, 0x15, 0x45, 0x06
ALLOW, FAIL = 0x7FFF0000, 0x50000
CALL, SECOND_ARGUMENT, THIRD_ARGUMENT = 0, 24, 32

LAUNCHER = """#!/usr/bin/perl
my $filter = pack 'H*', '{filter}';
syscall({prctl}, 22, 2, my $program = pack('S x6 P', length($filter) / 8, $filter)) == 0 or die $!;
exec @ARGV;
"""


def refusing(tun_offloads: int) -> bytes:
    """A filter under which these TUN offloads, and every UDP socket option, are unknown."""
    program = [
        (LOAD, 0, 0, CALL),
        (JUMP_IF_EQUAL, 0, 3, SETSOCKOPT),
        (LOAD, 0, 0, SECOND_ARGUMENT),
        (JUMP_IF_EQUAL, 0, 7, socket.SOL_UDP),
        (RETURN, 0, 0, FAIL | errno.ENOPROTOOPT),
        (JUMP_IF_EQUAL, 0, 5, IOCTL),
        (LOAD, 0, 0, SECOND_ARGUMENT),
        (JUMP_IF_EQUAL, 0, 3, TUNSETOFFLOAD),
        (LOAD, 0, 0, THIRD_ARGUMENT),
        (JUMP_IF_ANY_BIT, 0, 1, tun_offloads),
        (RETURN, 0, 0, FAIL | errno.EINVAL),
        (RETURN, 0, 0, ALLOW),
    ]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)


def restart_without(member: OverlayNode, tun_offloads: int) -> None:
    pause_repair(member.machine)
    launcher = LAUNCHER.format(filter=refusing(tun_offloads).hex(), prctl=PRCTL)
    member.machine.write("/usr/local/bin/old-kernel", launcher, 0o755)
    member.machine.write(
        "/etc/systemd/system/nodegraft-overlay.service.d/old-kernel.conf",
        "[Service]\nExecStart=\nExecStart=/usr/local/bin/old-kernel nodegraft overlay run\n",
    )
    # New sockets, since the old ones keep the options that they were given.
    member.machine.sh(
        "systemctl daemon-reload; systemctl stop nodegraft-overlay.socket;"
        " systemctl start nodegraft-overlay"
    )
    member.wait_for_hub()


@pytest.mark.full
@pytest.mark.parametrize("tun_offloads", [0x60, 0x7F], ids=["no-udp-offloads", "no-offloads"])
def test_a_stream_arrives_one_packet_at_a_time(mesh: OverlayCluster, tun_offloads: int) -> None:
    first, second = mesh("easy", "easy/1/b")
    for member in (first, second):
        restart_without(member, tun_offloads)
    transfer(first.pod, second.pod)
    first.wait_for_path(second, "lan")
    with wire.capture(first.machine.link) as frames:
        transfer(first.pod, second.pod, 5)
    sizes = [len(frame) for frame in frames if frame[23] == socket.IPPROTO_UDP]
    assert sum(sizes) > MEGABYTE
    assert max(sizes) <= 1514
