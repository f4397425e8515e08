"""An authoritative name server for the lab's hosts. Every other name does not exist."""

import functools
import socket
import struct
from collections.abc import Callable
from socketserver import BaseRequestHandler, UDPServer

from lab.addresses import DNS
from lab.instance import Lab

HEADER = struct.Struct("!6H")
ANSWER_FLAGS, RECURSION_DESIRED, NO_SUCH_NAME = 0x8480, 0x0100, 3
TYPE_A, CLASS_INTERNET = 1, 1
POINTER_TO_QUESTION = 0xC000 | HEADER.size


def answer(query: bytes, resolve: Callable[[str], list[str]]) -> bytes:
    identifier, flags, *_ = HEADER.unpack_from(query)
    labels = []
    position = HEADER.size
    while length := query[position]:
        labels.append(query[position + 1 : position + 1 + length].decode("latin-1"))
        position += 1 + length
    (kind,) = struct.unpack_from("!H", query, position + 1)
    question = query[HEADER.size : position + 5]

    addresses = resolve(".".join(labels).lower())
    flags = ANSWER_FLAGS | flags & RECURSION_DESIRED | (0 if addresses else NO_SUCH_NAME)
    # A lifetime of zero, so that no cache outlasts a fault.
    start = struct.pack("!HHHIH", POINTER_TO_QUESTION, TYPE_A, CLASS_INTERNET, 0, 4)
    records = [start + socket.inet_aton(each) for each in addresses if kind == TYPE_A]
    return HEADER.pack(identifier, flags, 1, len(records), 0, 0) + question + b"".join(records)


class DnsHandler(BaseRequestHandler):
    server: "DnsServer"

    def handle(self) -> None:
        query, listener = self.request
        resolve = functools.partial(self.server.lab.resolve, self.client_address[0])
        listener.sendto(answer(query, resolve), self.client_address)


class DnsServer(UDPServer):
    def __init__(self, lab: Lab) -> None:
        self.lab = lab
        super().__init__((DNS, 53), DnsHandler)
