"""Signed requests, made by the AWS CLI's botocore so that the fake does not check its own work.

For SSM's RSA scheme and for Roles Anywhere, botocore still builds the string to sign.
"""

import base64
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import import_module
from typing import Any

from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from fake_aws.control import Credentials
from fake_aws.names import DEFAULT_REGION, webhook_url
from fake_aws.testing.loopback import LOOPBACK, Answer, Loopback

# The CLI carries its own botocore, without type hints, and makes it importable when it loads.
import_module("awscli")
auth: Any = import_module("botocore.auth")
awsrequest: Any = import_module("botocore.awsrequest")
credentials: Any = import_module("botocore.credentials")

HMAC = "AWS4-HMAC-SHA256"
IDENTITY_QUERY = "Action=GetCallerIdentity&Version=2011-06-15"
SSM_PADDING = padding.PSS(padding.MGF1(hashes.SHA256()), 32)


@dataclass
class Draft:
    """A request that a test may sign, and spoil before or after, and then send."""

    method: str
    url: str
    headers: dict[str, str]
    body: bytes = b""

    def sign(self, keys: Credentials, service: str, region: str = DEFAULT_REGION) -> "Draft":
        signer = auth.S3SigV4Auth if service == "s3" else auth.SigV4Auth
        self.headers = dict(self._signed(signer(_keys(keys), service, region)).headers)
        return self

    def presign(
        self, keys: Credentials, region: str = DEFAULT_REGION, expires: int = 60
    ) -> "Draft":
        self.url = self._signed(auth.SigV4QueryAuth(_keys(keys), "sts", region, expires)).url
        return self

    def sign_with(
        self,
        signer: Callable[[bytes], str],
        key_id: str,
        service: str,
        region: str = DEFAULT_REGION,
        algorithm: str = HMAC,
    ) -> "Draft":
        self.headers["X-Amz-Date"] = datetime.now(UTC).strftime("%Y%m%dT%H%M%SZ")
        request = self._request()
        request.context["timestamp"] = self.headers["X-Amz-Date"]
        sigv4 = auth.SigV4Auth(credentials.Credentials(key_id, ""), service, region)
        text = sigv4.string_to_sign(request, sigv4.canonical_request(request))
        self.headers["Authorization"] = (
            f"{algorithm} Credential={sigv4.scope(request)}, "
            f"SignedHeaders={sigv4.signed_headers(sigv4.headers_to_sign(request))}, "
            f"Signature={signer(text.replace(HMAC, algorithm).encode())}"
        )
        return self

    def send(self, fake: Loopback, client: str = LOOPBACK) -> Answer:
        return fake.send(self.method, self.url, self.headers, self.body or None, client=client)

    def _signed(self, signer: Any) -> Any:
        request = self._request()
        signer.add_auth(request)
        return request

    def _request(self) -> Any:
        return awsrequest.AWSRequest(self.method, self.url, self.headers, self.body)


def _keys(keys: Credentials) -> Any:
    return credentials.Credentials(keys.access_key_id, keys.secret_access_key, keys.session_token)


def json_rpc(host: str, target: str, body: Mapping[str, object]) -> Draft:
    headers = {"Content-Type": "application/x-amz-json-1.1", "X-Amz-Target": target}
    return Draft("POST", f"https://{host}/", headers, json.dumps(body).encode())


def ssm(operation: str, body: Mapping[str, object], region: str = DEFAULT_REGION) -> Draft:
    return json_rpc(f"ssm.{region}.amazonaws.com", f"AmazonSSM.{operation}", body)


def ecr_login(region: str = DEFAULT_REGION) -> Draft:
    target = "AmazonEC2ContainerRegistry_V20150921.GetAuthorizationToken"
    return json_rpc(f"api.ecr.{region}.amazonaws.com", target, {})


def identity(host: str = f"sts.{DEFAULT_REGION}.amazonaws.com") -> Draft:
    return Draft("GET", f"https://{host}/?{IDENTITY_QUERY}", {})


def token_of(url: str) -> str:
    return "k8s-aws-v1." + base64.urlsafe_b64encode(url.encode()).decode().rstrip("=")


def review(fake: Loopback, cluster: str, token: str) -> Answer:
    body = {
        "apiVersion": "authentication.k8s.io/v1",
        "kind": "TokenReview",
        "spec": {"token": token},
    }
    return fake.send("POST", webhook_url(cluster), body=json.dumps(body).encode())


class InstanceKey:
    """A managed instance's RSA key."""

    def __init__(self, bits: int = 2048) -> None:
        self._key = rsa.generate_private_key(65537, bits)
        der = self._key.public_key().public_bytes(
            serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
        )
        self.public = base64.b64encode(der).decode()

    def sign(self, text: bytes, scheme: padding.AsymmetricPadding = SSM_PADDING) -> str:
        return base64.b64encode(self._key.sign(text, scheme, hashes.SHA256())).decode()
