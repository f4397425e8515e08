"""Where `init` reads its configuration and its activation code, and whom it leaves in peace."""

import base64
import gzip
import secrets
from collections.abc import Iterator

import pytest

from fake_aws.control import NODE_ACTIONS
from lab import addresses as at
from lab.instance import Lab
from lab.machine import Machine
from lab.nodeconfig import CONFIG_PATH
from support.assertions import booted_machine, diagnosis_of, edit_config, fix_of, harmless_refusal
from support.credential_clients import api_user, process_output
from support.driver import SAVED_CONFIG, init, init_command, refusal

USER_DATA = "imds://user-data"
CODE_FILE = "/root/activation-code"
MULTIPART = """\
MIME-Version: 1.0
Content-Type: multipart/mixed; boundary="PART"

--PART
Content-Type: text/x-shellscript

#!/bin/sh
echo "kind: NodeConfig"

--PART
Content-Type: application/node.eks.aws

{config}
--PART
Content-Type: application/node.eks.aws

apiVersion: node.eks.aws/v1alpha1
kind: NodeConfig
spec:
  node: {{zone: second-part}}

--PART--
"""


@pytest.fixture(scope="module")
def unjoined(lab: Lab) -> Iterator[Machine]:
    """Never joined, and never told to read from the metadata service."""
    with booted_machine(lab) as machine:
        lab.config(machine, "iam-ra")
        yield machine


@pytest.mark.parametrize("source", [f"file://{CONFIG_PATH}", CONFIG_PATH, "node.yaml", "-"])
def test_a_local_source_is_read_without_asking_for_metadata(unjoined: Machine, source: str) -> None:
    stdin = unjoined.read(CONFIG_PATH) if source == "-" else ""
    changes = init(unjoined, "--dry-run", config=source, stdin=stdin)["changes"]
    assert SAVED_CONFIG in [change["name"] for change in changes]
    assert unjoined.traffic.metadata_packets() == 0


@pytest.mark.parametrize("source", ["s3://bucket/node.yaml", "imds://meta-data"])
def test_an_unknown_source_is_refused_with_the_known_ones(unjoined: Machine, source: str) -> None:
    message = harmless_refusal(unjoined, source=source)
    assert source.partition("//")[0] in diagnosis_of(message)
    for known in ("file://", USER_DATA, "standard input"):
        assert known in fix_of(message)
    assert unjoined.traffic.metadata_packets() == 0


def test_a_missing_file_or_source_does_not_fall_back_on_metadata(unjoined: Machine) -> None:
    assert "/root/absent.yaml" in harmless_refusal(unjoined, source="file:///root/absent.yaml")
    assert "-c" in fix_of(refusal(unjoined, "init"))
    assert unjoined.traffic.metadata_packets() == 0


@pytest.mark.parametrize(
    "text",
    [
        "",
        "spec: [unclosed\n",
        "apiVersion: node.eks.aws/v1alpha1\nkind: NodeConfig\nspec: {cluster: {name: lab}}\n",
    ],
    ids=["empty", "not-yaml", "no-region-or-provider"],
)
def test_a_malformed_configuration_does_not_fall_back_on_metadata(
    unjoined: Machine, text: str
) -> None:
    result = unjoined.run(*init_command(config="-"), stdin=text, check=False)
    assert result.returncode == 1
    assert "standard input" in result.stderr
    assert unjoined.traffic.metadata_packets() == 0


def test_plain_and_compressed_user_data(lab: Lab, machine: Machine) -> None:
    text = lab.config(machine, "iam-ra").text
    machine.run("rm", CONFIG_PATH)
    for user_data in (text, gzip.compress(text.encode())):
        machine.traffic.serve_user_data(user_data)
        assert init(machine, "--dry-run", config=USER_DATA)["changes"]
    assert machine.traffic.metadata_packets() > 0


@pytest.mark.preinstalled
def test_a_join_from_multipart_user_data(lab: Lab, machine: Machine) -> None:
    machine.traffic.serve_user_data(MULTIPART.format(config=lab.config(machine, "ssm").text))
    machine.run("rm", CONFIG_PATH)
    summary = init(machine, config=USER_DATA)
    assert (summary["status"], summary["zone"]) == ("Ready", "second-part")

    asked = len(machine.traffic.requests("user-data"))
    assert init(machine, "--dry-run", config=None)["changes"] == []
    assert len(machine.traffic.requests("user-data")) == asked


def test_an_instance_without_user_data(machine: Machine) -> None:
    machine.traffic.serve_user_data("")
    message = harmless_refusal(machine, source=USER_DATA)
    assert "404" in diagnosis_of(message)
    assert "user data" in message


@pytest.mark.preinstalled
def test_the_activation_code_file_is_needed_only_to_register(lab: Lab, machine: Machine) -> None:
    activation = lab.config(machine, "ssm").activation
    assert activation
    edit_config(machine, f"activationCode: {activation.code}", f"activationCodeFile: {CODE_FILE}")
    assert CODE_FILE in diagnosis_of(harmless_refusal(machine))

    machine.write(CODE_FILE, f"{activation.code}\n", 0o600)
    name = init(machine)["name"]
    assert activation.code not in machine.read(SAVED_CONFIG)

    machine.run("rm", CODE_FILE)
    assert init(machine)["name"] == name
    assert api_user(machine) == f"system:node:{name}"
    assert lab.aws.activation(activation.id).registrations == 1
    # Neither the join, nor kubelet and the daemon since, had any use for the metadata service.
    assert process_output(machine)["AccessKeyId"]
    assert machine.traffic.metadata_packets() == 0


@pytest.mark.preinstalled
def test_a_fully_described_cluster_needs_no_permission_for_eks(lab: Lab, machine: Machine) -> None:
    actions = [action for action in NODE_ACTIONS if not action.startswith("eks:")]
    role = lab.aws.put_role(f"no-eks-{secrets.token_hex(4)}", actions)
    lab.config(machine, "iam-ra", role=role)
    details = {
        "apiServerEndpoint": at.API_ENDPOINT,
        "certificateAuthority": base64.b64encode(lab.cluster.ca.certificate.read_bytes()).decode(),
        "cidr": at.SERVICES,
    }
    lines = "".join(f"    {key}: {value}\n" for key, value in details.items())
    edit_config(machine, "  cluster:\n", f"  cluster:\n{lines}")
    lab.aws.add_access_entry(at.CLUSTER, role)
    try:
        assert init(machine)["status"] == "Ready"
    finally:
        lab.aws.remove_access_entry(at.CLUSTER, role)
    assert lab.aws.calls("DescribeCluster", client=machine.source_address) == []
    assert machine.traffic.metadata_packets() == 0
