"""Signature Version 4 up to the string to sign, which HMAC, RSA and X.509 signers share."""

import hashlib
import hmac
import re
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from urllib.parse import quote, unquote_plus

from fake_aws.wire import Problem, Refusal, Request

HMAC_ALGORITHM = "AWS4-HMAC-SHA256"
CONTENT_HASH = "x-amz-content-sha256"
UNSIGNED_PAYLOAD = "UNSIGNED-PAYLOAD"
LONGEST_LINK_SECONDS = 7 * 86400
TIMESTAMP = "%Y%m%dT%H%M%SZ"
MISMATCH = (
    "The request signature we calculated does not match the signature you provided. "
    "Check your AWS Secret Access Key and signing method. "
    "Consult the service documentation for details."
)


class Skewed(Refusal):
    """A bad signature to most services, and to S3 an error of its own."""


class WrongRegion(Refusal):
    """A bad signature to most services, and to S3 a malformed one."""


@dataclass(frozen=True)
class Claim:
    """A well-formed, timely and rightly scoped signature that nobody has verified yet."""

    algorithm: str
    key_id: str
    scope: str
    token: str | None
    signed_headers: list[str]
    string_to_sign: bytes
    signature: str

    def made_with(self, secret: str) -> bool:
        key = f"AWS4{secret}".encode()
        for part in self.scope.split("/"):
            key = hmac.digest(key, part.encode(), "sha256")
        expected = hmac.digest(key, self.string_to_sign, "sha256").hex()
        return hmac.compare_digest(expected.encode(), self.signature.encode())


def read_claim(
    request: Request, service: str, algorithms: Collection[str] = (HMAC_ALGORITHM,)
) -> Claim:
    """Take the signature from the Authorization header or, if presigned, from the query."""
    algorithm, fields = _fields(request)
    if algorithm not in algorithms:
        raise _malformed(f"Unsupported AWS 'algorithm': '{algorithm}'")
    for name in ("Credential", "SignedHeaders", "Signature", "Date"):
        if not fields.get(name):
            raise _malformed(f"The signature requires the '{name}' parameter.")
    key_id, _, scope = fields["Credential"].partition("/")
    signed_headers = fields["SignedHeaders"].split(";")
    if "host" not in signed_headers:
        raise _malformed("'Host' must be a 'SignedHeader' in the AWS Authorization.")
    if service == "s3":
        sent = {name.lower() for name in request.headers if name.lower().startswith("x-amz-")}
        if unsigned := sent - {*signed_headers, CONTENT_HASH}:
            raise Refusal(Problem.DENIED, f"Headers were not signed: {', '.join(sorted(unsigned))}")
    if service == "s3" and "Algorithm" in fields:
        _check_link(fields, request.now)
    else:
        minutes = 15 if service in ("ecr", "s3", "sts") else 5
        _check_time(fields["Date"], request.now, minutes)
    _check_scope(scope, fields["Date"], request.region, service)
    canonical = _canonical_request(request, signed_headers, service)
    digest = hashlib.sha256(canonical.encode()).hexdigest()
    return Claim(
        algorithm=algorithm,
        key_id=key_id,
        scope=scope,
        token=fields.get("Security-Token") or None,
        signed_headers=signed_headers,
        string_to_sign="\n".join([algorithm, fields["Date"], scope, digest]).encode(),
        signature=fields["Signature"],
    )


def _fields(request: Request) -> tuple[str, dict[str, str]]:
    presigned = {
        name.removeprefix("X-Amz-"): value
        for name, value in request.parameters()
        if name.startswith("X-Amz-")
    }
    authorization = request.header("Authorization")
    if authorization and "Algorithm" in presigned:
        raise _malformed("Found both the 'X-Amz-Algorithm' parameter and an Authorization header.")
    if "Algorithm" in presigned:
        return presigned["Algorithm"], presigned
    if not authorization:
        raise Refusal(Problem.UNSIGNED, "Missing Authentication Token")
    algorithm, _, pairs = authorization.partition(" ")
    fields = dict(pair.strip().partition("=")[::2] for pair in pairs.split(","))
    fields["Date"] = request.header("X-Amz-Date")
    fields["Security-Token"] = request.header("X-Amz-Security-Token")
    return algorithm, fields


def _moment(timestamp: str) -> float:
    try:
        signed = datetime.strptime(timestamp, TIMESTAMP).replace(tzinfo=UTC).timestamp()
    except ValueError:
        signed = None
    if signed is None or not re.fullmatch(r"\d{8}T\d{6}Z", timestamp):
        raise _malformed(f"Date must be in ISO-8601 'basic format'. Got '{timestamp}'.")
    return signed


def _check_link(fields: dict[str, str], now: float) -> None:
    """S3 alone honours a presigned URL for as long as it says."""
    expires = fields.get("Expires", "")
    if not expires.isdecimal() or int(expires) > LONGEST_LINK_SECONDS:
        message = f"X-Amz-Expires must be at most {LONGEST_LINK_SECONDS} seconds"
        raise Refusal("AuthorizationQueryParametersError", message)
    signed = _moment(fields["Date"])
    if now > signed + int(expires):
        raise Refusal(Problem.DENIED, "Request has expired")
    if signed > now + 15 * 60:
        raise Refusal(Problem.DENIED, "Request is not valid yet")


def _check_time(timestamp: str, now: float, minutes: int) -> None:
    signed = _moment(timestamp)
    earliest = now - minutes * 60
    latest = now + minutes * 60
    if signed < earliest:
        raise Skewed(
            Problem.BAD_SIGNATURE,
            f"Signature expired: {timestamp} is now earlier than {_stamp(earliest)} "
            f"({_stamp(now)} - {minutes} min.)",
        )
    if signed > latest:
        raise Skewed(
            Problem.BAD_SIGNATURE,
            f"Signature not yet current: {timestamp} is still later than {_stamp(latest)} "
            f"({_stamp(now)} + {minutes} min.)",
        )


def _check_scope(scope: str, timestamp: str, region: str, service: str) -> None:
    parts = scope.split("/")
    if len(parts) != 4:
        raise _malformed("Credential must have exactly 5 slash-delimited elements.")
    if parts[0] != timestamp[:8]:
        raise _wrong("Date in Credential scope does not match YYYYMMDD from the request's date.")
    if parts[1] != region:
        raise WrongRegion(Problem.BAD_SIGNATURE, "Credential should be scoped to a valid region.")
    if parts[2] != service:
        raise _wrong(f"Credential should be scoped to correct service: '{service}'.")
    if parts[3] != "aws4_request":
        raise _wrong("Credential should be scoped with a valid terminator: 'aws4_request'.")


def _canonical_request(request: Request, signed_headers: list[str], service: str) -> str:
    if service == "s3":
        # S3 encodes a path once, not twice, and checks the body against the header afterwards.
        path = unquote_plus(request.path)
        payload = request.header(CONTENT_HASH) or UNSIGNED_PAYLOAD
    else:
        path = request.path
        payload = hashlib.sha256(request.body).hexdigest()
    parameters = sorted(
        (quote(name, safe=""), quote(value, safe=""))
        for name, value in request.parameters()
        if name != "X-Amz-Signature"
    )
    names = sorted(name.lower() for name in signed_headers)
    headers = []
    for name in names:
        values = request.headers.get_all(name)
        if values is None:
            raise _wrong(f"'{name}' is named as a SignedHeader, but it is not in the request.")
        headers.append(f"{name}:{','.join(' '.join(value.split()) for value in values)}")
    return "\n".join(
        [
            request.method,
            quote(path),
            "&".join(f"{name}={value}" for name, value in parameters),
            *headers,
            "",
            ";".join(names),
            payload,
        ]
    )


def _stamp(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).strftime(TIMESTAMP)


def _malformed(message: str) -> Refusal:
    return Refusal(Problem.MALFORMED_SIGNATURE, message)


def _wrong(message: str) -> Refusal:
    return Refusal(Problem.BAD_SIGNATURE, message)
