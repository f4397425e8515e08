"""`token`, `credentials` and the ECR credential provider, as their callers see them."""

import base64
import json
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass

import pytest

from fake_aws.names import ACCOUNT, REGIONS, registry_host
from lab import addresses as at
from lab.account import NODE_ROLE
from lab.host import CLUSTER_VERSION
from lab.instance import Lab
from lab.machine import Machine
from lab.nodeconfig import Provider
from support.assertions import booted_machine, diagnosis_of, fix_of
from support.credential_clients import (
    AWS_PROVIDERS,
    IMAGE_PROVIDER,
    api_user,
    caller_arn,
    curl,
    epoch,
    exec_credential,
    grants,
    image_request,
    keys_of,
    process_output,
)
from support.driver import error_of, init, keep_service_idle, refusal

EKS_TOKEN_SECONDS = 15 * 60


@dataclass(frozen=True)
class Node:
    machine: Machine
    name: str
    provider: Provider


@pytest.fixture(scope="module", params=AWS_PROVIDERS)
def node(lab: Lab, request: pytest.FixtureRequest) -> Iterator[Node]:
    with booted_machine(lab, CLUSTER_VERSION) as machine:
        lab.config(machine, request.param)
        # The daemon has SSM confirm a new Node, and the fake would count that as a command's call.
        keep_service_idle(machine)
        yield Node(machine, init(machine)["name"], request.param)


def test_the_token_is_an_exec_credential_that_the_api_server_accepts(node: Node) -> None:
    credential = exec_credential(node.machine)
    assert credential["kind"] == "ExecCredential"
    status = credential["status"]
    assert 0 < epoch(status["expirationTimestamp"]) - time.time() <= EKS_TOKEN_SECONDS
    assert api_user(node.machine, status["token"]) == f"system:node:{node.name}"


@pytest.mark.parametrize("version", ["v1", "v1beta1"])
def test_the_token_comes_in_the_version_that_was_asked_for(node: Node, version: str) -> None:
    asked = {"kind": "ExecCredential", "apiVersion": f"client.authentication.k8s.io/{version}"}
    result = node.machine.run("nodegraft", "token", env={"KUBERNETES_EXEC_INFO": json.dumps(asked)})
    assert json.loads(result.stdout)["apiVersion"] == asked["apiVersion"]


def test_a_fresh_cache_needs_no_network(lab: Lab, node: Node) -> None:
    began = time.time()
    offline = node.machine.run("unshare", "--net", "nodegraft", "token")
    assert offline.stderr == ""
    token = json.loads(offline.stdout)["status"]["token"]
    assert api_user(node.machine, token) == f"system:node:{node.name}"
    exec_credential(node.machine)
    assert grants(lab, node.machine, node.provider, began) == []


def test_credentials_are_in_the_process_format_and_sts_accepts_them(node: Node) -> None:
    output = process_output(node.machine)
    assert set(output) == {
        "Version",
        "AccessKeyId",
        "SecretAccessKey",
        "SessionToken",
        "Expiration",
    }
    assert output["Version"] == 1
    assert epoch(output["Expiration"]) > time.time()
    arn = f"arn:aws:sts::{ACCOUNT}:assumed-role/{NODE_ROLE}/{node.name}"
    assert caller_arn(node.machine, keys_of(output)) == arn


@pytest.mark.parametrize("region", REGIONS)
def test_the_image_provider_logs_in_to_the_images_own_region(node: Node, region: str) -> None:
    host = registry_host(region)
    result = node.machine.run(IMAGE_PROVIDER, stdin=image_request(f"{host}/busybox:latest"))
    response = json.loads(result.stdout)
    assert response["apiVersion"] == "credentialprovider.kubelet.k8s.io/v1"
    assert (response["kind"], response["cacheKeyType"]) == (
        "CredentialProviderResponse",
        "Registry",
    )
    assert re.fullmatch(r"[1-9]\d*s", response["cacheDuration"])
    assert int(response["cacheDuration"][:-1]) < 12 * 3600
    assert list(response["auth"]) == [host]
    credentials = "{username}:{password}".format(**response["auth"][host])
    header = f"Authorization: Basic {base64.b64encode(credentials.encode()).decode()}"
    manifest = curl(
        node.machine,
        f"https://{host}/v2/busybox/manifests/latest",
        ("header", header),
        ("header", "Accept: application/vnd.docker.distribution.manifest.list.v2+json"),
    )
    assert manifest["schemaVersion"] == 2


@pytest.mark.parametrize("image", [at.BUSYBOX_IMAGE, f"{registry_host()}.lab.test/busybox"])
def test_the_image_provider_has_no_credentials_for_other_registries(node: Node, image: str) -> None:
    result = node.machine.run(IMAGE_PROVIDER, stdin=image_request(image), check=False)
    assert image in diagnosis_of(error_of(result))


def test_before_a_join_there_is_no_token(machine: Machine) -> None:
    assert "nodegraft init" in fix_of(refusal(machine, "token"))
