"""A disk that fills, and records that were torn in the writing."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from lab.host import wait_for
from lab.instance import Lab
from lab.machine import Machine
from support.assertions import assert_unchanged, diagnosis_of, fix_of
from support.credential_clients import IDENTITY_DIRECTORY, api_user, grants
from support.driver import STATE_DIRECTORY, init, init_command, refusal
from support.fault_injection import UNINSTALL, files_of, residue
from support.joined import JoinedNode, join, slots_used
from support.upgrade import (
    NEW,
    OLD,
    TIMEOUT,
    assert_in_service,
    deployment,
    error_message,
    failed_upgrade,
    join_behind,
    outcome_of,
    upgrade,
    upgrade_command,
    wait_for_lease,
    wait_until_drain_waits,
    wait_until_healthy,
)

LEDGERS = (f"{STATE_DIRECTORY}/ledger.json", f"{STATE_DIRECTORY}/ledger.copy.json")
ROOMY = "1g"


def give_state_a_disk(machine: Machine) -> None:
    mount = f"mount -t tmpfs -o size={ROOMY},mode=700 state {STATE_DIRECTORY}"
    machine.sh(f"mkdir {STATE_DIRECTORY}; {mount}")


@contextmanager
def disk_full(machine: Machine) -> Iterator[None]:
    """Shrink that disk to what is on it, which takes no memory as a filler would."""
    used = f"$(df --output=used -B1 {STATE_DIRECTORY} | tail -1)"
    shrink = f"used={used}; mount -o remount,size=$((used ? used : 1)) {STATE_DIRECTORY}"
    wait_for("a full disk", lambda: machine.run("bash", "-c", shrink, check=False).returncode == 0)
    try:
        yield
    finally:
        machine.run("mount", "-o", f"remount,size={ROOMY}", STATE_DIRECTORY)


def assert_blames_the_disk(message: str) -> None:
    assert "space" in diagnosis_of(message), message


def test_init_and_uninstall_go_on_once_there_is_room(lab: Lab, machine: Machine) -> None:
    config = lab.config(machine, "ssm")
    before = files_of(machine)
    give_state_a_disk(machine)
    with disk_full(machine), assert_unchanged(machine):
        assert_blames_the_disk(refusal(machine, "init", "-c", config.path))
    assert slots_used(lab, config) == 0

    with (
        machine.traffic.hold("kubelet.gz", after=1_000_000) as held,
        machine.spawn(*init_command()) as command,
    ):
        try:
            held.wait(timeout=TIMEOUT)
            with disk_full(machine):
                held.remove()
                assert_blames_the_disk(error_message(outcome_of(command)))
        finally:
            command.kill()
    name = init(machine)["name"]
    assert wait_until_healthy(machine)["name"] == name
    assert slots_used(lab, config) == 1

    with disk_full(machine):
        result = machine.run(*UNINSTALL, check=False)
    if result.returncode:
        assert_blames_the_disk(error_message(result))
        machine.run(*UNINSTALL)
    assert residue(machine, before) == []
    assert not lab.aws.instance(name).registered


@pytest.mark.full
def test_an_upgrade_goes_on_once_there_is_room(lab: Lab, machine: Machine) -> None:
    give_state_a_disk(machine)
    node = join_behind(lab, machine)
    with disk_full(machine), assert_unchanged(machine):
        assert_blames_the_disk(failed_upgrade(machine))
    assert_in_service(node, OLD)

    with deployment(node) as workload:
        workload.wait_for_pod()
        workload.protect()
        with machine.spawn(*upgrade_command()) as command:
            try:
                wait_until_drain_waits(command)
                with disk_full(machine):
                    workload.release()
                    assert_blames_the_disk(error_message(outcome_of(command)))
            finally:
                command.kill()
        upgrade(machine)
        assert_in_service(node, NEW)
        workload.wait_for_pod()


def boot_torn(node: JoinedNode, *paths: str) -> None:
    """Cut the power, halve these files, and boot with no credentials in the cache."""
    machine = node.machine
    machine.start_without_systemd()
    for path in paths:
        machine.sh(f"truncate --size=$(($(stat --format=%s {path}) / 2)) {path}")
    machine.run("rm", f"{IDENTITY_DIRECTORY}/credentials.json")
    machine.boot()


def key_files(node: JoinedNode) -> list[str]:
    files = node.machine.sh(f"find {STATE_DIRECTORY} -name '*ssm-{node.name}*'").split()
    assert len(files) == 2
    return sorted(files)


def is_whole(machine: Machine, path: str) -> bool:
    try:
        return bool(json.loads(machine.read(path)))
    except json.JSONDecodeError:
        return False


@pytest.mark.full
def test_either_copy_of_the_ledger_and_of_the_key_is_enough(lab: Lab, machine: Machine) -> None:
    lab.config(machine, "ssm")
    before = files_of(machine)
    node = join(lab, machine, "ssm")
    for torn in zip(LEDGERS, key_files(node), strict=True):
        boot_torn(node, *torn)
        booted = time.time()
        assert wait_until_healthy(machine)["name"] == node.name
        assert api_user(machine) == f"system:node:{node.name}"
        wait_for_lease(lab, node.name, booted)
        for path in torn:
            wait_for(f"{path} to be mended", lambda: is_whole(machine, path), TIMEOUT)  # noqa: B023
    assert slots_used(lab, node.config) == 1

    machine.run(*UNINSTALL)
    assert residue(machine, before) == []


@pytest.mark.full
def test_a_node_outlives_both_ledgers(lab: Lab, machine: Machine) -> None:
    node = join_behind(lab, machine, "ssm")
    boot_torn(node, *LEDGERS)
    wait_for_lease(lab, node.name, time.time())
    assert_in_service(node, OLD)
    assert slots_used(lab, node.config) == 1

    machine.run(*UNINSTALL)
    assert not lab.aws.instance(node.name).registered
    assert machine.run("systemctl", "is-active", "kubelet", check=False).returncode
    assert machine.run("systemctl", "is-enabled", "kubelet", check=False).returncode
    assert not machine.exists(IDENTITY_DIRECTORY)
    assert machine.exists("/etc/containerd/config.d/10-lab.toml")


@pytest.mark.full
def test_a_key_that_is_lost_is_reported_and_never_replaced_unasked(
    lab: Lab, machine: Machine
) -> None:
    node = join(lab, machine, "ssm")
    boot_torn(node, *key_files(node))
    booted = time.time()
    wait_for("the daemon to say so", lambda: "--new-identity" in machine.journal("nodegraft"))
    assert "--new-identity" in fix_of(refusal(machine, "init"))
    assert grants(lab, machine, "ssm", booted) == []
    assert slots_used(lab, node.config) == 1

    summary = init(machine, "--new-identity")
    assert summary["name"] != node.name
    assert wait_until_healthy(machine)["name"] == summary["name"]
    assert slots_used(lab, node.config) == 2

    warnings = machine.run(*UNINSTALL).stderr
    assert f"remove --node {node.name}" in warnings
    assert not lab.aws.instance(summary["name"]).registered
