"""The fake checks every part of a SigV4 request, and of a Kubernetes token made from one."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from email.utils import parsedate_to_datetime

import pytest

from fake_aws.control import Credentials
from fake_aws.names import GLOBAL_STS_HOST
from fake_aws.testing.loopback import Loopback, running
from fake_aws.testing.signers import Draft, ecr_login, identity, review, ssm, token_of

DRAFTS: dict[str, Callable[[], Draft]] = {
    "sts": identity,
    "ssm": lambda: ssm("DescribeInstanceInformation", {}),
    "ecr": ecr_login,
    "eks": lambda: Draft("GET", "https://eks.us-west-2.amazonaws.com/clusters/edge", {}),
}
BAD_SIGNATURE = {
    "sts": (403, "SignatureDoesNotMatch"),
    "ssm": (400, "InvalidSignatureException"),
    "ecr": (400, "InvalidSignatureException"),
    "eks": (403, "InvalidSignatureException"),
}
UNKNOWN_KEY = {
    "sts": (403, "InvalidClientTokenId"),
    "ssm": (400, "UnrecognizedClientException"),
    "ecr": (400, "UnrecognizedClientException"),
    "eks": (403, "UnrecognizedClientException"),
}
EXPIRED_KEY = {
    "sts": (403, "ExpiredToken"),
    "ssm": (400, "ExpiredTokenException"),
    "ecr": (400, "ExpiredTokenException"),
    "eks": (403, "ExpiredTokenException"),
}
each_service = pytest.mark.parametrize("service", DRAFTS)


@pytest.fixture(scope="module")
def fake() -> Iterator[Loopback]:
    with running() as fake:
        fake.control.put_role("node")
        for cluster in ("edge", "core"):
            fake.control.put_cluster(cluster, endpoint="https://x", ca_pem="", version="1.34")
            fake.control.add_access_entry(cluster, "node")
        yield fake


@pytest.fixture
def keys(fake: Loopback) -> Credentials:
    return fake.control.role_credentials("node", "rack-1")


@each_service
def test_a_key_needs_its_own_token(fake: Loopback, keys: Credentials, service: str) -> None:
    assert DRAFTS[service]().sign(keys, service).send(fake).status == 200
    another = fake.control.role_credentials("node", "rack-1").session_token
    for wrong in (
        replace(keys, session_token=None),
        replace(keys, session_token=another),
        replace(keys, access_key_id=keys.access_key_id[::-1]),
    ):
        assert DRAFTS[service]().sign(wrong, service).send(fake).refusal == UNKNOWN_KEY[service]


@each_service
def test_an_expired_key_is_refused(fake: Loopback, service: str) -> None:
    keys = fake.control.role_credentials("node", "rack-1", seconds=-1)
    assert DRAFTS[service]().sign(keys, service).send(fake).refusal == EXPIRED_KEY[service]


@each_service
def test_an_unsigned_request_is_refused(fake: Loopback, service: str) -> None:
    assert str(DRAFTS[service]().send(fake).refusal[1]).startswith("MissingAuthenticationToken")


@each_service
def test_the_scope_names_the_endpoint(fake: Loopback, keys: Credentials, service: str) -> None:
    for scope in ((service, "us-east-1"), ("s3", "us-west-2")):
        assert DRAFTS[service]().sign(keys, *scope).send(fake).refusal == BAD_SIGNATURE[service]


def test_the_signature_covers_body_query_and_headers(fake: Loopback, keys: Credentials) -> None:
    signed = DRAFTS["ssm"]().sign(keys, "ssm")
    retargeted = signed.headers | {"X-Amz-Target": "AmazonSSM.DeregisterManagedInstance"}
    for spoiled in (
        replace(signed, body=b"{ }"),
        replace(signed, url=signed.url + "?a=b"),
        replace(signed, headers=retargeted),
    ):
        assert spoiled.send(fake).refusal == BAD_SIGNATURE["ssm"]


def test_global_sts_is_in_us_east_1(fake: Loopback, keys: Credentials) -> None:
    assert identity(GLOBAL_STS_HOST).sign(keys, "sts", "us-east-1").send(fake).status == 200
    assert identity(GLOBAL_STS_HOST).sign(keys, "sts").send(fake).refusal == BAD_SIGNATURE["sts"]


@pytest.mark.parametrize(("service", "minutes"), [("sts", 15), ("ecr", 15), ("ssm", 5), ("eks", 5)])
@pytest.mark.parametrize(("sign", "words"), [(1, b"expired"), (-1, b"not yet current")])
def test_skew_is_tolerated_up_to_a_limit(
    fake: Loopback, keys: Credentials, service: str, minutes: int, sign: int, words: bytes
) -> None:
    client = "127.0.0.2"
    signed = DRAFTS[service]().sign(keys, service)
    fake.control.set_clock_skew(client, sign * (minutes - 1) * 60)
    assert signed.send(fake, client).status == 200

    skew = sign * (minutes + 1) * 60
    fake.control.set_clock_skew(client, skew)
    answer = signed.send(fake, client)
    assert answer.refusal == BAD_SIGNATURE[service]
    assert b"Signature " + words in answer.body
    told = parsedate_to_datetime(answer.headers["Date"]).timestamp()
    assert told == pytest.approx(time.time() + skew, abs=30)
    assert signed.send(fake).status == 200


def test_a_session_feels_a_change_of_permissions(fake: Loopback) -> None:
    fake.control.put_role("reader", ["eks:Describe*"])
    signed = DRAFTS["eks"]().sign(fake.control.role_credentials("reader", "rack-1"), "eks")
    assert signed.send(fake).status == 200
    fake.control.put_role("reader", ["eks:List*"])
    answer = signed.send(fake)
    assert answer.refusal == (403, "AccessDeniedException")
    assert "not authorized to perform: eks:DescribeCluster" in answer.json()["message"]


def for_cluster(cluster: str) -> Draft:
    return replace(identity(), headers={"x-k8s-aws-id": cluster})


def test_a_presigned_call_is_answered_in_json(fake: Loopback, keys: Credentials) -> None:
    draft = for_cluster("edge").presign(keys)
    draft.headers["Accept"] = "application/json"
    result = draft.send(fake).json()["GetCallerIdentityResponse"]["GetCallerIdentityResult"]
    assert result["Arn"].endswith("/node/rack-1")


def test_a_token_is_for_one_cluster(fake: Loopback, keys: Credentials) -> None:
    token = token_of(for_cluster("edge").presign(keys).url)
    assert review(fake, "edge", token).json()["status"]["authenticated"] is True
    assert review(fake, "core", token).json()["status"]["authenticated"] is False


def test_a_token_dies_with_its_key(fake: Loopback) -> None:
    keys = fake.control.role_credentials("node", "rack-1", seconds=-1)
    assert review(fake, "edge", token_of(for_cluster("edge").presign(keys).url)).status == 403
    assert fake.control.calls("TokenReview")[-1].error == "ExpiredToken"


def test_a_token_needs_an_access_entry(fake: Loopback) -> None:
    fake.control.put_role("guest")
    keys = fake.control.role_credentials("guest", "ann")
    token = token_of(for_cluster("edge").presign(keys).url)
    fake.control.add_access_entry("edge", "guest", kind="STANDARD", groups=["viewers"])
    assert review(fake, "edge", token).json()["status"]["user"]["groups"] == ["viewers"]
    fake.control.remove_access_entry("edge", "guest")
    assert review(fake, "edge", token).status == 403
    assert fake.control.calls("TokenReview")[-1].error == "NoAccessEntry"


def test_a_token_keeps_to_the_authenticators_format(fake: Loopback, keys: Credentials) -> None:
    good = for_cluster("edge").presign(keys).url
    extended = replace(for_cluster("edge"), url=identity().url + "&Extra=1")
    for token in (
        token_of(good) + "=",
        token_of(good).replace("k8s-aws-v1", "k8s-aws-v2"),
        token_of(good.replace("https:", "http:")),
        token_of(good.replace(".com/", ".com:443/")),
        token_of(good + "&action=GetCallerIdentity"),
        token_of(extended.presign(keys).url),
        token_of(identity().presign(keys).url),
        token_of(for_cluster("edge").presign(keys, expires=901).url),
    ):
        assert review(fake, "edge", token).status == 403
        assert fake.control.calls("TokenReview")[-1].error == "InvalidToken"
