"""Wrong settings on a node that has joined are refused, and the node goes on working."""

import secrets
from collections.abc import Iterator

import pytest

from lab import addresses as at
from lab.host import CLUSTER_VERSION
from lab.instance import Lab
from lab.machine import Machine
from lab.nodeconfig import CONFIG_PATH, for_ssm
from support.assertions import booted_machine, diagnosis_of, edit_config, fix_of, harmless_refusal
from support.credential_clients import api_user, wait_for_lease_renewal
from support.driver import init

ROLES_ANYWHERE = "    iamRolesAnywhere:\n"


@pytest.fixture(scope="module")
def shared_machine(lab: Lab) -> Iterator[Machine]:
    with booted_machine(lab, CLUSTER_VERSION) as machine:
        lab.config(machine, "iam-ra")
        init(machine)
        yield machine


@pytest.fixture
def node(shared_machine: Machine) -> Iterator[Machine]:
    good = shared_machine.read(CONFIG_PATH)
    yield shared_machine
    shared_machine.write(CONFIG_PATH, good, 0o600)


def refused_and_working(machine: Machine) -> str:
    message = harmless_refusal(machine)
    assert api_user(machine) == f"system:node:{machine.name}"
    # The saved configuration is still the good one, and nothing has drifted from it.
    assert init(machine, "--dry-run", config=None)["changes"] == []
    return message


def test_a_role_without_an_access_entry(lab: Lab, node: Machine) -> None:
    arns = lab.account.arns
    role = lab.aws.put_role(f"unlisted-{secrets.token_hex(4)}")
    edit_config(node, arns.role, role)
    edit_config(node, arns.profile, lab.aws.create_profile([role]))
    assert role in fix_of(refused_and_working(node))
    wait_for_lease_renewal(lab, node.name)


def test_a_profile_that_does_not_exist(lab: Lab, node: Machine) -> None:
    profile = lab.account.arns.profile
    edit_config(node, profile, profile[:-12] + "0" * 12)
    assert "profileArn" in fix_of(refused_and_working(node))


def test_a_key_that_is_not_there(node: Machine) -> None:
    edit_config(node, ROLES_ANYWHERE, f"{ROLES_ANYWHERE}      privateKeyPath: /root/typo.key\n")
    message = refused_and_working(node)
    assert "/root/typo.key" in diagnosis_of(message)
    assert "privateKeyPath" in fix_of(message)


def test_a_wrong_api_server_endpoint(node: Machine) -> None:
    endpoint = "    apiServerEndpoint: https://typo.lab.test\n"
    edit_config(node, "  cluster:\n", f"  cluster:\n{endpoint}")
    assert "typo.lab.test" in diagnosis_of(refused_and_working(node))


@pytest.mark.parametrize(
    ("old", "new"),
    [(f"name: {at.CLUSTER}", "name: other"), (f"region: {at.REGION}", "region: us-east-1")],
    ids=["name", "region"],
)
def test_another_cluster(node: Machine, old: str, new: str) -> None:
    edit_config(node, old, new)
    message = refused_and_working(node)
    assert f"belongs to {at.CLUSTER} in {at.REGION}" in diagnosis_of(message)
    assert "spec.cluster" in fix_of(message)


def test_another_node_name_with_a_good_certificate(lab: Lab, node: Machine) -> None:
    name = f"{node.name}-renamed"
    certificate = lab.aws.issue_certificate(lab.account.arns.trust_anchor, name)
    node.write("/root/renamed.pem", certificate.certificate_pem)
    node.write("/root/renamed.key", certificate.key_pem, 0o600)
    paths = "      certificatePath: /root/renamed.pem\n      privateKeyPath: /root/renamed.key\n"
    edit_config(node, f"nodeName: {node.name}\n", f"nodeName: {name}\n{paths}")
    message = refused_and_working(node)
    assert name in diagnosis_of(message)
    assert "--new-identity" in fix_of(message)
    assert lab.cluster.find("node", name) is None


def test_another_provider_which_would_rename_the_node(lab: Lab, node: Machine) -> None:
    activation = lab.aws.create_activation(lab.account.arns.role)
    node.write(CONFIG_PATH, for_ssm(activation).text, 0o600)
    assert "--new-identity" in fix_of(refused_and_working(node))
    assert lab.aws.activation(activation.id).registrations == 0
