"""`init` and `uninstall` are killed, or lose power, at one step after another.

After a kill the command is run again. After a power cut the machine only boots, unless the cut
came where the daemon cannot know of the job.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest

import pytest

from lab.host import LabError, wait_for
from lab.instance import Lab
from lab.machine import Machine
from lab.nodeconfig import NodeConfig
from support.assertions import booted_machine
from support.driver import init, init_command
from support.fault_injection import (
    FAULTS,
    UNINSTALL,
    Fault,
    count_steps,
    files_of,
    interrupt,
    overlay_addresses,
    residue,
    starts_at_boot,
)
from support.joined import JoinedNode
from support.uninstall import processes
from support.upgrade import (
    TIMEOUT,
    status_of,
    wait_for_lease,
    wait_until_healthy,
)

SAMPLE = [pytest.param("kill", 0.5, marks=pytest.mark.full), ("power-cut", 0.35)]
"""Each with how far through the command it comes."""
SHARES = 5
"""The whole sweep is dealt out to so many tests."""
DPKG_PATH = 'DPkg::Path "/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin";\n'
HELD_UNTIL_A_BOOT = """#!/bin/sh
if [ -e /run/hold ]; then touch /run/held; sleep infinity; fi
exec /usr/bin/update-alternatives "$@"
"""


@dataclass(frozen=True)
class Steps:
    init: int
    uninstall: int


@pytest.fixture(scope="module")
def steps(lab: Lab) -> Steps:
    with booted_machine(lab) as machine:
        lab.config(machine, "ssm", overlay=True)
        before = files_of(machine)
        counted = Steps(count_steps(machine, init_command()), count_steps(machine, UNINSTALL))
        assert residue(machine, before) == []
    print(counted)
    return counted


def cut_init(lab: Lab, machine: Machine, config: NodeConfig, step: int, fault: Fault) -> JoinedNode:
    assert config.activation
    interrupt(machine, init_command(), step, fault)
    cut = time.time()
    registered = lab.aws.instances(config.activation.id)
    # The one documented loss: a registration whose reply never arrived.
    had_key = bool(lab.aws.calls("RequestManagedInstanceRoleToken", client=machine.source_address))
    addresses = overlay_addresses(lab, config)

    unaided = fault == "power-cut" and starts_at_boot(machine)
    if fault == "power-cut":
        machine.boot()
    if not unaided:
        if fault == "power-cut":
            assert not machine.exists("/usr/bin/kubelet"), "the daemon must come first"
        init(machine)
    name = wait_until_healthy(machine)["name"]

    instances = [each.id for each in lab.aws.instances(config.activation.id)]
    if had_key or len(instances) == 1:
        assert instances == [name]
    else:
        assert instances[1:] == [name], registered
        print("the reply to the registration was lost")
    assert [each for each in instances if lab.cluster.find("node", each)] == [name]
    assert list(now := overlay_addresses(lab, config)) == [name]
    assert addresses in ({}, now)
    assert init(machine, "--dry-run") == {"changes": []}
    if fault == "power-cut":
        wait_for_lease(lab, name, cut)
    return JoinedNode(lab, machine, config, {"name": name})


def cut_uninstall(node: JoinedNode, before: set[str], step: int, fault: Fault) -> None:
    lab = node.lab
    machine = node.machine
    interrupt(machine, UNINSTALL, step, fault)
    begun = not lab.aws.instance(node.name).registered
    unaided = fault == "power-cut" and begun and starts_at_boot(machine)
    if fault == "power-cut":
        machine.boot()
    if not unaided:
        if fault == "power-cut" and begun:
            assert not machine.exists("/usr/bin/kubelet"), "the daemon must go last"
        machine.run(*UNINSTALL)
        assert not machine.exists("/usr/bin/nodegraft")
    wait_for("the daemon to end", lambda: "nodegraft" not in processes(machine), TIMEOUT)
    assert not (left := residue(machine, before)), "\n".join(left)
    assert status_of(machine)["state"] == "absent"
    assert not lab.aws.instance(node.name).registered
    assert lab.hub.peers().get(node.name, {}).get("state") != "enrolled"


def join_and_leave(lab: Lab, fault: Fault, joining: int | None, leaving: int | None) -> None:
    """Each run has a new machine, since only a first `init` installs packages."""
    with booted_machine(lab) as machine:
        config = lab.config(machine, "ssm", overlay=True)
        before = files_of(machine)
        try:
            if joining:
                node = cut_init(lab, machine, config, joining, fault)
            else:
                node = JoinedNode(lab, machine, config, init(machine))
            if leaving:
                cut_uninstall(node, before, leaving, fault)
        except Exception as error:
            error.add_note(f"{fault} at step {joining} of init and step {leaving} of uninstall")
            with suppress(LabError):
                error.add_note(machine.journal("nodegraft")[-2500:])
            raise


@pytest.mark.parametrize(("fault", "part"), SAMPLE)
def test_init_and_uninstall_are_finished(lab: Lab, steps: Steps, fault: Fault, part: float) -> None:
    join_and_leave(lab, fault, round(part * steps.init), round(part * steps.uninstall))


@pytest.mark.full
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("share", range(SHARES))
def test_init_and_uninstall_are_finished_from_every_step(
    lab: Lab, steps: Steps, fault: Fault, share: int
) -> None:
    pairs = list(zip_longest(range(1, 1 + steps.init), range(1, 1 + steps.uninstall)))
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(join_and_leave, lab, fault, *each) for each in pairs[share::SHARES]]
    if failures := [error for each in runs if (error := each.exception())]:
        raise BaseExceptionGroup("steps that were not finished", failures)


@pytest.mark.full
def test_a_boot_finishes_the_packages_that_dpkg_was_unpacking(lab: Lab, machine: Machine) -> None:
    """No progress line falls within dpkg's work, so a maintainer script is held up instead."""
    lab.config(machine, "iam-ra")
    machine.write("/usr/local/sbin/update-alternatives", HELD_UNTIL_A_BOOT, 0o755)
    machine.write("/etc/apt/apt.conf.d/99path", DPKG_PATH)
    machine.run("touch", "/run/hold")
    with machine.spawn(*init_command()) as command:
        try:
            wait_for("dpkg to be at work", lambda: machine.exists("/run/held"), TIMEOUT)
            assert machine.sh("ls /var/lib/dpkg/updates")
            machine.power_off()
        finally:
            command.kill()
    machine.boot()
    wait_until_healthy(machine)
    assert machine.sh("dpkg --audit") == ""
