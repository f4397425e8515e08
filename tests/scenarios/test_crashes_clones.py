"""A copy of a node's disk, booted on another machine, takes nothing from the original."""

import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest
from consumers import api_user
from crashing import UNINSTALL
from driver import STATE_DIRECTORY, init, refusal
from meshed import INTERFACE, UNIT, Member, join_overlay
from refusing import fix_of
from upgrading import PATIENCE, status_of, wait_for_lease, wait_until_healthy

from lab.fleet import Fleet
from lab.host import PYTHON_ENVIRONMENT, wait_for
from lab.instance import Lab
from lab.machine import Machine
from lab.nodeconfig import Provider

PROVIDERS = ["ssm", pytest.param("iam-ra", marks=pytest.mark.full)]
NOT_COPIED = ("etc/hosts", "etc/hostname", "usr/local/bin/nodegraft")


@dataclass(frozen=True)
class Original:
    member: Member
    provider: Provider
    image: Path
    """A tar of all that sets its disk apart from a new machine's."""
    fleet: Fleet
    """Clones last as long as the original, whose Node the lab would delete along with one."""


def take_image(machine: Machine, image: Path) -> None:
    machine.start_without_systemd()
    changes = machine.directory / "changes"
    changed = (each for each in changes.rglob("*") if not each.is_char_device())
    names = {str(each.relative_to(changes)) for each in changed} - set(NOT_COPIED)
    tar = ("tar", "-cC/", "--numeric-owner", "--ignore-failed-read")
    command = machine.command(*tar, "var/lib", "--no-recursion", "--files-from=-")
    with image.open("wb") as output:
        listing = "\n".join(sorted(names)).encode()
        subprocess.run(command, env=PYTHON_ENVIRONMENT, input=listing, stdout=output, check=True)
    machine.boot()


@pytest.fixture(scope="module")
def original(
    lab: Lab, request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Original]:
    with ExitStack() as cleanup:
        fleet, image = Fleet(lab, cleanup), tmp_path_factory.mktemp("disk") / "image.tar"
        cleanup.callback(image.unlink, missing_ok=True)
        member = join_overlay(lab, fleet(), request.param)
        take_image(member.machine, image)
        wait_until_healthy(member.machine)
        lab.cluster.wait_until_serving(member.name)
        yield Original(member, request.param, image, fleet)


def boot_clone(original: Original, cleanup: ExitStack, *, same_machine_id: bool) -> Machine:
    """Returns once the clone's service, overlay and kubelet have each tried their luck."""
    clone = original.fleet(systemd=False)
    cleanup.callback(clone.power_off)
    with original.image.open("rb") as image:
        unpack = clone.command("tar", "-xpC/", "--numeric-owner")
        subprocess.run(unpack, env=PYTHON_ENVIRONMENT, stdin=image, check=True)
    if not same_machine_id:
        clone.write("/etc/machine-id", "")
        clone.run("rm", "-f", "/var/lib/dbus/machine-id")
    clone.boot()
    assert (clone.identifier == original.member.machine.identifier) == same_machine_id
    for unit in ("nodegraft", UNIT, "kubelet"):
        stopped = lambda: "--new-identity" in clone.journal(unit)  # noqa: B023, E731
        wait_for(f"{unit} on the clone to say why it stops", stopped, PATIENCE)
    return clone


def belongings(member: Member) -> object:
    node = member.lab.cluster.find("node", member.name)
    peer = member.lab.cluster.find("overlaypeer", member.name)
    return (
        node["metadata"]["uid"],
        node["spec"].get("unschedulable"),
        node["status"]["addresses"],
        node["status"]["nodeInfo"],
        peer["spec"],
    )


def assert_undisturbed(original: Original, before: object) -> None:
    member = original.member
    assert belongings(member) == before
    member.machine.run("rm", f"{STATE_DIRECTORY}/identity/credentials.json")
    assert api_user(member.machine) == f"system:node:{member.name}"
    assert member.lab.hub.peers()[member.name]["state"] == "enrolled"
    # Only the original has this file, and the API server reaches it through the overlay.
    mark = f"mark-{time.time_ns()}"
    member.machine.write(f"/var/log/{mark}", mark)
    member.lab.cluster.wait_until_serving(member.name)
    logs = member.lab.kubectl("get", f"--raw=/api/v1/nodes/{member.name}/proxy/logs/{mark}")
    assert logs.stdout == mark


def assert_idle(original: Original, clone: Machine) -> None:
    lab = original.member.lab
    assert [call.operation for call in lab.aws.calls(client=clone.source_address)] == []
    assert INTERFACE not in clone.sh(f"ip -brief address show to {original.member.address}")
    status = status_of(clone)
    assert not status["healthy"]
    assert any("--new-identity" in problem["fix"] for problem in status["problems"])
    for command in ("init", "token", "credentials"):
        assert "--new-identity" in fix_of(refusal(clone, command))


@pytest.mark.parametrize("original", PROVIDERS, indirect=True)
@pytest.mark.parametrize("same_machine_id", [True, pytest.param(False, marks=pytest.mark.full)])
def test_a_clone_takes_nothing_and_its_uninstall_spares_the_original(
    lab: Lab, original: Original, same_machine_id: bool
) -> None:
    before = belongings(original.member)
    with ExitStack() as cleanup:
        clone = boot_clone(original, cleanup, same_machine_id=same_machine_id)
        assert_idle(original, clone)
        assert_undisturbed(original, before)

        result = clone.run(*UNINSTALL)
        assert status_of(clone)["state"] == "absent"
        assert f"delete node {original.member.name}" not in result.stdout + result.stderr
        assert lab.aws.calls(client=clone.source_address) == []
    assert_undisturbed(original, before)


@pytest.mark.parametrize("original", ["ssm"], indirect=True)
@pytest.mark.parametrize("same_machine_id", [False, True])
@pytest.mark.full
def test_a_clone_with_a_new_identity_joins_beside_the_original(
    lab: Lab, original: Original, same_machine_id: bool
) -> None:
    before = belongings(original.member)
    with ExitStack() as cleanup:
        clone = boot_clone(original, cleanup, same_machine_id=same_machine_id)
        assert_idle(original, clone)

        settled = Member(lab, clone, init(clone, "--new-identity")["name"])
        cleanup.callback(lab.hub.forget, settled.name)
        assert settled.name != original.member.name
        assert wait_until_healthy(clone)["name"] == settled.name
        wait_for_lease(lab, settled.name, 0)
        assert settled.address != original.member.address
        wait_for("the two to meet", lambda: settled.reaches(original.member.address), PATIENCE)
        assert_undisturbed(original, before)

        clone.run(*UNINSTALL)
        assert not lab.aws.instance(settled.name).registered
    assert_undisturbed(original, before)
