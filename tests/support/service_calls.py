"""Services, small servers behind them, and who answers a call or a DNS query."""

import select
import socket
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from lab import addresses as at
from lab.host import wait_for
from support.policies import Namespace
from support.streams import NetEndpoint

PORT = 8080
REFUSED, SILENT = "refused", "silent"
CLUSTER_DNS = str(at.SERVICES[10])
CALL_TIMEOUT = 3
Address = tuple[str, int]


def listening_script(word: str) -> str:
    """For a pod that answers each TCP connection with the word."""
    return f"nc -ll -p {PORT} -e echo {word} &"


def create_service(within: Namespace, name: str, app: str | None, **spec: object) -> Any:
    """It leads from port 80 to PORT, for TCP and UDP. Gives its `spec`."""
    ports = [
        {"name": each.lower(), "protocol": each, "port": 80, "targetPort": PORT}
        for each in ("TCP", "UDP")
    ]
    spec = {"selector": {"app": app} if app else None, "ports": ports, **spec}
    path = f"/api/v1/namespaces/{within.name}/services"
    made = within.lab.cluster.api.call("POST", path, {"metadata": {"name": name}, "spec": spec})
    return made["spec"]


@contextmanager
def answering(server: NetEndpoint, word: str) -> Iterator[None]:
    """Answers with the word on PORT, over TCP and UDP."""
    is_over = threading.Event()

    def serve() -> None:
        while not is_over.is_set():
            ready, _, _ = select.select([tcp, udp], [], [], 0.05)
            if udp in ready:
                udp.sendto(word.encode(), udp.recvfrom(64)[1])
            if tcp in ready:
                with suppress(ConnectionError), tcp.accept()[0] as connection:
                    connection.sendall(word.encode())

    with server.listen(PORT) as tcp, server.listen(PORT, socket.SOCK_DGRAM) as udp:
        thread = threading.Thread(target=serve)
        thread.start()
        try:
            yield
        finally:
            is_over.set()
            thread.join()


def answer_on(caller: socket.socket, to: Address) -> str:
    """The word, REFUSED or SILENT."""
    caller.settimeout(CALL_TIMEOUT)
    try:
        caller.connect(to)
        if caller.type == socket.SOCK_DGRAM:
            caller.send(b"?")
        return caller.recv(64).decode().strip()
    except ConnectionRefusedError:
        return REFUSED
    except OSError:
        return SILENT


def answers(source: NetEndpoint, to: Address, kind: int = socket.SOCK_STREAM) -> set[str]:
    """Of so many calls that each of three endpoints is sure to get one. Silence ends them."""
    heard: set[str] = set()
    for _ in range(60):
        with source.open(kind) as caller:
            heard.add(answer_on(caller, to))
        if SILENT in heard:
            break
    return heard


def wait_for_answers(source: NetEndpoint, to: Address, expected: set[str]) -> None:
    wait_for(f"only {expected} to answer at {to}", lambda: answers(source, to) == expected, 120)


def look_up(source: NetEndpoint, name: str, kind: int = socket.SOCK_DGRAM) -> str:
    """The name's last address, or `rcode N`, or SILENT."""
    labels = b"".join(bytes([len(each)]) + each.encode() for each in name.split("."))
    query = struct.pack("!6H", 7, 0x0100, 1, 0, 0, 0) + labels + struct.pack("!BHH", 0, 1, 1)
    length = len(query).to_bytes(2) if kind == socket.SOCK_STREAM else b""
    with source.open(kind) as caller:
        caller.settimeout(CALL_TIMEOUT)
        try:
            caller.connect((CLUSTER_DNS, 53))
            caller.send(length + query)
            reply = caller.recv(4096)[len(length) :]
        except OSError:
            return SILENT
    _, flags, _, count = struct.unpack_from("!4H", reply)
    return socket.inet_ntoa(reply[-4:]) if count else f"rcode {flags & 15}"
