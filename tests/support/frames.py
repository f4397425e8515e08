"""Ethernet frames that a pod writes by hand, as any pod with the default capabilities can."""

import secrets
import socket
import struct
from collections.abc import Mapping

from lab.host import wait_for
from lab.process import socket_in
from support.streams import NetEndpoint

ETH_P_ALL, IPV4, ARP, VLAN, IPV6 = 0x0003, 0x0800, 0x0806, 0x8100, 0x86DD
BROADCAST = b"\xff" * 6


def packet_socket(pod: NetEndpoint) -> socket.socket:
    made = socket_in(pod.namespace, socket.AF_PACKET, socket.SOCK_RAW, socket.htons(ETH_P_ALL))
    made.bind(("eth0", ETH_P_ALL))
    return made


def mac_of(pod: NetEndpoint) -> bytes:
    with packet_socket(pod) as opened:
        return bytes(opened.getsockname()[4])


def ethernet(source: bytes, destination: bytes, kind: int, body: bytes) -> bytes:
    return destination + source + kind.to_bytes(2) + body


def udp(source: str, destination: str, port: int, payload: bytes) -> bytes:
    """With its IPv4 header."""
    datagram = (
        struct.pack("!HHHH", 1024 + secrets.randbelow(60000), port, 8 + len(payload), 0) + payload
    )
    addresses = socket.inet_aton(source) + socket.inet_aton(destination)
    start = struct.pack("!BBHIBB", 0x45, 0, 20 + len(datagram), 0, 64, socket.IPPROTO_UDP)
    checksum: int = -sum(struct.unpack("!9H", start + addresses)) % 0xFFFF
    return start + checksum.to_bytes(2) + addresses + datagram


def crc32c(data: bytes) -> int:
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc ^ 0xFFFFFFFF


def sctp_init(port: int, token: bytes) -> bytes:
    """One that conntrack takes for valid. The token's 8 bytes end it, as padding."""
    ports = struct.pack("!HHI", 1024 + secrets.randbelow(60000), port, 0)
    chunk = struct.pack("!BBHIIHHI", 1, 0, 32, 1, 1500, 1, 1, 0)
    chunk += struct.pack("!HH", 0x8005, 12) + token
    return ports + crc32c(ports + bytes(4) + chunk).to_bytes(4, "little") + chunk


def arp_reply(mac: bytes, address: str, to_mac: bytes, to_address: str) -> bytes:
    ends = mac + socket.inet_aton(address) + to_mac + socket.inet_aton(to_address)
    return struct.pack("!HHBBH", 1, IPV4, 6, 4, 2) + ends


def arrivals(sender: NetEndpoint, receiver: NetEndpoint, frames: Mapping[str, bytes]) -> set[str]:
    """Send the frames in order, and give the names of those that arrive.

    Each must hold its name in brackets, and the last must arrive.
    """
    with packet_socket(sender) as sending, packet_socket(receiver) as receiving:
        receiving.setblocking(False)
        for frame in frames.values():
            sending.send(frame)
        seen: set[str] = set()

        def has_last() -> bool:
            while True:
                try:
                    frame = receiving.recv(2048)
                except BlockingIOError:
                    return list(frames)[-1] in seen
                seen.update(name for name in frames if f"[{name}]".encode() in frame)

        wait_for("the last frame", has_last)
        return seen
