"""CAs: one for the lab's internet, one for its cluster, one nobody trusts."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
    load_pem_private_key,
)
from cryptography.x509.oid import ExtendedKeyUsageOID

from lab.host import write


@dataclass(frozen=True)
class KeyPair:
    stem: Path

    @property
    def certificate(self) -> Path:
        return self.stem.with_suffix(".crt")

    @property
    def key(self) -> Path:
        return self.stem.with_suffix(".key")

    def public_key_hash(self) -> str:
        """The pin that kubeadm calls a CA certificate hash."""
        key = x509.load_pem_x509_certificate(self.certificate.read_bytes()).public_key()
        encoded = key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
        return "sha256:" + hashlib.sha256(encoded).hexdigest()

    def create(
        self,
        subject: str,
        issuer: "KeyPair | None" = None,
        hosts: Iterable[str] = (),
        until: datetime | None = None,
    ) -> None:
        """With no issuer, make a CA. `subject` is like `CN=name,O=group`."""
        key = signer = ec.generate_private_key(ec.SECP256R1())
        name = issuer_name = x509.Name.from_rfc4514_string(subject)
        if issuer:
            loaded = load_pem_private_key(issuer.key.read_bytes(), None)
            assert isinstance(loaded, ec.EllipticCurvePrivateKey)
            signer = loaded
            issuer_name = x509.load_pem_x509_certificate(issuer.certificate.read_bytes()).subject
        now = datetime.now(UTC)
        builder = (
            x509.CertificateBuilder(
                issuer_name,
                name,
                key.public_key(),
                x509.random_serial_number(),
                now - timedelta(days=1),
                until or now + timedelta(days=365),
            )
            .add_extension(x509.BasicConstraints(ca=not issuer, path_length=None), critical=True)
            .add_extension(key_usage(is_ca=not issuer), critical=True)
        )
        extensions: list[x509.ExtensionType] = [
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
        ]
        if names := [general_name(host) for host in hosts]:
            extensions.append(x509.SubjectAlternativeName(names))
        if issuer:
            purpose = ExtendedKeyUsageOID.SERVER_AUTH if names else ExtendedKeyUsageOID.CLIENT_AUTH
            extensions.append(x509.ExtendedKeyUsage([purpose]))
        for extension in extensions:
            builder = builder.add_extension(extension, critical=False)
        write(self.certificate, builder.sign(signer, hashes.SHA256()).public_bytes(Encoding.PEM))
        pem = key.private_bytes(Encoding.PEM, PrivateFormat.TraditionalOpenSSL, NoEncryption())
        write(self.key, pem, 0o600)


def general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def key_usage(*, is_ca: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_ca,
        crl_sign=is_ca,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
