"""Whether Roles Anywhere would trust a certificate."""

from collections.abc import Sequence

from cryptography import x509
from cryptography.exceptions import InvalidSignature


def fit_to_sign(leaf: x509.Certificate) -> bool:
    """An X.509v3 end entity with digitalSignature usage, itself signed with SHA-256 or better."""
    usage = _extension(leaf, x509.KeyUsage)
    digest = leaf.signature_hash_algorithm
    return (
        leaf.version is x509.Version.v3
        and not _is_ca(leaf)
        and usage is not None
        and usage.digital_signature
        and digest is not None
        and digest.digest_size >= 32
    )


def path_to_anchor(
    leaf: x509.Certificate,
    intermediates: Sequence[x509.Certificate],
    anchor: x509.Certificate,
    now: float,
) -> list[x509.Certificate] | None:
    """The certificates from leaf to anchor, if each is valid now and issued by the next."""
    path = [leaf]
    unused = [anchor, *intermediates]
    while path[-1] != anchor:
        issuer = next((each for each in unused if _issued(each, path[-1])), None)
        if issuer is None:
            return None
        unused.remove(issuer)
        path.append(issuer)
    current = all(
        each.not_valid_before_utc.timestamp() <= now <= each.not_valid_after_utc.timestamp()
        for each in path
    )
    return path if current else None


def _issued(issuer: x509.Certificate, subject: x509.Certificate) -> bool:
    try:
        subject.verify_directly_issued_by(issuer)
    except (InvalidSignature, TypeError, ValueError):
        return False
    usage = _extension(issuer, x509.KeyUsage)
    return _is_ca(issuer) and usage is not None and usage.key_cert_sign


def _is_ca(certificate: x509.Certificate) -> bool:
    constraints = _extension(certificate, x509.BasicConstraints)
    return constraints is not None and constraints.ca


def _extension[T: x509.ExtensionType](certificate: x509.Certificate, kind: type[T]) -> T | None:
    try:
        return certificate.extensions.get_extension_for_class(kind).value
    except x509.ExtensionNotFound:
        return None
