"""The two listeners: HTTPS for clients, and a Unix socket for control."""

import json
import signal
import socket
import socketserver
import ssl
import sys
import threading
import time
from dataclasses import asdict
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any

from fake_aws.admin import Admin
from fake_aws.cloudformation import engine
from fake_aws.eks import updates
from fake_aws.faults import Faults
from fake_aws.gateway import Gateway
from fake_aws.state import State
from fake_aws.wire import Reply, Request

IDLE_SECONDS = 300
MAX_BODY_BYTES = 1 << 29


class HttpsServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, address: tuple[str, int], tls: ssl.SSLContext, gateway: Gateway) -> None:
        super().__init__(address, HttpHandler)
        self.tls = tls
        self.gateway = gateway

    def finish_request(self, request: Any, client_address: Any) -> None:
        # The handshake runs here, in the connection's thread, so a slow client stalls no other.
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        request.settimeout(IDLE_SECONDS)
        try:
            with self.tls.wrap_socket(request, server_side=True) as connection:
                HttpHandler(connection, client_address, self)
        except OSError as error:
            print(f"{client_address[0]}: connection lost: {error}", file=sys.stderr)


class HttpHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = 1 << 16
    server: HttpsServer

    def respond(self) -> None:
        try:
            body = self.read_body()
        except ValueError as error:
            return self.send_error(400, explain=str(error))
        gateway = self.server.gateway
        client = self.client_address[0]
        with gateway.state.lock:
            skew = gateway.state.skew(client)
        path, _, query = self.path.partition("?")
        request = Request(
            method=self.command,
            path=path,
            query=query,
            headers=self.headers,
            body=body,
            client=client,
            region="",
            arrived=time.time(),
            skew=skew,
        )
        reply = gateway.handle(request)
        if reply is None:
            self.close_connection = True
            return None
        return self.send(request, reply)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = respond

    def read_body(self) -> bytes:
        if self.headers.get("Transfer-Encoding", "").lower() != "chunked":
            return self.read_exactly(int(self.headers.get("Content-Length", "0")), MAX_BODY_BYTES)
        body = bytearray()
        while size := int(self.rfile.readline(256).partition(b";")[0], 16):
            body += self.read_exactly(size, MAX_BODY_BYTES - len(body))
            self.rfile.readline(256)
        while self.rfile.readline(256).strip():
            pass
        return bytes(body)

    def read_exactly(self, size: int, limit: int) -> bytes:
        if not 0 <= size <= limit or len(data := self.rfile.read(size)) != size:
            raise ValueError(f"The body is cut short, or longer than {MAX_BODY_BYTES} bytes")
        return data

    def send(self, request: Request, reply: Reply) -> None:
        headers = {
            "Date": formatdate(time.time() + request.skew, usegmt=True),
            "x-amzn-RequestId": request.id,
            "Content-Length": str(len(reply.body)),
            **reply.headers,
        }
        self.send_response_only(reply.status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if request.method != "HEAD":
            self.wfile.write(reply.body)

    def handle_expect_100(self) -> bool:
        accepted = super().handle_expect_100()
        self.wfile.flush()
        return accepted


class ControlServer(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, path: Path, admin: Admin) -> None:
        path.unlink(missing_ok=True)
        super().__init__(str(path), ControlHandler)
        self.admin = admin


class ControlHandler(socketserver.StreamRequestHandler):
    server: ControlServer

    def handle(self) -> None:
        try:
            answer = {"result": self.server.admin(*json.loads(self.rfile.readline()))}
        except KeyError as error:
            answer = {"error": f"{error} does not exist"}
        except (AttributeError, TimeoutError, TypeError, ValueError) as error:
            answer = {"error": str(error)}
        self.wfile.write(json.dumps(answer, default=asdict).encode() + b"\n")


def serve(
    listen: tuple[str, int],
    certificate: Path,
    key: Path,
    state_directory: Path,
    control: Path,
    registry: tuple[str, int] | None,
    router: Path | None,
) -> None:
    """Serve until SIGTERM or SIGINT."""
    stop = {signal.SIGTERM, signal.SIGINT}
    signal.pthread_sigmask(signal.SIG_BLOCK, stop)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    tls.set_alpn_protocols(["http/1.1"])
    state = State(state_directory, router)
    with state.lock:
        updates.resume(state)
        engine.resume(state)
    faults = Faults()
    https = HttpsServer(listen, tls, Gateway(state, faults, registry))
    admin = Admin(state, faults, https.server_address[1])
    for server in (https, ControlServer(control, admin)):
        threading.Thread(target=server.serve_forever, daemon=True).start()
    signal.sigwait(stop)
    state.lock.acquire()
    control.unlink(missing_ok=True)
