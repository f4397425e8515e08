"""The fake's S3, as the AWS CLI and its signer find it."""

import hashlib
import random
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pytest

from fake_aws.control import Bucket, Credentials, StoredObject
from fake_aws.names import service_host
from fake_aws.testing.clients import client
from fake_aws.testing.loopback import Loopback, running
from fake_aws.testing.signers import Draft

S3 = service_host("s3")
BUCKETS = (
    Bucket("plain"),
    Bucket("with.dots"),
    Bucket("open", public=True),
    Bucket("blocked", acls="blocked"),
    Bucket("legacy", acls="allowed"),
    Bucket("eastern", "us-east-1"),
    Bucket("chinese", "cn-north-1"),
)


@pytest.fixture(scope="module")
def fake() -> Iterator[Loopback]:
    with running() as fake:
        for bucket in BUCKETS:
            fake.control.put_bucket(bucket)
        fake.control.put_role("node")
        yield fake


@pytest.fixture
def keys(fake: Loopback) -> Credentials:
    return fake.control.admin_credentials()


def upload(bucket: str, key: str, acl: str = "") -> Draft:
    return Draft("PUT", f"https://{bucket}.{S3}/{key}", {"x-amz-acl": acl} if acl else {}, b"text")


@pytest.mark.parametrize(
    ("bucket", "host"),
    [("plain", f"plain.{S3}"), pytest.param("with.dots", S3, marks=pytest.mark.full)],
)
def test_the_cli_stores_and_fetches_an_object(
    fake: Loopback, keys: Credentials, tmp_path: Path, bucket: str, host: str
) -> None:
    content = random.randbytes(3 << 20)
    key = "a b/c+d=é"
    (tmp_path / "sent").write_bytes(content)
    for command in (("put-object", f"--body={tmp_path}/sent"), ("get-object", f"{tmp_path}/got")):
        result = fake.aws(keys, "s3api", *command, f"--bucket={bucket}", f"--key={key}")
        assert result.returncode == 0, result.stderr
        assert fake.control.calls()[-1].host == host
    assert (tmp_path / "got").read_bytes() == content
    stored = StoredObject(hashlib.sha256(content).hexdigest(), len(content), acl="")
    assert fake.control.objects(bucket)[key] == stored


def test_the_cli_follows_a_bucket_to_its_region(fake: Loopback, keys: Credentials) -> None:
    result = fake.aws(keys, "s3api", "head-bucket", "--bucket=eastern")
    assert '"BucketRegion": "us-east-1"' in result.stdout, result.stderr
    hops = [(call.region, call.status) for call in fake.control.calls("HeadBucket")[-2:]]
    assert hops == [("us-west-2", 301), ("us-east-1", 200)]


def test_head_bucket_tells_missing_from_denied(fake: Loopback, keys: Credentials) -> None:
    def status(bucket: str, caller: Credentials) -> int:
        return Draft("HEAD", f"https://{S3}/{bucket}", {}).sign(caller, "s3").send(fake).status

    assert status("plain", keys) == 200
    assert status("absent", keys) == status("chinese", keys) == 404
    assert status("plain", fake.control.role_credentials("node", "one")) == 403
    assert status("plain", fake.control.admin_credentials(region="cn-north-1")) == 403


def test_a_spoiled_upload_stores_nothing(fake: Loopback, keys: Credentials) -> None:
    signed = upload("legacy", "spoiled").sign(keys, "s3")
    forged = replace(keys, secret_access_key="wrong")
    for draft, refusal in (
        (upload("legacy", "spoiled"), (403, "AccessDenied")),
        (upload("legacy", "spoiled").sign(forged, "s3"), (403, "SignatureDoesNotMatch")),
        (replace(signed, body=b"else"), (400, "XAmzContentSHA256Mismatch")),
        (replace(signed, headers=signed.headers | {"x-amz-acl": "private"}), (403, "AccessDenied")),
    ):
        assert draft.send(fake).refusal == refusal
    assert "spoiled" not in fake.control.objects("legacy")


def test_a_public_acl_needs_a_bucket_that_takes_it(fake: Loopback, keys: Credentials) -> None:
    for bucket, refusal in (
        ("plain", (400, "AccessControlListNotSupported")),
        ("blocked", (403, "AccessDenied")),
    ):
        assert upload(bucket, "x", "public-read").sign(keys, "s3").send(fake).refusal == refusal


@pytest.mark.parametrize(
    ("bucket", "acl", "status"),
    [("plain", "", 403), ("legacy", "", 403), ("legacy", "public-read", 206), ("open", "", 206)],
)
def test_an_anonymous_client_reads_only_what_is_public(
    fake: Loopback, keys: Credentials, bucket: str, acl: str, status: int
) -> None:
    draft = upload(bucket, f"shown{acl}", acl)
    assert draft.sign(keys, "s3").send(fake).status == 200
    answer = fake.send("GET", draft.url, {"Range": "bytes=1-"})
    assert (answer.status, answer.body == b"ext") == (status, status == 206)
    assert fake.send("HEAD", f"{draft.url}.absent").status == 403


def test_objects_are_listed_in_pages_and_deleted(fake: Loopback) -> None:
    fake.control.put_bucket(Bucket("listed"))
    for key in ("kept", "old/b c+d", "old/a", "old/e"):
        fake.control.put_object("listed", key, "text")
    s3 = client(fake, "s3")
    listing = s3.get_paginator("list_objects_v2")
    seen = []
    for page in listing.paginate(Bucket="listed", Prefix="old/", PaginationConfig={"PageSize": 2}):
        seen.append([each["Key"] for each in page["Contents"]])
        for key in seen[-1]:
            s3.delete_object(Bucket="listed", Key=key)
    assert seen == [["old/a", "old/b c+d"], ["old/e"]]
    assert list(fake.control.objects("listed")) == ["kept"]


def test_a_presigned_url_gives_one_object_until_it_expires(
    fake: Loopback, keys: Credentials
) -> None:
    def link(signer: Credentials, seconds: int) -> str:
        presign = client(fake, "s3", signer).generate_presigned_url
        return str(presign("get_object", {"Bucket": "plain", "Key": "linked"}, seconds))

    for key in ("linked", "other"):
        fake.control.put_object("plain", key, "text")
    later = "127.0.0.4"
    fake.control.set_clock_skew(later, 3600)
    assert fake.send("GET", link(keys, 7200), client=later).body == b"text"
    ended = fake.control.role_credentials("node", "one", seconds=-1)
    for url, refusal in (
        (link(keys, 60), (403, "AccessDenied")),
        (link(keys, 7200).replace("linked", "other"), (403, "SignatureDoesNotMatch")),
        (link(keys, 7 * 86400 + 1), (400, "AuthorizationQueryParametersError")),
        (link(ended, 7200), (400, "ExpiredToken")),
    ):
        assert fake.send("GET", url, client=later).refusal == refusal
