"""What the artifact and metadata servers share: a listener, TLS and the request log."""

import ssl
import time
from collections.abc import Mapping
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any
from urllib.parse import unquote, urlsplit

from lab.instance import Lab
from lab.pki import KeyPair
from lab.traffic import Mailbox, Request


class Handler(BaseHTTPRequestHandler):
    server: "HttpServer"
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    @property
    def mailbox(self) -> Mailbox:
        return self.server.lab.mailbox(self.client_address[0])

    @property
    def host(self) -> str:
        return self.headers.get("Host", "").partition(":")[0].lower()

    @property
    def resource(self) -> str:
        return unquote(urlsplit(self.path).path)

    def begin(
        self, status: int, length: int, headers: Mapping[str, str], fault: str | None = None
    ) -> None:
        request = Request(
            time=time.time(),
            method=self.command,
            host=self.host,
            path=self.resource,
            range=self.headers.get("Range"),
            status=status,
            length=length,
            connection=self.client_address[1],
            fault=fault,
        )
        self.mailbox.record(request)
        self.send_response(status)
        for name, value in {"Content-Length": str(length), **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def reply(self, status: int, body: bytes = b"", **headers: str) -> None:
        self.begin(status, len(body), {name.replace("_", "-"): v for name, v in headers.items()})
        if self.command != "HEAD":
            self.wfile.write(body)


class HttpServer(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 256

    def __init__(
        self,
        lab: Lab,
        address: tuple[str, int],
        handler: type[Handler],
        identity: KeyPair | None = None,
    ) -> None:
        self.lab = lab
        self.sites = lab.assets.sites
        self.tls = None
        if identity:
            self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self.tls.load_cert_chain(identity.certificate, identity.key)
        super().__init__(address, handler)

    def finish_request(self, request: Any, client_address: Any) -> None:
        # Clients hang up and refuse certificates on purpose.
        with (
            suppress(ConnectionError, ssl.SSLError),
            self.tls.wrap_socket(request, server_side=True) if self.tls else request as connection,
        ):
            super().finish_request(connection, client_address)
