"""A Roles Anywhere identity: the keys that it may have, and the renewal of its certificate."""

import configparser
import json
import shlex
import time
from collections.abc import Iterator

import pytest

from fake_aws.control import KeyFormat, KeyType
from lab import addresses as at
from lab.host import wait_for
from lab.instance import Lab
from lab.machine import Machine
from lab.nodeconfig import CERTIFICATE_PATH, KEY_PATH
from support.assertions import booted_machine
from support.credential_clients import (
    IDENTITY_DIRECTORY,
    api_user,
    caller_arn,
    epoch,
    grants,
    keys_of,
)
from support.driver import differences, init, init_command, invocations, pause_repair

pytestmark = pytest.mark.preinstalled

KEYS = [
    ("rsa", "pkcs1", "RSA PRIVATE KEY"),
    ("rsa", "pkcs8", "PRIVATE KEY"),
    ("p256", "sec1", "EC PRIVATE KEY"),
    ("p256", "pkcs8", "PRIVATE KEY"),
    ("p384", "sec1", "EC PRIVATE KEY"),
    ("p384", "pkcs8", "PRIVATE KEY"),
]


@pytest.fixture(scope="module")
def unjoined(lab: Lab) -> Iterator[Machine]:
    with booted_machine(lab) as machine:
        yield machine


@pytest.mark.parametrize(("key_type", "key_format", "label"), KEYS)
def test_each_kind_of_key_gets_a_session_with_a_chain_and_a_long_serial(
    lab: Lab, unjoined: Machine, key_type: KeyType, key_format: KeyFormat, label: str
) -> None:
    certificate = lab.aws.issue_certificate(
        lab.account.arns.trust_anchor,
        unjoined.name,
        key_type=key_type,
        key_format=key_format,
        intermediates=2,
    )
    assert certificate.key_pem.startswith(f"-----BEGIN {label}-----")
    assert certificate.serial.bit_length() > 128
    lab.config(unjoined, "iam-ra", certificate=certificate)
    began = time.time()
    init(unjoined, "--dry-run")
    assert grants(lab, unjoined, "iam-ra", began)


def test_a_renewed_certificate_is_picked_up_by_the_running_daemon(
    lab: Lab, machine: Machine
) -> None:
    lab.config(machine, "iam-ra", session=6)
    init(machine)
    pause_repair(machine)
    # kubelet would get sessions of its own, through `nodegraft token`.
    machine.run("systemctl", "stop", "kubelet")
    units = invocations(machine)

    anchor = lab.account.arns.trust_anchor
    renewed = lab.aws.issue_certificate(anchor, machine.name, key_type="rsa", intermediates=1)
    lab.config(machine, "iam-ra", certificate=renewed)
    old_one_revoked = time.time()

    def lasts_an_hour() -> bool:
        """Only the new certificate's sessions do."""
        cache = json.loads(machine.read(f"{IDENTITY_DIRECTORY}/credentials.json"))
        return epoch(cache["credentials"]["expires"]) > old_one_revoked + 3000

    wait_for("a session of the new certificate", lasts_an_hour)
    assert api_user(machine) == f"system:node:{machine.name}"
    assert differences(units, invocations(machine)) == set()


def test_pem_files_are_read_as_people_save_them(lab: Lab, unjoined: Machine) -> None:
    config = lab.config(unjoined, "iam-ra")
    chain = unjoined.read(CERTIFICATE_PATH)
    key = unjoined.read(KEY_PATH)
    for text, encoding in (
        (f"Bag Attributes\n    friendlyName: node\n{key}subject=CN=node\n{chain}", "utf-8"),
        (f"{chain}{key}".replace("\n", "\r\n"), "utf-8-sig"),
        (f"{chain}{key}".replace("\n", "\r\n"), "utf-16"),
    ):
        for path in (CERTIFICATE_PATH, KEY_PATH):
            (unjoined.root / path.lstrip("/")).write_bytes(text.encode(encoding))
        assert "accepts this node" in unjoined.run(*init_command("--dry-run", config=config)).stderr


def test_the_aws_config_file_gives_sdks_the_nodes_credentials(lab: Lab, machine: Machine) -> None:
    lab.config(machine, "iam-ra")
    init(machine)
    settings = configparser.ConfigParser()
    settings.read_string(machine.read("/etc/aws/hybrid/config"))
    profile = settings["profile hybrid"]
    assert profile["region"] == at.REGION
    output = json.loads(machine.run(*shlex.split(profile["credential_process"])).stdout)
    assert caller_arn(machine, keys_of(output)).endswith(f"/hybrid-node/{machine.name}")
