"""A hub and a node each meet the other as a later version might be. These need no VPC."""

import base64
import json
import select
import socket
import ssl
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from lab.host import wait_for, write
from lab.pki import KeyPair
from support.fake_peer import ALPN, MESSAGE, PACKET, SERVER_NAME, FakePeer, frame, relayed
from support.overlay_cluster import UNIT, OverlayCluster, OverlayNode
from support.streams import NetEndpoint, control_plane, receive, transfer

NEW_FIELD = {"fromTheFuture": {"list": [1, None, "two"]}}
NEW_FRAMES = frame(99, b"a new kind") + frame(MESSAGE, b'{"type": "novelty", "address": 7}')
PORT = 8443
DETOUR = f"""
table ip newer {{
    chain prerouting {{
        type nat hook prerouting priority dstnat;
        ip daddr %s tcp dport 443 redirect to {PORT}
    }}
}}
"""


@pytest.mark.full
def test_a_hub_serves_a_newer_node(
    mesh: OverlayCluster, new_fake_peer: Callable[[], FakePeer]
) -> None:
    (node,), newer, other = mesh("no-udp"), new_fake_peer(), new_fake_peer()
    word = b"\x04" + bytes(63)
    with newer.line() as line, other.attached() as hearing:
        line.say(type="hello", version=2, **NEW_FIELD)
        assert json.loads(line.next(MESSAGE))["version"] == 1
        line.connection.sendall(NEW_FRAMES)
        line.say(type="endpoints", endpoints=[], nat="a-new-kind", **NEW_FIELD)
        line.connection.sendall(NEW_FRAMES + relayed(other.address, word))
        line.settle()
        assert hearing.next(PACKET) == socket.inet_aton(newer.address) + word
        assert newer.name in mesh.lab.hub.status()["connected"]
        transfer(control_plane(mesh.lab), node.host)


def with_new_fields(value: object) -> object:
    if not isinstance(value, dict):
        return value
    return {key: with_new_fields(each) for key, each in value.items()} | NEW_FIELD


def credentials(node: OverlayNode, directory: Path) -> tuple[ssl.SSLContext, ssl.SSLContext]:
    """To be the hub toward the node, by the lab's own CA, and the node toward the hub."""
    secret = node.lab.cluster.find("--namespace=nodegraft-system", "secret", "nodegraft-overlay-ca")
    ca, hub = KeyPair(directory / "ca"), KeyPair(directory / "hub")
    write(ca.certificate, base64.b64decode(secret["data"]["tls.crt"]))
    write(ca.key, base64.b64decode(secret["data"]["tls.key"]))
    hub.create(f"CN={SERVER_NAME}", ca, [SERVER_NAME])
    server, client = (
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
    )
    server.load_cert_chain(hub.certificate, hub.key)
    keys = json.loads(node.machine.read("/var/lib/nodegraft/overlay.json"))["keys"]
    client.load_verify_locations(ca.certificate)
    client.load_cert_chain(write(directory / "node.pem", keys["certificates"] + keys["tls"]))
    for each in (server, client):
        each.set_alpn_protocols([ALPN])
    return server, client


@contextmanager
def newer_hub(node: OverlayNode, directory: Path) -> Iterator[list[str]]:
    """The real hub, with additions to all that it says. Lists the types of message that pass."""
    router, hub = node.site.router, node.lab.hub.machine.address
    endpoint, (server, client) = (
        NetEndpoint(router.path, str(node.site.lan[1])),
        credentials(node, directory),
    )
    passed: list[str] = []

    def relay(near: ssl.SSLSocket, far: ssl.SSLSocket) -> None:
        while True:
            waiting = [each for each in (near, far) if each.pending()]
            source = (waiting or select.select([near, far], [], [])[0])[0]
            header = receive(source, 4)
            kind, body = header[0], receive(source, int.from_bytes(header[1:]))
            if source is far and kind == MESSAGE:
                message = json.loads(body)
                newer = json.dumps(with_new_fields(message)).encode()
                near.sendall(frame(kind, newer) + NEW_FRAMES)
                passed.append(message["type"])
            else:
                (far if source is near else near).sendall(header + body)

    def serve(listener: socket.socket) -> None:
        with suppress(OSError):
            plain, onward = listener.accept()[0], endpoint.dial(hub, 443)
            assert onward
            with (
                server.wrap_socket(plain, server_side=True) as near,
                client.wrap_socket(onward, server_hostname=SERVER_NAME) as far,
            ):
                relay(near, far)

    with endpoint.listen(PORT) as listener:
        threading.Thread(target=serve, args=(listener,), daemon=True).start()
        router.nft(DETOUR % hub)
        try:
            yield passed
        finally:
            router.nft("delete table ip newer\n")
            node.machine.sh(f"systemctl restart {UNIT}")


@pytest.mark.full
def test_a_node_works_with_a_newer_hub(
    mesh: OverlayCluster, new_fake_peer: Callable[[], FakePeer], tmp_path: Path
) -> None:
    """With no UDP, its packets have no path but that one connection."""
    (node,) = mesh("no-udp")
    with newer_hub(node, tmp_path) as passed:
        node.machine.sh(f"systemctl restart {UNIT}")
        wait_for("the map", lambda: "presence" in passed)
        fake_peer = new_fake_peer()
        with fake_peer.attached():
            wait_for("the new peer", lambda: node.peer(fake_peer.name))
        mesh.lab.hub.forget(fake_peer.name)
        wait_for("the peer to go", lambda: not node.peer(fake_peer.name))
        transfer(control_plane(mesh.lab), node.host)
        assert set(passed) >= {"welcome", "peer", "presence", "gone"}
