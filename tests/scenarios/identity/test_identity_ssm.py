"""An SSM identity: its heartbeat, its key, and its tie to one machine.

The tests run in order on two nodes. The last test of each takes its identity away.
"""

import json
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass

import pytest

from fake_aws.control import FaultMode
from lab.host import CLUSTER_VERSION, wait_for
from lab.instance import Lab
from lab.machine import Machine
from support.assertions import booted_machine, diagnosis_of, fix_of, harmless_refusal
from support.credential_clients import (
    IDENTITY_DIRECTORY,
    api_user,
    call_aws,
    grants,
    keys_of,
    process_output,
)
from support.driver import init, refusal

SHORT_SESSION = 6
"""SSM asks for a new key only when it gives credentials, so these must be renewed often."""


@dataclass(frozen=True)
class SsmNode:
    machine: Machine
    instance: str


def ssm_node(lab: Lab, session: float | None) -> Iterator[SsmNode]:
    with booted_machine(lab, CLUSTER_VERSION) as machine:
        lab.config(machine, "ssm", session=session)
        yield SsmNode(machine, init(machine)["name"])


@pytest.fixture(scope="module")
def node(lab: Lab) -> Iterator[SsmNode]:
    yield from ssm_node(lab, None)


@pytest.fixture(scope="module")
def renewing(lab: Lab) -> Iterator[SsmNode]:
    yield from ssm_node(lab, SHORT_SESSION)


def registrations(lab: Lab, instance: str) -> int:
    return lab.aws.activation(lab.aws.instance(instance).activation_id).registrations


def wait_for_rotation(lab: Lab, machine: Machine, instance: str, count: int) -> None:
    """Also waits for proof that the node holds the key that SSM now has."""
    wait_for("a new key", lambda: lab.aws.instance(instance).key_rotations >= count)
    rotated = time.time()
    wait_for("credentials for the new key", lambda: grants(lab, machine, "ssm", rotated))


def identity_files(machine: Machine) -> set[str]:
    """Digests with their paths. The cache is left out, since the daemon may renew it."""
    find = f"find {IDENTITY_DIRECTORY} -type f ! -name '*credentials*' -exec sha256sum {{}} +"
    return set(machine.sh(find).splitlines())


def change_machine_id(machine: Machine) -> None:
    machine.sh(f"umount /etc/machine-id || true; echo {secrets.token_hex(16)} > /etc/machine-id")


def test_the_heartbeat_makes_the_instance_online(lab: Lab, node: SsmNode) -> None:
    machine = node.machine
    instance = node.instance
    wait_for("a heartbeat", lambda: lab.aws.instance(instance).heartbeats)
    answer = call_aws(
        machine,
        keys_of(process_output(machine)),
        "ssm",
        json.dumps({"Filters": [{"Key": "InstanceIds", "Values": [instance]}]}),
        "Content-Type: application/x-amz-json-1.1",
        "X-Amz-Target: AmazonSSM.DescribeInstanceInformation",
    )
    [listed] = answer["InstanceInformationList"]
    assert listed["PingStatus"] == "Online"
    assert (listed["ComputerName"], listed["IPAddress"]) == (machine.name, machine.address)


def test_the_key_is_rotated_when_ssm_asks(lab: Lab, renewing: SsmNode) -> None:
    machine = renewing.machine
    instance = renewing.instance
    before = lab.aws.instance(instance)
    assert before.key_rotations == 0
    lab.aws.request_key_rotation(instance)
    wait_for_rotation(lab, machine, instance, 1)
    after = lab.aws.instance(instance)
    assert after.public_key != before.public_key
    assert after.key_rotations == 1
    assert api_user(machine) == f"system:node:{instance}"


@pytest.mark.parametrize(
    ("mode", "uploaded"),
    [("apply-then-hold", 1), ("hold", 0)],
    ids=["between-upload-and-save", "before-the-upload-arrives"],
)
def test_a_power_cut_in_a_rotation_loses_nothing(
    lab: Lab, renewing: SsmNode, mode: FaultMode, uploaded: int
) -> None:
    machine = renewing.machine
    instance = renewing.instance
    earlier = lab.aws.instance(instance).key_rotations
    fault = lab.aws.add_fault("UpdateManagedInstancePublicKey", mode, client=machine.source_address)
    try:
        lab.aws.request_key_rotation(instance)
        lab.aws.wait_for_fault(fault)
        machine.power_off()
        assert lab.aws.instance(instance).key_rotations == earlier + uploaded
        machine.boot()
        wait_for_rotation(lab, machine, instance, earlier + 1)
    finally:
        lab.aws.remove_fault(fault)

    # A held upload has now arrived, late. Whatever it did, the node can still change its key.
    lab.aws.request_key_rotation(instance)
    wait_for_rotation(lab, machine, instance, earlier + 2)
    assert api_user(machine) == f"system:node:{instance}"
    assert registrations(lab, instance) == 1


def test_a_changed_machine_id_stops_everything_until_the_identity_is_kept(
    lab: Lab, node: SsmNode
) -> None:
    machine = node.machine
    instance = node.instance
    files = identity_files(machine)
    change_machine_id(machine)
    for message in (
        harmless_refusal(machine),
        refusal(machine, "token"),
        refusal(machine, "credentials"),
    ):
        assert instance in diagnosis_of(message)
        assert "/etc/machine-id" in diagnosis_of(message)
        assert "--keep-identity" in fix_of(message)
        assert "--new-identity" in fix_of(message)
    assert identity_files(machine) == files

    assert init(machine, "--keep-identity")["name"] == instance
    assert api_user(machine) == f"system:node:{instance}"
    assert init(machine, "--dry-run")["changes"] == []
    assert registrations(lab, instance) == 1


def test_a_clone_joins_as_a_new_node_and_spares_the_original(lab: Lab, node: SsmNode) -> None:
    machine = node.machine
    original = node.instance
    original_key = {line for line in identity_files(machine) if original in line}
    assert original_key
    change_machine_id(machine)

    summary = init(machine, "--new-identity")
    assert summary["name"] != original
    assert summary["status"] == "Ready"
    assert api_user(machine) == f"system:node:{summary['name']}"
    assert lab.aws.instance(original).registered
    assert original_key <= identity_files(machine)
    assert init(machine)["name"] == summary["name"]
    assert registrations(lab, original) == 2


def test_a_deregistered_instance_is_named(lab: Lab, renewing: SsmNode) -> None:
    machine = renewing.machine
    instance = renewing.instance
    lab.aws.deregister_instance(instance)
    wait_for("the daemon to say so", lambda: "deregistered" in machine.journal("nodegraft"))
    # It would stop kubelet at a time of its own, and that is not the doing of the commands below.
    machine.run("systemctl", "stop", "nodegraft")
    wait_for("the cache to run out", lambda: machine.run("nodegraft", "token", check=False).stderr)
    for message in (harmless_refusal(machine), refusal(machine, "token")):
        assert instance in diagnosis_of(message)
        assert "deregistered" in diagnosis_of(message)
        assert "--new-identity" in fix_of(message)
    assert registrations(lab, instance) == 1
