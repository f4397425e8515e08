"""An enrolled node played by the test, which can say to a hub or a peer what no real one would."""

import json
import socket
import ssl
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from lab.host import wait_for
from lab.hub import Hub
from lab.instance import Lab
from support.enrolment import Answer, CsrClient
from support.streams import NetEndpoint, receive
from support.wireguard import Tunnel

SERVER_NAME, ALPN = "hub.nodegraft.io", "nodegraft/1"
MESSAGE, PACKET, PING, PONG = 1, 2, 3, 4


def frame(kind: int, body: bytes) -> bytes:
    return bytes([kind]) + len(body).to_bytes(3) + body


def relayed(address: str, packet: bytes) -> bytes:
    return frame(PACKET, socket.inet_aton(address) + packet)


class HubConnection:
    """One TLS connection to a hub."""

    def __init__(self, connection: ssl.SSLSocket) -> None:
        self.connection = connection
        self.keys: dict[str, bytes] = {}
        """WireGuard keys by overlay address, from the map as it was on attaching."""

    def say(self, **message: object) -> None:
        self.connection.sendall(frame(MESSAGE, json.dumps(message).encode()))

    def next(self, wanted: int) -> bytes:
        """The body of the next frame of that kind."""
        while True:
            header = receive(self.connection, 4)
            body = receive(self.connection, int.from_bytes(header[1:]))
            if header[0] == wanted:
                return body
            if header[0] == PING:
                self.connection.sendall(frame(PONG, body))

    def hello(self, version: int = 1) -> Any:
        self.say(type="hello", version=version)
        return json.loads(self.next(MESSAGE))

    def attach(self) -> None:
        answer = self.hello()
        assert answer["type"] == "welcome", answer
        self.say(type="endpoints", endpoints=[])
        members = [answer["you"], answer["hub"]]
        while (message := json.loads(self.next(MESSAGE)))["type"] != "synced":
            members += [message] if message["type"] == "peer" else []
        self.keys = {each["address"]: bytes.fromhex(each["key"]) for each in members}

    def settle(self) -> None:
        """Return once the hub has read all that was sent."""
        self.connection.sendall(frame(PING, b""))
        self.next(PONG)

    def wait_until_closed(self) -> None:
        try:
            while self.connection.recv(1 << 16):
                pass
        except (ConnectionError, ssl.SSLError):
            pass


@dataclass(frozen=True)
class FakePeer:
    csr_client: CsrClient
    answer: Answer
    endpoint: NetEndpoint
    hub: Hub

    @property
    def name(self) -> str:
        return self.csr_client.name

    @property
    def address(self) -> str:
        return self.answer.address

    def tls(self, *, anonymous: bool = False) -> ssl.SSLContext:
        leaf, *_, ca = (each.public_bytes(Encoding.PEM) for each in self.answer.chain)
        tls = ssl.create_default_context(cadata=ca.decode())
        tls.set_alpn_protocols([ALPN])
        if not anonymous:
            key = self.csr_client.tls.private_bytes(
                Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()
            )
            with tempfile.NamedTemporaryFile(buffering=0) as file:
                file.write(leaf + key)
                tls.load_cert_chain(file.name)
        return tls

    @contextmanager
    def line(self, *, anonymous: bool = False) -> Iterator[HubConnection]:
        tls = self.tls(anonymous=anonymous)
        plain = self.endpoint.dial(self.hub.machine.source_address, 443)
        assert plain
        with tls.wrap_socket(plain, server_hostname=SERVER_NAME) as connection:
            yield HubConnection(connection)

    @contextmanager
    def attached(self) -> Iterator[HubConnection]:
        with self.line() as line:
            line.attach()
            yield line

    def handshake(self, line: HubConnection, address: str) -> Tunnel:
        """Make a tunnel to a peer, by relay. It tries again until the peer has heard of it."""

        def attempt() -> Tunnel | None:
            tunnel = Tunnel(self.csr_client.wireguard, line.keys[address])
            line.connection.sendall(relayed(address, tunnel.initiation))
            try:
                while not tunnel.answers(packet := line.next(PACKET)[4:]):
                    pass
            except TimeoutError:
                return None
            tunnel.complete(packet)
            return tunnel

        timeout = line.connection.gettimeout()
        line.connection.settimeout(2)
        tunnel = wait_for(f"a handshake with {address}", attempt)
        line.connection.settimeout(timeout)
        return tunnel


def enrol_fake_peer(lab: Lab, cleanup: ExitStack) -> FakePeer:
    """Enrol a fake peer, which calls from the router of a routed site."""
    csr_client = CsrClient()
    site = lab.site("fake-peers", "none")
    cleanup.callback(lab.hub.forget, csr_client.name)
    endpoint = NetEndpoint(site.router.path, site.public_address)
    return FakePeer(csr_client, csr_client.enrol(lab), endpoint, lab.hub)
