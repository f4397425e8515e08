"""The fake's registry front: logins, permissions, and layers from another host."""

import base64
from collections.abc import Iterator
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from fake_aws.names import EKS_IMAGES_ACCOUNT, layer_host, registry_host
from fake_aws.testing.loopback import LOOPBACK, Loopback, in_background, running
from fake_aws.testing.signers import ecr_login

REPOSITORY = f"https://{registry_host(account=EKS_IMAGES_ACCOUNT)}/v2/eks/pause"
MANIFEST = f"{REPOSITORY}/manifests/3.5"
LAYER = f"{REPOSITORY}/blobs/sha256:0a"


@pytest.fixture(scope="module")
def fake(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Loopback]:
    root = tmp_path_factory.mktemp("registry")
    for name, content in (("manifests/3.5", "a manifest"), ("blobs/sha256:0a", "a layer")):
        path = root / "v2/eks/pause" / name
        path.parent.mkdir(parents=True)
        path.write_text(content)
    backend = ThreadingHTTPServer((LOOPBACK, 0), partial(SimpleHTTPRequestHandler, directory=root))
    with in_background(backend) as port, running(port) as fake:
        fake.control.put_role("node")
        yield fake


def log_in(fake: Loopback, role: str = "node", region: str = "us-west-2") -> dict[str, str]:
    keys = fake.control.role_credentials(role, "rack-1")
    answer = ecr_login(region).sign(keys, "ecr", region).send(fake)
    return {"Authorization": f"Basic {answer.json()['authorizationData'][0]['authorizationToken']}"}


def test_a_pull_needs_a_password_from_the_same_region(fake: Loopback) -> None:
    assert fake.send("GET", MANIFEST, log_in(fake)).body == b"a manifest"
    guess = {"Authorization": f"Basic {base64.b64encode(b'AWS:guess').decode()}"}
    for headers in ({}, guess, log_in(fake, region="us-east-1")):
        answer = fake.send("GET", MANIFEST, headers)
        assert answer.status == 401
        assert answer.headers["WWW-Authenticate"].startswith("Basic realm=")


def test_head_gives_the_length(fake: Loopback) -> None:
    answer = fake.send("HEAD", LAYER, log_in(fake))
    assert (answer.status, answer.headers["Content-Length"]) == (200, str(len("a layer")))


def test_a_layer_comes_from_a_bucket_that_takes_no_password(fake: Loopback) -> None:
    login = log_in(fake)
    redirect = fake.send("GET", LAYER, login)
    link = redirect.headers["Location"]
    assert redirect.status == 307
    assert link.startswith(f"https://{layer_host('us-west-2')}/")
    assert fake.send("GET", link).body == b"a layer"
    assert fake.send("GET", link, login).refusal == (400, "InvalidArgument")
    another = link.replace("sha256:0a", "sha256:0b")
    assert fake.send("GET", another).refusal == (403, "SignatureDoesNotMatch")
    assert fake.send("GET", f"{REPOSITORY}/blobs/sha256:0b", login).status == 404


def test_manifests_and_layers_need_their_own_permissions(fake: Loopback) -> None:
    fake.control.put_role("lister", ["ecr:GetAuthorizationToken", "ecr:BatchGetImage"])
    login = log_in(fake, "lister")
    assert fake.send("GET", MANIFEST, login).status == 200
    answer = fake.send("GET", LAYER, login)
    assert (answer.status, answer.json()["errors"][0]["code"]) == (403, "DENIED")
