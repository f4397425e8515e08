"""Many enrolled nodes, played by one process. Each has its own keys and source address."""

import asyncio
import asyncio.sslproto
import json
import random
import resource
import ssl
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from lab.instance import Lab
from support.enrolment import CsrClient
from support.fake_peer import MESSAGE, PING, SERVER_NAME, FakePeer, frame
from support.streams import NetEndpoint

KEEPALIVE = 10
SYNCED = b'{"type":"synced"}'
DIGEST = b'"digest":'
SOURCES = 4000
"""As many as a site has addresses for."""
# Each connection would have a buffer of 256 KiB.
asyncio.sslproto.SSLProtocol.max_size = 32 << 10
type Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


def message(**fields: object) -> bytes:
    return frame(MESSAGE, json.dumps(fields).encode())


@dataclass(frozen=True)
class Player:
    name: str
    tls: ssl.SSLContext
    source: str
    hub: str

    async def dial(self) -> Streams:
        return await asyncio.open_connection(
            self.hub, 443, ssl=self.tls, server_hostname=SERVER_NAME, local_addr=(self.source, 0)
        )

    async def handshake(self) -> None:
        """And nothing more. The hub hangs up only once it has checked the certificate."""
        _, writer = await self.dial()
        writer.close()
        with suppress(OSError):
            await writer.wait_closed()

    async def greet(self, *, resume: bool = False) -> Streams:
        """With `resume` it plays a node that has the map, and else one of release 0.1."""
        reader, writer = await self.dial()
        writer.write(message(type="hello", version=1))
        answer = await next_message(reader)
        assert answer["type"] == "welcome", answer
        if resume:
            writer.write(message(type="resume", unchanged=True))
        endpoints = [f"{self.source}:41641", "192.168.1.10:41641"]
        writer.write(message(type="endpoints", endpoints=endpoints, hostname=self.name))
        return reader, writer

    async def attach(self, *, resume: bool = False) -> Streams:
        reader, writer = await self.greet(resume=resume)
        tail, end = b"", DIGEST if resume else SYNCED
        while end not in tail:
            if not (more := await reader.read(1 << 20)):
                raise ConnectionError("the hub hung up")
            tail = tail[-len(end) :] + more
        return reader, writer

    async def attach_again(self) -> Streams:
        return await retried(self.attach)


async def retried[T](attempt: Callable[[], Awaitable[T]]) -> T:
    """With a node's own pauses between attempts."""
    pause = 0.2
    while True:
        with suppress(OSError, asyncio.IncompleteReadError):
            return await attempt()
        await asyncio.sleep(pause * random.uniform(0.5, 1))
        pause = min(pause * 2, 8)


async def next_message(reader: asyncio.StreamReader) -> dict[str, object]:
    while True:
        header = await reader.readexactly(4)
        body = await reader.readexactly(int.from_bytes(header[1:]))
        if header[0] == MESSAGE:
            return dict(json.loads(body))


async def keep_alive(writer: asyncio.StreamWriter) -> None:
    while True:
        await asyncio.sleep(KEEPALIVE)
        writer.write(frame(PING, b""))


async def linger(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Stay attached until the hub hangs up, or this is cancelled."""
    pinger = asyncio.create_task(keep_alive(writer))
    try:
        with suppress(OSError):
            while await reader.read(1 << 20):
                pass
    finally:
        pinger.cancel()
        writer.transport.abort()


class Crowd:
    def __init__(self, lab: Lab) -> None:
        self.lab, self.site = lab, lab.site("crowd")
        self.site.router.ip(f"route add local {self.site.lan} dev lo")
        self.players: list[Player] = []
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    def grow_to(self, size: int) -> None:
        def enrol(number: int) -> Player:
            csr_client, source = CsrClient(), str(self.site.lan[10 + number % SOURCES])
            endpoint, hub = NetEndpoint(self.site.router.path, source), self.lab.hub
            fake_peer = FakePeer(csr_client, csr_client.enrol(self.lab), endpoint, hub)
            return Player(fake_peer.name, fake_peer.tls(), source, hub.machine.address)

        with ThreadPoolExecutor(4) as pool:
            self.players += pool.map(enrol, range(len(self.players), size))

    def play(self, script: Callable[[], Coroutine[None, None, None]]) -> None:
        """Run it on a thread whose sockets are the site's."""

        def inside() -> None:
            NetEndpoint(self.site.router.path, self.site.public_address).enter()
            asyncio.run(script())

        with ThreadPoolExecutor(1) as thread:
            thread.submit(inside).result()
