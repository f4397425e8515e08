"""What crosses a machine's cable, seen from the router's end of it."""

import json
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from lab.network import Link
from lab.process import socket_in

IP_PROTOCOL = 23
"""Its offset in an Ethernet frame."""
ALL_PROTOCOLS = 3
SO_RCVBUFFORCE = 33
LARGEST_FRAME = 1 << 17


def bytes_received(link: Link) -> int:
    """How much the machine has taken in since it was switched on."""
    (port,) = json.loads(link.site.router.run("ip", "-json", "-stats", "link", "show", link.port))
    return int(port["stats64"]["tx"]["bytes"])


@contextmanager
def capture(link: Link) -> Iterator[list[bytes]]:
    """Collect the Ethernet frames of both directions. The list is complete after the block.

    Offloads are not undone on a virtual cable, so one frame may stand for several packets.
    """
    frames: list[bytes] = []
    finished = threading.Event()

    def collect(tap: socket.socket) -> None:
        while True:
            try:
                frames.append(tap.recv(LARGEST_FRAME))
            except TimeoutError:
                if finished.is_set():
                    return

    with socket_in(link.site.router.path, socket.AF_PACKET, socket.SOCK_RAW) as tap:
        tap.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 64 << 20)
        tap.bind((link.port, ALL_PROTOCOLS))
        tap.settimeout(0.02)
        collector = threading.Thread(target=collect, args=(tap,))
        collector.start()
        try:
            yield frames
        finally:
            finished.set()
            collector.join()
