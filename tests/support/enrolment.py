"""Enrolling with the hub as a node would, with no machine: the API server is told who is asking."""

import base64
import json
import secrets
from dataclasses import dataclass, field
from ipaddress import IPv4Address
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding

from lab.host import wait_for
from lab.instance import Lab

SIGNER = "nodegraft.io/overlay"
REQUESTS = "/apis/certificates.k8s.io/v1/certificatesigningrequests"


def call_api(lab: Lab, path: str, body: object = None, **headers: str) -> Any:
    """POST the body, or GET without one, as the administrator."""
    named = {key.replace("_", "-"): value for key, value in headers.items()}
    answer = lab.cluster.api.call("POST" if body else "GET", path, body, named)
    assert answer, f"there is no {path}"
    return answer


@dataclass(frozen=True)
class Answer:
    """Either a chain, the node's own certificate first, or the reason for a denial."""

    chain: list[x509.Certificate]
    denial: str

    @property
    def address(self) -> str:
        assert self.chain, self.denial
        names = self.chain[0].extensions.get_extension_for_class(x509.SubjectAlternativeName)
        (address,) = names.value.get_values_for_type(x509.IPAddress)
        assert isinstance(address, IPv4Address)
        return str(address)


@dataclass(frozen=True)
class CsrClient:
    name: str = field(default_factory=lambda: f"csr-client-{secrets.token_hex(4)}")
    wireguard: X25519PrivateKey = field(default_factory=X25519PrivateKey.generate)
    tls: ec.EllipticCurvePrivateKey = field(
        default_factory=lambda: ec.generate_private_key(ec.SECP256R1())
    )
    allocation: object = None
    """Its zone, capacity and pool."""

    @property
    def key_uri(self) -> str:
        return f"nodegraft:wireguard:{self.wireguard.public_key().public_bytes_raw().hex()}"

    def file(
        self,
        lab: Lab,
        *,
        subject: str | None = None,
        uri: str | None = None,
        user: str | None = None,
        group: str = "system:nodes",
    ) -> str:
        """Create a request, and return its name. The keywords make it a dishonest one."""
        name = x509.Name.from_rfc4514_string(f"CN={subject or self.name}")
        uris = [uri or self.key_uri]
        uris += (
            [f"nodegraft:wish:{json.dumps(self.allocation).encode().hex()}"]
            if self.allocation
            else []
        )
        names = x509.SubjectAlternativeName(map(x509.UniformResourceIdentifier, uris))
        builder = x509.CertificateSigningRequestBuilder(name).add_extension(names, critical=False)
        pem = builder.sign(self.tls, hashes.SHA256()).public_bytes(Encoding.PEM)
        request = {
            "metadata": {"generateName": f"{self.name}-"},
            "spec": {
                "signerName": SIGNER,
                "usages": ["digital signature", "client auth"],
                "request": base64.b64encode(pem).decode(),
            },
        }
        user = user or f"system:node:{self.name}"
        made = call_api(lab, REQUESTS, request, Impersonate_User=user, Impersonate_Group=group)
        return str(made["metadata"]["name"])

    def enrol(self, lab: Lab) -> Answer:
        return answer_to(lab, self.file(lab))


def answer_to(lab: Lab, request: str) -> Answer:
    def answered() -> Answer | None:
        status = call_api(lab, f"{REQUESTS}/{request}")["status"]
        if pem := status.get("certificate"):
            return Answer(x509.load_pem_x509_certificates(base64.b64decode(pem)), "")
        denials = [each for each in status.get("conditions", []) if each["type"] == "Denied"]
        return Answer([], denials[0]["message"]) if denials else None

    return wait_for(f"an answer to {request}", answered, 120)
