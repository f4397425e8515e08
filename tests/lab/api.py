"""Plain HTTPS calls to an API server. One costs a twentieth of what starting kubectl does."""

import functools
import json
import socket
import ssl
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from lab.host import LabError
from lab.pki import KeyPair
from lab.process import Namespace, socket_in

TIMEOUT = 60
COLLECTIONS = {
    "node": "/api/v1/nodes",
    "pod": "/api/v1{namespace}/pods",
    "event": "/api/v1{namespace}/events",
    "configmap": "/api/v1{namespace}/configmaps",
    "lease": "/apis/coordination.k8s.io/v1{namespace}/leases",
    "csr": "/apis/certificates.k8s.io/v1/certificatesigningrequests",
}
"""The kinds that scenarios poll."""
SELECTORS = {"--field-selector": "fieldSelector", "--selector": "labelSelector"}


def path_of(arguments: Sequence[str]) -> str | None:
    """What `kubectl get ARGUMENTS` reads, or None where only kubectl can say."""
    namespace = "/namespaces/default"
    query = {}
    words = []
    for argument in arguments:
        flag, has_value, value = argument.partition("=")
        if argument == "--all-namespaces":
            namespace = ""
        elif flag == "--namespace" and has_value:
            namespace = f"/namespaces/{value}"
        elif flag in SELECTORS and has_value:
            query[SELECTORS[flag]] = value
        elif argument.startswith("-") or not argument:
            return None
        else:
            words.append(argument)
    collection = COLLECTIONS.get(words[0].removesuffix("s"))
    if not collection or len(words) > 2:
        return None
    path = "/".join([collection.format(namespace=namespace), *words[1:]])
    return f"{path}?{urlencode(query)}" if query else path


@functools.lru_cache(maxsize=8)
def tls_context(ca: str, user: KeyPair, _certificate: str) -> ssl.SSLContext:
    """Loading one takes longer than a call does. A new certificate gets a new one."""
    tls = ssl.create_default_context(cadata=ca)
    tls.load_cert_chain(user.certificate, user.key)
    return tls


@dataclass(frozen=True)
class Response:
    status: int
    text: str


@dataclass(frozen=True)
class ApiClient:
    network: Namespace
    address: str
    port: int
    ca: Path
    user: KeyPair

    @contextmanager
    def connect(self) -> Iterator[HTTPConnection]:
        tls = tls_context(self.ca.read_text(), self.user, self.user.certificate.read_text())
        with socket_in(self.network.path, socket.AF_INET, socket.SOCK_STREAM) as plain:
            plain.settimeout(TIMEOUT)
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            plain.connect((self.address, self.port))
            connection = HTTPConnection(self.address, self.port)
            with tls.wrap_socket(plain, server_hostname=self.address) as connection.sock:
                yield connection

    def request(
        self, method: str, path: str, body: object = None, headers: Mapping[str, str] | None = None
    ) -> Response:
        """Status 0 means that there was no answer."""
        text = None if body is None else json.dumps(body)
        all_headers = {"Content-Type": "application/json", **(headers or {})}
        try:
            with self.connect() as connection:
                connection.request(method, path, text, all_headers)
                response = connection.getresponse()
                return Response(response.status, response.read().decode())
        except (OSError, HTTPException) as error:
            return Response(0, repr(error))

    def call(
        self, method: str, path: str, body: object = None, headers: Mapping[str, str] | None = None
    ) -> Any:
        """The parsed answer, or None if there is no such object to read or delete."""
        response = self.request(method, path, body, headers)
        if response.status == 404 and method in ("GET", "DELETE"):
            return None
        if not 200 <= response.status < 300:
            raise LabError(
                f"{method} {path} failed with status {response.status}:\n{response.text}"
            )
        return json.loads(response.text)
