"""Traffic between pods, machines and the control plane, on sockets of their own namespaces."""

import hashlib
import os
import random
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from lab.host import wait_for
from lab.instance import Lab
from lab.machine import Machine
from lab.process import socket_in

MEGABYTE = 1_000_000
TIMEOUT = 60
POD_PORT = 7000
Ends = tuple[socket.socket, socket.socket]


@dataclass(frozen=True)
class NetEndpoint:
    """A network namespace, and the address at which others call it."""

    namespace: str
    address: str

    def open(self, kind: int = socket.SOCK_STREAM) -> socket.socket:
        family = socket.AF_INET6 if ":" in self.address else socket.AF_INET
        made = socket_in(self.namespace, family, kind)
        made.settimeout(TIMEOUT)
        return made

    def enter(self) -> None:
        """Move the calling thread there, for good."""
        with open(self.namespace, "rb") as namespace:
            os.setns(namespace, os.CLONE_NEWNET)

    def listen(self, port: int = 0, kind: int = socket.SOCK_STREAM) -> socket.socket:
        listener = self.open(kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((self.address, port))
        if kind == socket.SOCK_STREAM:
            listener.listen()
        return listener

    def dial(self, address: str, port: int, timeout: float = TIMEOUT) -> socket.socket | None:
        """None if the call is refused or goes unanswered. The kernel picks the source address."""
        caller = self.open()
        caller.settimeout(timeout)
        if caller.connect_ex((address, port)):
            caller.close()
            return None
        caller.settimeout(TIMEOUT)
        return caller


def on_lan(machine: Machine) -> NetEndpoint:
    return NetEndpoint(machine.network.path, machine.address)


def control_plane(lab: Lab) -> NetEndpoint:
    return NetEndpoint(lab.cluster.cloud.path, lab.control_plane_address)


@contextmanager
def connected(source: NetEndpoint, target: NetEndpoint) -> Iterator[Ends]:
    """Both ends of a new TCP connection, the caller's first."""
    with target.listen() as listener:
        caller = source.dial(*listener.getsockname())
        assert caller, f"{source.address} cannot connect to {target.address}"
        with caller, listener.accept()[0] as called:
            called.settimeout(TIMEOUT)
            yield caller, called


def seen_as(source: NetEndpoint, target: NetEndpoint) -> str:
    """The address that `target` takes a caller at `source` to have."""
    with connected(source, target) as (_, called):
        return str(called.getpeername()[0])


def receive(connection: socket.socket, size: int) -> bytes:
    """Exactly so many bytes."""
    received = bytearray()
    while len(received) < size:
        if not (more := connection.recv(size - len(received))):
            raise ConnectionError(f"closed after {len(received)} of {size} bytes")
        received += more
    return bytes(received)


def send_intact(sender: socket.socket, receiver: socket.socket, megabytes: int) -> None:
    """Send random bytes, and require the same to arrive."""
    sent, arrived = hashlib.sha256(), hashlib.sha256()

    def send() -> None:
        for _ in range(megabytes):
            block = random.randbytes(MEGABYTE)
            sent.update(block)
            sender.sendall(block)

    with ThreadPoolExecutor(1) as thread:
        sending = thread.submit(send)
        for _ in range(megabytes):
            arrived.update(receive(receiver, MEGABYTE))
        sending.result()
    assert arrived.digest() == sent.digest()


def transfer(source: NetEndpoint, target: NetEndpoint, megabytes: int = 1) -> None:
    """Send so much to `target`, and a megabyte back."""
    with connected(source, target) as (caller, called):
        send_intact(caller, called, megabytes)
        send_intact(called, caller, 1)


def served_as(source: NetEndpoint, address: str, port: int, pod: NetEndpoint) -> str:
    """Call an address that must lead to `pod`, and return who the pod takes the caller for."""
    with pod.listen(POD_PORT) as listener:
        caller = wait_for(f"{address}:{port} to answer", lambda: source.dial(address, port, 2))
        with caller, listener.accept()[0] as called:
            send_intact(caller, called, 1)
            send_intact(called, caller, 1)
            return str(called.getpeername()[0])


class Conversation:
    """One TCP connection on which a counter goes to and fro, 50 times a second if it can."""

    def __init__(self, ends: Ends) -> None:
        self.turns = 0
        self._longest_pause = 0.0
        self._over = threading.Event()
        self._thread = ThreadPoolExecutor(1)
        self._talking = self._thread.submit(self._talk, ends)

    def _talk(self, ends: Ends) -> None:
        while not self._over.wait(0.02):
            began = time.monotonic()
            word = self.turns.to_bytes(8)
            for speaker, listener in (ends, ends[::-1]):
                speaker.sendall(word)
                assert receive(listener, len(word)) == word
            self._longest_pause = max(self._longest_pause, time.monotonic() - began)
            self.turns += 1

    def goes_on(self) -> float:
        """Wait for more turns. Returns the longest pause since the last call, in seconds."""
        goal = self.turns + 10
        wait_for("more turns", lambda: self.turns >= goal or self._talking.done(), 2 * TIMEOUT)
        if self._talking.done():
            self._talking.result()
        pause = self._longest_pause
        self._longest_pause = 0.0
        return pause

    def end(self) -> None:
        self._over.set()
        self._thread.shutdown()


@contextmanager
def conversation(source: NetEndpoint, target: NetEndpoint) -> Iterator[Conversation]:
    with connected(source, target) as ends:
        talk = Conversation(ends)
        try:
            talk.goes_on()
            yield talk
            talk.goes_on()
        finally:
            talk.end()
