"""`nodegraft.service` keeps credentials fresh, for kubelet and in the shared credentials file."""

import configparser
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from posixpath import dirname

import pytest

from fake_aws.control import Credentials
from lab import addresses as at
from lab.fleet import Fleet
from lab.host import CLUSTER_VERSION, wait_for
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
    epoch,
    exec_credential,
    expiry,
    grants,
    wait_for_lease_renewal,
    wait_past,
)
from support.driver import init, invocations, refusal
from support.upgrade import wait_for_lease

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


@dataclass(frozen=True)
class Node:
    provider: Provider
    machine: Machine
    name: str
    other_profiles: str
    """What the credentials file held before the join."""
    units: dict[str, str]
    ready: tuple[str, str]


def readiness(lab: Lab, name: str) -> tuple[str, str]:
    conditions = lab.cluster.find("node", name)["status"]["conditions"]
    [condition] = [each for each in conditions if each["type"] == "Ready"]
    return condition["status"], condition["lastTransitionTime"]


@pytest.fixture(scope="module")
def nodes(lab: Lab) -> Iterator[list[Node]]:
    """One of each provider. The tests run in order on both, which wait out sessions together."""
    with ExitStack() as cleanup:
        fleet = Fleet(lab, cleanup, CLUSTER_VERSION)
        joined = []
        for provider, others in zip(AWS_PROVIDERS, (OTHER_PROFILE, ""), strict=True):
            machine = fleet()
            if others:
                machine.write(CREDENTIALS_FILE, others, 0o600)
            lab.config(machine, provider, session=SESSION, extra=CREDENTIALS_FILE_ON)
            name = init(machine)["name"]
            ready = readiness(lab, name)
            joined.append(Node(provider, machine, name, others, invocations(machine), ready))
        yield joined


def test_the_credentials_file_is_renewed_in_place(nodes: list[Node]) -> None:
    inode = f"stat --format=%i {dirname(CREDENTIALS_FILE)}"
    first = [published(node.machine) for node in nodes]
    directories = [node.machine.sh(inode) for node in nodes]
    for node in nodes:
        # The Pod Identity agent sees the file through a mount of its directory.
        node.machine.sh(f"mkdir /run/agent && mount --bind {dirname(CREDENTIALS_FILE)} /run/agent")

    def all_renewed() -> bool:
        return all(published(node.machine) != old for node, old in zip(nodes, first, strict=True))

    wait_for("new credentials in the files", all_renewed)

    assert [node.machine.sh(inode) for node in nodes] == directories
    for node, old in zip(nodes, first, strict=True):
        machine = node.machine
        assert caller_arn(machine, published(machine)).endswith(f"/{node.name}")
        assert old.access_key_id not in machine.read("/run/agent/credentials")
        assert node.other_profiles in machine.read(CREDENTIALS_FILE)
        machine.sh("umount /run/agent")


def test_nodes_stay_ready_across_several_expiries(lab: Lab, nodes: list[Node]) -> None:
    joined = max(grants(lab, node.machine, node.provider)[0].time for node in nodes)
    wait_past(joined + 2 * SESSION)
    for node in nodes:
        lab.cluster.run_pod(node.name, image=at.PRIVATE_IMAGE)
    wait_past(joined + 3 * SESSION)

    for node in nodes:
        machine = node.machine
        wait_for_lease(lab, node.name, joined + 2 * SESSION)
        assert len(grants(lab, machine, node.provider)) > 3
        journal = machine.run("journalctl", "--unit=nodegraft", "_TRANSPORT=journal").stdout
        assert journal.count("renewed the AWS credentials") >= 3
        assert "Unauthorized" not in machine.journal("kubelet")
        assert readiness(lab, node.name) == node.ready
        assert invocations(machine) == node.units


def test_a_credentials_file_that_is_switched_off_is_as_it_was(lab: Lab, nodes: list[Node]) -> None:
    def assert_as_it_was(node: Node) -> None:
        if node.other_profiles:
            assert node.machine.read(CREDENTIALS_FILE) == node.other_profiles
        else:
            assert not node.machine.exists(CREDENTIALS_FILE)

    for node in nodes:
        edit_config(node.machine, CREDENTIALS_FILE_ON, "")
        init(node.machine)
        assert_as_it_was(node)
    switched_off = time.time()

    def renewed_twice() -> bool:
        return all(
            len(grants(lab, each.machine, each.provider, switched_off)) > 1 for each in nodes
        )

    wait_for("two renewals", renewed_twice)
    for node in nodes:
        assert_as_it_was(node)


@pytest.mark.full
def test_the_token_refreshes_its_own_cache_and_never_outlives_it(
    lab: Lab, nodes: list[Node]
) -> None:
    for node in nodes:
        node.machine.run("systemctl", "stop", "nodegraft", "kubelet")
    wait_past(max(expiry(node.machine) for node in nodes))

    for node in nodes:
        began = time.time()
        status = exec_credential(node.machine)["status"]
        [grant] = grants(lab, node.machine, node.provider, began)
        assert api_user(node.machine, status["token"]) == f"system:node:{node.name}"
        assert began - 1 < epoch(status["expirationTimestamp"]) <= grant.time + SESSION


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
