"""CAs, and the certificates and keys that they issue."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import NameOID

from fake_aws.control import KeyFormat, KeyType

YEAR = 365 * 86400

type PrivateKey = rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey


@dataclass(frozen=True)
class Identity:
    certificate: x509.Certificate
    key: PrivateKey

    @classmethod
    def from_pem(cls, certificate_pem: str, key_pem: str) -> "Identity":
        key = serialization.load_pem_private_key(key_pem.encode(), None)
        if not isinstance(key, rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey):
            raise ValueError("the key is neither RSA nor EC")
        return cls(x509.load_pem_x509_certificate(certificate_pem.encode()), key)

    def certificate_pem(self) -> str:
        return self.certificate.public_bytes(serialization.Encoding.PEM).decode()

    def key_pem(self, key_format: KeyFormat = "pkcs8") -> str:
        traditional = "pkcs1" if isinstance(self.key, rsa.RSAPrivateKey) else "sec1"
        layouts = {
            "pkcs8": serialization.PrivateFormat.PKCS8,
            traditional: serialization.PrivateFormat.TraditionalOpenSSL,
        }
        if key_format not in layouts:
            raise ValueError(f"this key can be written as {' or '.join(layouts)}, not {key_format}")
        return self.key.private_bytes(
            serialization.Encoding.PEM, layouts[key_format], serialization.NoEncryption()
        ).decode()


def generate_key(key_type: KeyType) -> PrivateKey:
    if key_type == "rsa":
        return rsa.generate_private_key(65537, 2048)
    return ec.generate_private_key({"p256": ec.SECP256R1(), "p384": ec.SECP384R1()}[key_type])


def issue(
    issuer: Identity | None,
    common_name: str,
    *,
    is_ca: bool = False,
    key_type: KeyType = "p256",
    valid_from: float = -YEAR,
    valid_until: float = 10 * YEAR,
    serial: int | None = None,
    hosts: Sequence[str] = (),
) -> Identity:
    """Make a key and its certificate, self-signed without an issuer. Validity is from now."""
    key = generate_key(key_type)
    signer = issuer.key if issuer else key
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])
    usage = x509.KeyUsage(
        digital_signature=True,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=is_ca,
        crl_sign=is_ca,
        encipher_only=False,
        decipher_only=False,
    )
    now = time.time()
    builder = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer.certificate.subject if issuer else subject)
        .public_key(key.public_key())
        .serial_number((1 << 158 | secrets.randbits(158)) if serial is None else serial)
        .not_valid_before(datetime.fromtimestamp(now + valid_from, UTC))
        .not_valid_after(datetime.fromtimestamp(now + valid_until, UTC))
        .add_extension(x509.BasicConstraints(ca=is_ca, path_length=None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False
        )
    )
    if hosts:
        names = x509.SubjectAlternativeName([x509.DNSName(host) for host in hosts])
        builder = builder.add_extension(names, critical=False)
    return Identity(builder.sign(signer, hashes.SHA256()), key)
