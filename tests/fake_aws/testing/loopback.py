"""A fake of one's own on loopback, reachable under AWS's real host names."""

import http.client
import json
import select
import socket
import socketserver
import ssl
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from xml.etree import ElementTree

from fake_aws import pki
from fake_aws.control import Control, Credentials
from fake_aws.names import DEFAULT_REGION, HOSTS

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Answer:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self) -> Any:
        return json.loads(self.body)

    @property
    def refusal(self) -> tuple[int, str | None]:
        """The status and the error code, wherever the protocol keeps it."""
        if self.headers.get_content_type() == "text/xml":
            return self.status, ElementTree.fromstring(self.body).findtext(".//{*}Code")
        return self.status, self.headers.get("x-amzn-ErrorType") or self.json().get("__type")


class Loopback:
    def __init__(self, directory: Path, registry_port: int | None) -> None:
        self.control = Control(directory / "control")
        self.state = directory / "state"
        self.ca = directory / "ca.pem"
        self.port = 0
        self.proxy_port = 0
        self._directory = directory
        self._registry_port = registry_port
        root = pki.issue(None, "Loopback root", is_ca=True)
        server = pki.issue(root, "Fake AWS", hosts=HOSTS)
        self.ca.write_text(root.certificate_pem())
        (directory / "server.pem").write_text(server.certificate_pem() + server.key_pem())
        self._tls = ssl.create_default_context(cadata=root.certificate_pem())

    def start(self) -> None:
        identity = self._directory / "server.pem"
        command = [sys.executable, "-m", "fake_aws", f"--listen={LOOPBACK}:0"]
        command += [f"--cert={identity}", f"--key={identity}"]
        command += [f"--state={self.state}", f"--control={self.control.path}"]
        if self._registry_port:
            command.append(f"--registry={LOOPBACK}:{self._registry_port}")
        self._process = subprocess.Popen(command, cwd=Path(__file__).parents[2])
        self.port = self.control.wait_until_ready()

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()

    def connect(self, host: str, client: str = LOOPBACK) -> http.client.HTTPConnection:
        """A verified connection for `host`, from any address in 127.0.0.0/8."""
        plain = socket.create_connection((LOOPBACK, self.port), 30, (client, 0))
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection = http.client.HTTPSConnection(host, context=self._tls)
        connection.auto_open = False
        connection.sock = self._tls.wrap_socket(plain, server_hostname=host)
        return connection

    def send(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str] | None = None,
        body: bytes | None = None,
        *,
        client: str = LOOPBACK,
    ) -> Answer:
        host = urlsplit(url).netloc
        connection = self.connect(host, client)
        try:
            connection.request(method, url.removeprefix(f"https://{host}"), body, headers or {})
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read())
        finally:
            connection.close()

    def aws(
        self, keys: Credentials, *arguments: str, region: str = DEFAULT_REGION
    ) -> subprocess.CompletedProcess[str]:
        """Run the AWS CLI, with none of the user's settings and no way to reach the real AWS."""
        environment = {
            "HOME": str(self._directory),
            "HTTPS_PROXY": f"http://{LOOPBACK}:{self.proxy_port}",
            "AWS_CA_BUNDLE": str(self.ca),
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",
            "AWS_PAGER": "",
            "AWS_REGION": region,
            **keys.environment(),
        }
        command = [sys.executable, "-m", "awscli", *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


class Proxy(socketserver.ThreadingTCPServer):
    """Answers every CONNECT with a tunnel to the fake, whichever host it names."""

    daemon_threads = True

    def __init__(self, fake: Loopback) -> None:
        super().__init__((LOOPBACK, 0), Tunnel)
        self.fake = fake


class Tunnel(socketserver.StreamRequestHandler):
    server: Proxy

    def handle(self) -> None:
        while self.rfile.readline().strip():
            pass
        with socket.create_connection((LOOPBACK, self.server.fake.port)) as upstream:
            self.wfile.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
            opposite = {upstream: self.connection, self.connection: upstream}
            with suppress(ConnectionError):
                while True:
                    source = select.select(list(opposite), [], [])[0][0]
                    if not (data := source.recv(1 << 16)):
                        return
                    opposite[source].sendall(data)


@contextmanager
def in_background(server: socketserver.TCPServer) -> Iterator[int]:
    """Serve in a thread, and give the port."""
    with server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


@contextmanager
def running(registry_port: int | None = None) -> Iterator[Loopback]:
    with tempfile.TemporaryDirectory(prefix="fake_aws-") as directory:
        fake = Loopback(Path(directory), registry_port)
        with in_background(Proxy(fake)) as fake.proxy_port:
            try:
                fake.start()
                yield fake
            finally:
                fake.stop()
