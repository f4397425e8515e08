"""A machine that is in no state to join: a full disk, a busy package manager, no privileges."""

import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import pytest

from lab.host import wait_for
from lab.instance import Lab
from lab.machine import USER, Machine
from lab.nodeconfig import CONFIG_PATH
from support.assertions import assert_unchanged, diagnosis_of, fix_of, harmless_refusal
from support.driver import STATE_DIRECTORY, error_of, init, init_command, keep_service_idle, refusal

DPKG_LOCK = "/var/lib/dpkg/lock-frontend"
# A whole-file write lock by fcntl, as dpkg takes it, held until standard input ends.
HOLD_LOCK = """
use Fcntl;
$0 = "upgrader";
open(my $lock, ">>", $ARGV[0]) or die $!;
my $whole_file = pack("s x30", F_WRLCK);
fcntl($lock, F_SETLK, $whole_file) or die $!;
syswrite(STDOUT, "$$\n");
<STDIN>;
"""


@contextmanager
def dpkg_lock(machine: Machine) -> Iterator[int]:
    """Gives the holder's process ID."""
    with machine.spawn("perl", "-e", HOLD_LOCK, DPKG_LOCK) as holder:
        assert holder.stdout
        yield int(holder.stdout.readline())


@contextmanager
def init_in_background(machine: Machine) -> Iterator[subprocess.Popen[str]]:
    with machine.spawn(*init_command()) as process:
        try:
            yield process
        finally:
            process.kill()


def outcome(process: subprocess.Popen[str]) -> subprocess.CompletedProcess[str]:
    stdout, stderr = process.communicate(timeout=120)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def mount_disk(machine: Machine, path: str, size: str) -> None:
    machine.sh(f"mkdir -p {path} && mount -t tmpfs -o size={size},mode=755 small {path}")


def test_not_root(lab: Lab, machine: Machine) -> None:
    config = lab.config(machine, "ssm")
    commands = [("init", "-c", "-"), ("install", "1.34", "-p", "ssm"), ("token",), ("credentials",)]
    with assert_unchanged(machine):
        for command in commands:
            message = refusal(machine, *command, user=USER, stdin=config.text)
            assert "root" in diagnosis_of(message)
            assert "sudo" in fix_of(message)
    assert lab.aws.calls(client=machine.source_address) == []


@pytest.mark.parametrize("path", [STATE_DIRECTORY, "/opt/cni/bin"])
def test_a_disk_that_is_full_beforehand(lab: Lab, machine: Machine, path: str) -> None:
    activation = lab.config(machine, "ssm").activation
    assert activation
    mount_disk(machine, path, "8m")
    message = harmless_refusal(machine)
    for words in ("disk space", path, "8 MiB free"):
        assert words in diagnosis_of(message)
    assert "MiB" in fix_of(message)
    assert lab.aws.activation(activation.id).registrations == 0


def test_a_disk_that_fills_during_a_download(lab: Lab, machine: Machine) -> None:
    activation = lab.config(machine, "ssm").activation
    assert activation
    keep_service_idle(machine)
    mount_disk(machine, STATE_DIRECTORY, "400m")
    filler = f"{STATE_DIRECTORY}/filler"
    # All of them, since one that ended would delete its partial file and make room again.
    held = machine.traffic.hold("gz", after=1_000_000)
    with init_in_background(machine) as process:
        with held:
            wait_for("the download of kubelet", lambda: machine.traffic.requests("kubelet.gz"))
            filling = machine.run("cp", "/dev/zero", filler, check=False)
            assert "No space left" in filling.stderr
        message = error_of(outcome(process))
    assert STATE_DIRECTORY in message
    assert "space" in diagnosis_of(message)
    assert "free" in fix_of(message).lower()
    assert not machine.exists("/usr/bin/kubelet")

    machine.run("rm", filler)
    assert init(machine)["status"] == "Ready"
    assert lab.aws.activation(activation.id).registrations == 1


def test_a_dpkg_lock_that_is_held_past_the_timeout(lab: Lab, machine: Machine) -> None:
    lab.config(machine, "iam-ra")
    with dpkg_lock(machine) as holder, assert_unchanged(machine):
        # The default wait of three minutes would overrun this command's limit.
        message = refusal(machine, "init", "-c", CONFIG_PATH, "--wait-timeout", "1s", timeout=90)
    for words in (DPKG_LOCK, "upgrader", f"process {holder}"):
        assert words in diagnosis_of(message)


def test_a_dpkg_lock_that_is_released_in_time(lab: Lab, machine: Machine) -> None:
    lab.config(machine, "iam-ra")
    with ExitStack() as lock:
        lock.enter_context(dpkg_lock(machine))
        with init_in_background(machine) as process:
            assert process.stderr
            assert any("waiting" in line and "upgrader" in line for line in process.stderr)
            lock.close()
            result = outcome(process)
    assert result.returncode == 0, result.stderr
    lab.cluster.wait_until_ready("node", machine.name)
