"""`upgrade` is killed, or loses power, at one step after another."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import pytest

from lab import addresses as at
from lab.host import wait_for
from lab.instance import Lab
from lab.machine import Machine
from support.assertions import booted_machine
from support.driver import init, refusal
from support.fault_injection import (
    FAULTS,
    Fault,
    count_steps,
    interrupt,
    overlay_addresses,
    stepped,
)
from support.joined import JoinedNode
from support.node import outage
from support.uninstall import SKIP_CHECKS
from support.upgrade import (
    NEW,
    NEW_LINE,
    OLD,
    TIMEOUT,
    assert_in_service,
    deployment,
    go_back,
    is_cordoned,
    join_behind,
    kubelet_of,
    upgrade,
    upgrade_command,
    wait_for_lease,
    wait_until_healthy,
)


@dataclass(frozen=True)
class Upgradable:
    node: JoinedNode
    steps: int


@pytest.fixture(scope="module")
def upgradable(lab: Lab) -> Iterator[Upgradable]:
    with booted_machine(lab) as machine:
        node = join_behind(lab, machine, "ssm", overlay=True)
        with deployment(node) as workload:
            workload.wait_for_pod()
            yield Upgradable(node, count_steps(machine, upgrade_command()))


def cut_upgrade(node: JoinedNode, step: int, fault: Fault) -> None:
    lab = node.lab
    machine = node.machine
    go_back(node)
    uid = node.node()["metadata"]["uid"]
    addresses = overlay_addresses(lab, node.config)
    interrupt(machine, upgrade_command(), step, fault)
    cut = time.time()
    if fault == "kill":
        upgrade(machine)
    else:
        begun = is_cordoned(node) or kubelet_of(lab, node.name) == NEW
        machine.boot()
        status = wait_until_healthy(machine)
        if status["kubernetes"] == OLD:
            assert not begun, f"the daemon gave the upgrade up: {status['warnings']}"
            assert_in_service(node, OLD)
            upgrade(machine)
    wait_for_lease(lab, node.name, cut if fault == "power-cut" else 0)
    assert_in_service(node, NEW)
    assert node.node()["metadata"]["uid"] == uid
    assert overlay_addresses(lab, node.config) == addresses
    assert node.config.activation
    assert [each.id for each in lab.aws.instances(node.config.activation.id)] == [node.name]


@pytest.mark.full
def test_an_upgrade_is_finished(upgradable: Upgradable) -> None:
    cut_upgrade(upgradable.node, round(0.75 * upgradable.steps), "power-cut")


@pytest.mark.full
@pytest.mark.parametrize("fault", FAULTS)
def test_an_upgrade_is_finished_from_every_step(upgradable: Upgradable, fault: Fault) -> None:
    for step in range(1, 1 + upgradable.steps):
        cut_upgrade(upgradable.node, step, fault)


@pytest.mark.full
def test_an_upgrade_outlasts_a_boot_with_the_api_server_away(
    lab: Lab, upgradable: Upgradable
) -> None:
    node = upgradable.node
    machine = upgradable.node.machine
    go_back(node)
    with stepped(machine, upgrade_command(NEW_LINE, "--wait-timeout=30s")) as stepper:
        stepper.pass_line("switching, for")
        stepper.inject(machine, "power-cut")
    with outage(lab, "api"):
        machine.boot()
        wait_for("it to say so", lambda: "cannot see" in machine.journal("nodegraft"), TIMEOUT)
    assert_in_service(node, NEW)


@pytest.mark.full
def test_an_upgrade_outlasts_a_new_machine_id_and_an_uninstall_that_is_called_off(
    lab: Lab, machine: Machine
) -> None:
    node = join_behind(lab, machine, "ssm")
    with stepped(machine, upgrade_command()) as stepper:
        stepper.pass_line("cordoned the node")
        stepper.inject(machine, "power-cut")
    machine.start_without_systemd()
    machine.sh(": > /etc/machine-id; rm -f /var/lib/dbus/machine-id")
    machine.boot()
    assert "--keep-identity" in refusal(machine, "upgrade", NEW_LINE)
    init(machine, "--keep-identity")
    assert_in_service(node, NEW)

    machine.run("systemctl", "stop", "nodegraft")
    with stepped(machine, upgrade_command(OLD, "--allow-downgrade")) as stepper:
        stepper.pass_line("cordoned the node")
        stepper.inject(machine, "kill")
    with machine.traffic.break_name(f"ssm.{at.REGION}.amazonaws.com", "refuse"):
        assert "intact" in refusal(machine, "uninstall", SKIP_CHECKS)
    machine.run("systemctl", "start", "nodegraft")
    assert_in_service(node, OLD)
