"""The fake's CreateSession: signatures, chains, profiles and session names."""

import base64
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any
from urllib.parse import urlencode

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa

from fake_aws import pki
from fake_aws.control import Certificate, ControlError, Credentials, KeyFormat, KeyType
from fake_aws.testing.loopback import Answer, Loopback, running
from fake_aws.testing.signers import Draft, identity

UNTRUSTED = "Untrusted signing certificate"


def encoded(pem: str) -> str:
    certificates = x509.load_pem_x509_certificates(pem.encode())
    ders = (each.public_bytes(serialization.Encoding.DER) for each in certificates)
    return ",".join(base64.b64encode(der).decode() for der in ders)


@dataclass(frozen=True)
class Client:
    fake: Loopback
    anchor: str
    profile: str
    role: str
    name: str | None = "rack-1"
    seconds: int = 3600
    digest: type[hashes.HashAlgorithm] = hashes.SHA256
    serial_format: str = "d"

    def issue(self, **settings: Any) -> Certificate:
        return self.fake.control.issue_certificate(self.anchor, "rack-1", **settings)

    def draft(self, certificate: Certificate) -> Draft:
        arns = {"trustAnchorArn": self.anchor, "profileArn": self.profile, "roleArn": self.role}
        url = f"https://rolesanywhere.us-west-2.amazonaws.com/sessions?{urlencode(arns)}"
        headers = {
            "Content-Type": "application/json",
            "X-Amz-X509": encoded(certificate.certificate_pem),
        }
        if certificate.chain_pem:
            headers["X-Amz-X509-Chain"] = encoded(certificate.chain_pem)
        body = json.dumps({"durationSeconds": self.seconds, "roleSessionName": self.name})
        key = pki.Identity.from_pem(certificate.certificate_pem, certificate.key_pem).key

        def sign(text: bytes) -> str:
            if isinstance(key, rsa.RSAPrivateKey):
                return key.sign(text, padding.PKCS1v15(), self.digest()).hex()
            return key.sign(text, ec.ECDSA(self.digest())).hex()

        family = "RSA" if isinstance(key, rsa.RSAPrivateKey) else "ECDSA"
        serial = format(certificate.serial, self.serial_format)
        return Draft("POST", url, headers, body.encode()).sign_with(
            sign, serial, "rolesanywhere", algorithm=f"AWS4-X509-{family}-SHA256"
        )

    def call(self, certificate: Certificate) -> Answer:
        return self.draft(certificate).send(self.fake)

    def granted(self, certificate: Certificate) -> Any:
        answer = self.call(certificate)
        assert answer.status == 201, answer.body
        return answer.json()["credentialSet"][0]

    def denial(self, certificate: Certificate) -> str:
        answer = self.call(certificate)
        assert answer.refusal == (403, "AccessDeniedException")
        return str(answer.json()["message"])

    def lifetime(self, certificate: Certificate) -> float:
        expiration = self.granted(certificate)["credentials"]["expiration"]
        return datetime.fromisoformat(expiration).timestamp() - time.time()

    def with_profile(self, *roles: str, **settings: Any) -> "Client":
        return replace(self, profile=self.fake.control.create_profile(roles, **settings))


@pytest.fixture(scope="module")
def client() -> Iterator[Client]:
    with running() as fake:
        role = fake.control.put_role("node")
        anchor = fake.control.create_trust_anchor()
        yield Client(fake, anchor, fake.control.create_profile([role]), role)


@pytest.mark.parametrize(
    ("key_type", "key_format", "label"),
    [
        ("rsa", "pkcs1", "RSA PRIVATE KEY"),
        ("rsa", "pkcs8", "PRIVATE KEY"),
        ("p256", "sec1", "EC PRIVATE KEY"),
        ("p384", "pkcs8", "PRIVATE KEY"),
    ],
)
def test_only_the_certificates_key_opens_a_session(
    client: Client, key_type: KeyType, key_format: KeyFormat, label: str
) -> None:
    certificate = client.issue(key_type=key_type, key_format=key_format)
    assert certificate.key_pem.startswith(f"-----BEGIN {label}-----")
    granted = client.granted(certificate)["credentials"]
    keys = Credentials(granted["accessKeyId"], granted["secretAccessKey"], granted["sessionToken"])
    assert b"assumed-role/node/rack-1<" in identity().sign(keys, "sts").send(client.fake).body

    unknown = client.issue(key_type=key_type).key_pem
    assert client.denial(replace(certificate, key_pem=unknown)) == "Invalid signature"


def test_a_key_is_not_written_in_another_familys_format(client: Client) -> None:
    with pytest.raises(ControlError, match="not pkcs1"):
        client.issue(key_type="p256", key_format="pkcs1")


def test_p384_signs_sha256_and_the_serial_is_decimal(client: Client) -> None:
    certificate = client.issue(key_type="p384")
    assert certificate.serial.bit_length() > 128
    assert replace(client, digest=hashes.SHA384).denial(certificate) == "Invalid signature"
    assert "decimal" in replace(client, serial_format="x").denial(certificate)


def test_intermediates_must_be_sent_and_signed(client: Client) -> None:
    certificate = client.issue(intermediates=2)
    assert client.call(certificate).status == 201
    unjoined = replace(certificate, chain_pem="")
    assert client.denial(unjoined) == UNTRUSTED
    namesakes = client.issue(intermediates=2).chain_pem
    assert client.denial(replace(certificate, chain_pem=namesakes)) == UNTRUSTED

    draft = client.draft(unjoined)
    draft.headers["X-Amz-X509-Chain"] = encoded(certificate.chain_pem)
    assert "SignedHeader" in draft.send(client.fake).json()["message"]
    assert client.call(client.issue(intermediates=6)).refusal == (400, "ValidationException")


def test_a_certificate_must_be_current_and_under_the_anchor(client: Client) -> None:
    assert client.denial(client.issue(valid_until=-60)) == UNTRUSTED
    assert client.denial(client.issue(valid_from=600)) == UNTRUSTED
    foreign = replace(client, anchor=client.fake.control.create_trust_anchor()).issue()
    assert client.denial(foreign) == UNTRUSTED


def test_a_leaf_issues_nothing_and_a_ca_signs_no_request(client: Client) -> None:
    def bundle(made: pki.Identity, chain: str) -> Certificate:
        serial = made.certificate.serial_number
        return Certificate(serial, made.certificate_pem(), chain, made.key_pem())

    leaf = client.issue()
    child = pki.issue(pki.Identity.from_pem(leaf.certificate_pem, leaf.key_pem), "rack-1")
    assert client.denial(bundle(child, leaf.certificate_pem)) == UNTRUSTED
    is_ca = pki.issue(None, "rack-1", is_ca=True)
    assert "Insufficient certificate" in client.denial(bundle(is_ca, ""))


def test_revocation_stops_new_sessions(client: Client) -> None:
    certificate = client.issue()
    assert client.call(certificate).status == 201
    client.fake.control.revoke_certificate(certificate.serial)
    assert client.denial(certificate) == "Certificate revoked"


def test_the_session_name_is_the_common_name(client: Client) -> None:
    for name in ("rack-2", None):
        assert "Unable to assume role" in replace(client, name=name).denial(client.issue())
    closed = client.with_profile("node", accept_session_name=False)
    assert "roleSessionName" in closed.denial(client.issue())


def test_without_a_name_the_session_takes_the_serial(client: Client) -> None:
    role = client.fake.control.put_role("lax", session_name_must_be_cn=False)
    nameless = replace(client.with_profile(role), role=role, name=None)
    assert nameless.granted(client.issue(serial=0xABCD))["assumedRoleUser"]["arn"].endswith("/abcd")


def test_the_profile_lists_the_role_in_this_region(client: Client) -> None:
    assert "listed in the Profile" in client.with_profile().denial(client.issue())
    elsewhere = client.with_profile("node", region="us-east-1")
    assert elsewhere.call(client.issue()).refusal == (404, "ResourceNotFoundException")


def test_the_shortest_duration_wins_and_must_fit_the_role(client: Client) -> None:
    certificate = client.issue()
    assert replace(client, seconds=900).lifetime(certificate) == pytest.approx(900, abs=30)
    assert replace(client, seconds=7200).lifetime(certificate) == pytest.approx(3600, abs=30)
    assert client.lifetime(client.issue(session_seconds=10)) <= 10
    assert replace(client, seconds=899).call(certificate).refusal == (400, "ValidationException")
    generous = replace(client.with_profile("node", duration_seconds=7200), seconds=7200)
    assert "Unable to assume role" in generous.denial(certificate)
