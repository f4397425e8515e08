"""`nodegraft.service` keeps credentials fresh, for kubelet and in the shared credentials file."""

import configparser
import time
from posixpath import dirname

import pytest

from fake_aws.control import Credentials
from lab import addresses as at
from lab.fleet import Fleet
from lab.host import wait_for
from lab.instance import Lab
from lab.machine import Machine
from lab.nodeconfig import Provider
from support.assertions import edit_config
from support.credential_clients import (
    AWS_PROVIDERS,
    CREDENTIALS_FILE,
    CREDENTIALS_FILE_ON,
    api_user,
    caller_arn,
    expiry,
    grants,
    wait_for_lease_renewal,
    wait_past,
)
from support.driver import init, invocations, refusal

pytestmark = pytest.mark.preinstalled

SESSION = 10
OTHER_PROFILE = "[backup]\naws_access_key_id = AKIAOTHER\naws_secret_access_key = theirs\n"


def join_both(lab: Lab, new_machine: Fleet) -> list[tuple[Provider, Machine, str]]:
    """A node of each provider, so that the two wait out their sessions together."""
    nodes = []
    for provider in AWS_PROVIDERS:
        machine = new_machine()
        lab.config(machine, provider, session=SESSION)
        nodes.append((provider, machine, init(machine)["name"]))
    return nodes


def published(machine: Machine) -> Credentials:
    profiles = configparser.ConfigParser(interpolation=None)
    profiles.read_string(machine.read(CREDENTIALS_FILE))
    names = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
    return Credentials(*(profiles["default"][name] for name in names))


def test_nodes_stay_ready_across_several_expiries(lab: Lab, new_machine: Fleet) -> None:
    nodes = join_both(lab, new_machine)
    units = [invocations(machine) for _, machine, _ in nodes]

    def ready(name: str) -> tuple[str, str]:
        conditions = lab.cluster.find("node", name)["status"]["conditions"]
        [condition] = [each for each in conditions if each["type"] == "Ready"]
        return condition["status"], condition["lastTransitionTime"]

    before = [ready(name) for _, _, name in nodes]
    for _ in range(3):
        wait_past(max(expiry(machine) for _, machine, _ in nodes))

    for provider, machine, name in nodes:
        wait_for_lease_renewal(lab, name)
        lab.cluster.run_pod(name, image=at.PRIVATE_IMAGE)
        assert len(grants(lab, machine, provider)) > 3
        journal = machine.run("journalctl", "--unit=nodegraft", "_TRANSPORT=journal").stdout
        assert journal.count("renewed the AWS credentials") >= 3
        assert "Unauthorized" not in machine.journal("kubelet")
    assert [ready(name) for _, _, name in nodes] == before
    assert [invocations(machine) for _, machine, _ in nodes] == units


@pytest.mark.full
def test_credentials_come_back_after_an_outage_of_aws(lab: Lab, new_machine: Fleet) -> None:
    nodes = join_both(lab, new_machine)
    units = [invocations(machine) for _, machine, _ in nodes]
    lab.stop("aws")
    try:
        wait_past(time.time() + SESSION)
        for _, machine, _ in nodes:
            assert "cannot renew" in machine.journal("nodegraft")
            assert "amazonaws.com" in refusal(machine, "token")
    finally:
        lab.start("aws")

    for _, machine, name in nodes:
        wait_for_lease_renewal(lab, name)
        assert api_user(machine) == f"system:node:{name}"

    def services_renew_again() -> bool:
        journals = (machine.journal("nodegraft") for _, machine, _ in nodes)
        return all("renewed" in journal.rpartition("cannot renew")[2] for journal in journals)

    wait_for("the services to renew", services_renew_again)
    assert [invocations(machine) for _, machine, _ in nodes] == units


@pytest.mark.parametrize("provider", AWS_PROVIDERS)
def test_the_credentials_file_is_renewed_in_place_until_it_is_switched_off(
    lab: Lab, machine: Machine, provider: Provider
) -> None:
    lab.config(machine, provider, session=SESSION, extra=CREDENTIALS_FILE_ON)
    name = init(machine)["name"]
    first = published(machine)
    inode = f"stat --format=%i {dirname(CREDENTIALS_FILE)}"
    directory = machine.sh(inode)
    # The Pod Identity agent sees the file through a mount of its directory.
    machine.sh(f"mkdir /run/agent && mount --bind {dirname(CREDENTIALS_FILE)} /run/agent")

    wait_for("new credentials in the file", lambda: published(machine) != first)
    assert caller_arn(machine, published(machine)).endswith(f"/{name}")
    assert machine.sh(inode) == directory
    assert first.access_key_id not in machine.read("/run/agent/credentials")

    edit_config(machine, CREDENTIALS_FILE_ON, "")
    init(machine)
    assert not machine.exists(CREDENTIALS_FILE)
    switched_off = time.time()
    wait_for("two renewals", lambda: len(grants(lab, machine, provider, switched_off)) > 1)
    assert not machine.exists(CREDENTIALS_FILE)


def test_other_profiles_in_the_credentials_file_survive(lab: Lab, machine: Machine) -> None:
    machine.write(CREDENTIALS_FILE, OTHER_PROFILE, 0o600)
    lab.config(machine, "ssm", session=SESSION, extra=CREDENTIALS_FILE_ON)
    init(machine)
    first = published(machine)
    wait_for("new credentials in the file", lambda: published(machine) != first)
    assert OTHER_PROFILE in machine.read(CREDENTIALS_FILE)

    edit_config(machine, CREDENTIALS_FILE_ON, "")
    init(machine)
    assert machine.read(CREDENTIALS_FILE) == OTHER_PROFILE
