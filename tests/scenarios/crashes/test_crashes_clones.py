"""A copy of a node's disk, booted on another machine, takes nothing from the original."""

import subprocess
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest

from lab.fleet import Fleet
from lab.host import wait_for
from lab.instance import Lab
from lab.machine import Machine
from lab.nodeconfig import CONFIG_PATH, Provider, install_cni
from support.assertions import fix_of, harmless_refusal
from support.credential_clients import api_user
from support.driver import STATE_DIRECTORY, init, init_command, invocations, refusal
from support.fault_injection import UNINSTALL
from support.overlay_cluster import INTERFACE, UNIT, OverlayNode, join_overlay
from support.upgrade import TIMEOUT, status_of, wait_for_lease, wait_until_healthy

PROVIDERS = ["ssm", pytest.param("iam-ra", marks=pytest.mark.full)]
BOOT_ID = "/proc/sys/kernel/random/boot_id"
GUARD = "/etc/systemd/system/kubelet.service.d/10-nodegraft-clone-guard.conf"
TAKEN = "another machine is running as the node"
NOT_COPIED = ("etc/hosts", "etc/hostname", "usr/local/bin/nodegraft")


@dataclass(frozen=True)
class Original:
    member: OverlayNode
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
        subprocess.run(command, input=listing, stdout=output, check=True)
    machine.boot()


@pytest.fixture(scope="module")
def original(
    lab: Lab, request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Original]:
    with ExitStack() as cleanup:
        fleet = Fleet(lab, cleanup)
        image = tmp_path_factory.mktemp("disk") / "image.tar"
        cleanup.callback(image.unlink, missing_ok=True)
        member = join_overlay(lab, fleet(), request.param)
        take_image(member.machine, image)
        wait_until_healthy(member.machine)
        lab.cluster.wait_until_serving(member.name)
        yield Original(member, request.param, image, fleet)


def put_image(machine: Machine, image: Path) -> None:
    with image.open("rb") as source:
        unpack = machine.command("tar", "-xpC/", "--numeric-owner")
        subprocess.run(unpack, stdin=source, check=True)


def boot_clone(original: Original, cleanup: ExitStack, *, same_machine_id: bool) -> Machine:
    """Returns once the clone's service, overlay and kubelet have each tried their luck."""
    clone = original.fleet(systemd=False)
    cleanup.callback(clone.power_off)
    put_image(clone, original.image)
    if not same_machine_id:
        clone.write("/etc/machine-id", "")
        clone.run("rm", "-f", "/var/lib/dbus/machine-id")
    clone.boot()
    assert (clone.identifier == original.member.machine.identifier) == same_machine_id
    for unit in ("nodegraft", UNIT, "kubelet"):
        stopped = lambda: "--new-identity" in clone.journal(unit)  # noqa: B023, E731
        wait_for(f"{unit} on the clone to say why it stops", stopped, TIMEOUT)
    return clone


def belongings(member: OverlayNode) -> object:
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


@pytest.mark.full
@pytest.mark.parametrize("original", PROVIDERS, indirect=True)
@pytest.mark.parametrize("same_machine_id", [True, False])
def test_a_clone_takes_nothing_and_its_uninstall_spares_the_original(
    lab: Lab, original: Original, same_machine_id: bool
) -> None:
    before = belongings(original.member)
    with ExitStack() as cleanup:
        clone = boot_clone(original, cleanup, same_machine_id=same_machine_id)
        assert_idle(original, clone)
        assert TAKEN in refusal(clone, "init", "--keep-identity")
        calls = lab.aws.calls(client=clone.source_address)
        assert_undisturbed(original, before)

        result = clone.run(*UNINSTALL)
        assert status_of(clone)["state"] == "absent"
        assert f"delete node {original.member.name}" not in result.stdout + result.stderr
        assert lab.aws.calls(client=clone.source_address) == calls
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

        settled = OverlayNode(lab, clone, init(clone, "--new-identity")["name"])
        cleanup.callback(lab.hub.forget, settled.name)
        assert settled.name != original.member.name
        assert wait_until_healthy(clone)["name"] == settled.name
        wait_for_lease(lab, settled.name, 0)
        assert settled.address != original.member.address
        wait_for("the two to meet", lambda: settled.reaches(original.member.address), TIMEOUT)
        assert_undisturbed(original, before)

        clone.run(*UNINSTALL)
        assert not lab.aws.instance(settled.name).registered
    assert_undisturbed(original, before)


@pytest.mark.parametrize("original", ["iam-ra"], indirect=True)
@pytest.mark.full
def test_a_copy_with_the_same_machine_id_and_firmware_stops_by_itself(
    lab: Lab, original: Original, monkeypatch: pytest.MonkeyPatch
) -> None:
    first = original.member.machine
    before = belongings(original.member)
    kubelet = invocations(first)["kubelet"]
    with ExitStack() as cleanup:
        clone = original.fleet(systemd=False)
        cleanup.callback(clone.power_off)
        put_image(clone, original.image)
        with monkeypatch.context() as firmware:
            firmware.setattr(Machine, "serial_number", first.serial_number)
            clone.boot()
        # The lab derives the boot ID from the serial number, and a real kernel draws its own.
        clone.write("/run/boot-id", f"{uuid.uuid4()}\n")
        clone.sh(f"mount --bind /run/boot-id {BOOT_ID}; systemctl restart kubelet nodegraft")
        wait_for(
            "the copy to stop", lambda: "network adapter" in clone.journal("nodegraft"), TIMEOUT
        )
        assert clone.run("pgrep", "-x", "kubelet", check=False).returncode == 1
        wait_for("the original's report", lambda: belongings(original.member) == before, TIMEOUT)
        assert "--new-identity" in fix_of(refusal(clone, "token"))
        assert not status_of(clone)["healthy"]
        assert TAKEN in refusal(clone, "init", "--keep-identity")
        clone.run(*UNINSTALL)
    assert invocations(first)["kubelet"] == kubelet
    assert_undisturbed(original, before)


@pytest.mark.full
def test_of_two_machines_from_one_template_the_second_waits_for_the_firsts_end(
    lab: Lab, new_machine: Fleet
) -> None:
    first, second = new_machine(), new_machine()
    second.write("/etc/machine-id", f"{first.identifier}\n")
    lab.config(first, "token")
    second.write(CONFIG_PATH, first.read(CONFIG_PATH), 0o600)
    install_cni(second)
    name = init(first)["name"]

    message = harmless_refusal(second)
    assert f"{TAKEN} {name}" in message
    assert first.address in message

    # To the cluster this is a reinstall: the Node is still Ready, and has this machine's ID.
    first.power_off()
    assert init(second)["name"] == name


@pytest.mark.full
def test_a_kubelet_of_its_own_does_not_get_a_clone_in(
    lab: Lab, new_machine: Fleet, tmp_path: Path
) -> None:
    """With a bootstrap token, a clone's kubelet has all that it needs to log in."""
    first = new_machine()
    clone = new_machine(systemd=False)
    lab.config(first, "token")
    name = init(first)["name"]
    take_image(first, tmp_path / "image.tar")
    put_image(clone, tmp_path / "image.tar")
    (tmp_path / "image.tar").unlink()
    wait_until_healthy(first)
    clone.boot()

    def reports(machine: Machine) -> bool:
        info = lab.cluster.find("node", name)["status"]["nodeInfo"]
        return bool(info["bootID"] == machine.sh(f"cat {BOOT_ID}"))

    # systemd starts this kubelet again and again, and it never gets as far as running.
    wait_for("kubelet's refusal", lambda: "--new-identity" in clone.journal("kubelet"), TIMEOUT)
    assert TAKEN in refusal(clone, "init", "--keep-identity")
    assert reports(first)
    assert clone.run("pgrep", "-x", "kubelet", check=False).returncode == 1

    # Where nothing holds it back, as on a copy of another tool's node, the two take turns.
    clone.sh(f"rm {GUARD}; systemctl daemon-reload; systemctl restart kubelet")
    for turn in (clone, first):
        wait_for(f"{turn.name}'s turn", partial(reports, turn), TIMEOUT)
        assert TAKEN in refusal(clone, "init", "--keep-identity")

    clone.sh("systemctl stop nodegraft kubelet")
    wait_for("the original's report", partial(reports, first), TIMEOUT)
    settled = init(clone, "--new-identity", f"--node-name={clone.name}")
    assert (settled["name"], settled["status"]) == (clone.name, "Ready")
    assert init(first)["name"] == name


@pytest.mark.full
def test_a_machine_is_not_taken_for_a_clone_of_itself(lab: Lab, machine: Machine) -> None:
    lab.config(machine, "token")
    name = init(machine)["name"]

    # Its records are lost, so its running kubelet is taken over as another tool's would be.
    machine.sh(f"systemctl stop nodegraft; rm -r {STATE_DIRECTORY} /run/nodegraft")
    before = invocations(machine)["kubelet"]
    assert init(machine)["name"] == name
    assert invocations(machine)["kubelet"] == before

    # As after a reboot, the Node has another boot ID until kubelet has started.
    machine.write("/run/boot-id", f"{uuid.uuid4()}\n")
    machine.sh(f"rm /run/nodegraft/node-name; mount --bind /run/boot-id {BOOT_ID}")
    with machine.spawn(*init_command()) as command:
        assert command.stderr
        assert any("checking that no other machine" in line for line in command.stderr)
        machine.run("systemctl", "restart", "kubelet")
        output = "".join(command.communicate(timeout=300))
    assert command.returncode == 0, output

    # kubelet starts without nodegraft, and with a new machine ID once that is declared.
    machine.sh(
        "nodegraft repair --pause 1h; mv /usr/bin/nodegraft /root; systemctl restart kubelet"
    )
    machine.write("/etc/machine-id", f"{uuid.uuid4().hex}\n")
    machine.run("mv", "/root/nodegraft", "/usr/bin")
    assert init(machine, "--keep-identity", "--no-wait")["name"] == name
    machine.run("systemctl", "restart", "kubelet")
