"""The AWS CLI is accepted by the fake with the right keys, and refused with wrong ones."""

import base64
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pytest

from fake_aws.control import Credentials
from fake_aws.names import ACCOUNT
from fake_aws.testing.loopback import Loopback, running
from fake_aws.testing.signers import review

DESCRIBE_CLUSTER = ("eks", "describe-cluster", "--name", "edge")


@pytest.fixture(scope="module")
def fake() -> Iterator[Loopback]:
    with running() as fake:
        fake.control.put_role("team/node")
        fake.control.put_cluster(
            "edge",
            endpoint="https://edge.example",
            ca_pem="a certificate",
            version="1.34",
            remote_node_cidrs=["10.1.0.0/16"],
        )
        fake.control.add_access_entry("edge", "node")
        yield fake


@pytest.fixture
def keys(fake: Loopback) -> Credentials:
    return fake.control.role_credentials("node", "rack-1")


def output(fake: Loopback, keys: Credentials, *arguments: str) -> Any:
    result = fake.aws(keys, *arguments)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def error_message(fake: Loopback, keys: Credentials, *arguments: str) -> str:
    result = fake.aws(keys, *arguments)
    assert result.returncode != 0, result.stdout
    return result.stderr


def test_sts_names_the_session_without_the_role_path(fake: Loopback, keys: Credentials) -> None:
    caller = output(fake, keys, "sts", "get-caller-identity")
    assert caller["Arn"] == f"arn:aws:sts::{ACCOUNT}:assumed-role/node/rack-1"
    assert caller["UserId"].endswith(":rack-1")


def test_eks_describes_the_cluster(fake: Loopback, keys: Credentials) -> None:
    cluster = output(fake, keys, *DESCRIBE_CLUSTER)["cluster"]
    assert (cluster["endpoint"], cluster["version"]) == ("https://edge.example", "1.34")
    assert base64.b64decode(cluster["certificateAuthority"]["data"]) == b"a certificate"
    assert cluster["remoteNetworkConfig"] == {"remoteNodeNetworks": [{"cidrs": ["10.1.0.0/16"]}]}


def test_eks_pages_through_access_entries(fake: Loopback, keys: Credentials) -> None:
    other = fake.control.put_role("auditor")
    fake.control.add_access_entry("edge", other, kind="STANDARD")
    listing = output(
        fake, keys, "eks", "list-access-entries", "--cluster-name=edge", "--page-size=1"
    )
    assert listing["accessEntries"] == [other, f"arn:aws:iam::{ACCOUNT}:role/team/node"]
    assert len(fake.control.calls("ListAccessEntries")) == 2


def test_a_cluster_exists_in_its_own_region_only(fake: Loopback, keys: Credentials) -> None:
    stderr = error_message(fake, keys, *DESCRIBE_CLUSTER, "--region=us-east-1")
    assert "(ResourceNotFoundException)" in stderr


def test_only_the_administrator_creates_activations(fake: Loopback, keys: Credentials) -> None:
    command = ("ssm", "create-activation", "--iam-role=team/node", "--registration-limit=2")
    created = output(fake, fake.control.admin_credentials(), *command)
    assert fake.control.activation(created["ActivationId"]).code == created["ActivationCode"]
    assert "(AccessDeniedException)" in error_message(fake, keys, *command)


def test_ecr_password_opens_the_registry(fake: Loopback, keys: Credentials) -> None:
    [login] = output(fake, keys, "ecr", "get-authorization-token")["authorizationData"]
    headers = {"Authorization": f"Basic {login['authorizationToken']}"}
    assert fake.send("GET", f"{login['proxyEndpoint']}/v2/", headers).status == 200


def test_get_token_authenticates_with_the_right_key(fake: Loopback, keys: Credentials) -> None:
    command = ("eks", "get-token", "--cluster-name=edge")
    token = output(fake, keys, *command)["status"]["token"]
    user = review(fake, "edge", token).json()["status"]["user"]
    assert (user["username"], user["groups"]) == ("system:node:rack-1", ["system:nodes"])

    forged = output(fake, replace(keys, secret_access_key="wrong"), *command)["status"]["token"]
    assert review(fake, "edge", forged).status == 403


@pytest.mark.parametrize(
    ("command", "code"),
    [
        ("sts get-caller-identity", "SignatureDoesNotMatch"),
        ("eks describe-cluster --name=edge", "InvalidSignatureException"),
        ("ssm describe-instance-information", "InvalidSignatureException"),
        ("ecr get-login-password", "InvalidSignatureException"),
    ],
)
def test_a_wrong_secret_is_refused(
    fake: Loopback, keys: Credentials, command: str, code: str
) -> None:
    wrong = replace(keys, secret_access_key="wrong")
    assert f"({code})" in error_message(fake, wrong, *command.split())
