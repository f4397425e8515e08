"""Stops a command at a chosen step, and judges the machine that is left."""

import fcntl
import os
import select
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from typing import Literal, get_args

import pytest

from lab.instance import Lab
from lab.machine import Machine
from lab.nodeconfig import NodeConfig
from support.upgrade import TIMEOUT

Fault = Literal["kill", "power-cut"]
FAULTS = [pytest.param(fault, marks=pytest.mark.xdist_group(fault)) for fault in get_args(Fault)]
"""The sweep of each fault is long enough for a lab of its own."""

UNINSTALL = ("nodegraft", "uninstall")
LOCATIONS = "/etc /opt /usr/bin /usr/local /var/lib/nodegraft* /var/lib/kubelet"
STAYING = (
    # The package manager's own, and the account tools' backups and lock.
    "/etc/alternatives/*",
    "/etc/networks",
    "/etc/*-",
    "/etc/.pwd.lock",
    # What systemd-sysusers was writing when the power went.
    "/etc/.#*",
)


@dataclass(frozen=True)
class Stepper:
    """A command whose standard error holds one write, so it stalls at a line that is not read."""

    process: subprocess.Popen[bytes]
    pipe: int

    def reach(self, step: int) -> str:
        """Return the lines before that one, once it is written. The next cannot be."""
        seen = ""
        while True:
            assert select.select([self.pipe], [], [], TIMEOUT)[0], f"stuck after:\n{seen}"
            if seen.count("\n") >= step - 1 or not (line := os.read(self.pipe, select.PIPE_BUF)):
                return seen
            seen += line.decode()

    def pass_line(self, words: str) -> None:
        """Read up to the line with these words. At most one more is written."""
        seen = ""
        while words not in seen:
            assert select.select([self.pipe], [], [], TIMEOUT)[0], f"stuck after:\n{seen}"
            line = os.read(self.pipe, select.PIPE_BUF)
            assert line, f"it ended after:\n{seen}"
            seen += line.decode()

    def inject(self, machine: Machine, fault: Fault) -> str:
        """Return the line that was the command's last."""
        if fault == "power-cut":
            machine.power_off()
        self.process.kill()
        self.process.wait()
        return os.read(self.pipe, select.PIPE_BUF).decode()


@contextmanager
def stepped(machine: Machine, command: Sequence[str]) -> Iterator[Stepper]:
    reading, writing = os.pipe2(os.O_DIRECT | os.O_CLOEXEC)
    fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, select.PIPE_BUF)
    with subprocess.Popen(
        machine.command(*command),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=writing,
    ) as process:
        os.close(writing)
        try:
            yield Stepper(process, reading)
        finally:
            process.kill()
            os.close(reading)


def interrupt(machine: Machine, command: Sequence[str], step: int, fault: Fault) -> None:
    """The fault comes between that progress line and the next. A power cut leaves it off."""
    with stepped(machine, command) as stepper:
        lines = stepper.reach(step) + stepper.inject(machine, fault)
    print(f"{fault} at step {step} of {command[1]}: {lines.splitlines()[-1]}")
    assert "\nerror: " not in f"\n{lines}", lines


def count_steps(machine: Machine, command: Sequence[str]) -> int:
    return len(machine.run(*command).stderr.splitlines())


def files_of(machine: Machine) -> set[str]:
    """Everything but directories, in the places where nodegraft writes."""
    find = 'find "$place" -ignore_readdir_race ! -type d'
    return set(
        machine.sh(f'for place in {LOCATIONS}; do [ ! -e "$place" ] || {find}; done').split("\n")
    )


def residue(machine: Machine, before: set[str]) -> list[str]:
    """What sets the machine apart from the one that had those files, packages aside."""
    after = files_of(machine)
    packaged = set(machine.sh("cat /var/lib/dpkg/info/*.list").splitlines())
    added = [
        path
        for path in after - before - packaged
        if not any(fnmatch(path, pattern) for pattern in STAYING)
    ]
    live = machine.sh(
        "pgrep --list-full --runstates=D,R,S 'kube|containerd|nodegraft|pause' || true\n"
        "grep -E 'kubelet|containerd|netns/' /proc/self/mounts || true\n"
        "ip -brief link | grep graft || true\n"
        "grep nodegraft /etc/passwd /etc/group || true\n"
        "! command -v nft >/dev/null || nft list tables | grep nodegraft || true\n"
        "! command -v iptables-save >/dev/null || iptables-save | grep '^:KUBE-' || true"
    )
    return sorted([*added, *(f"lost {path}" for path in before - after), *live.splitlines()])


def starts_at_boot(machine: Machine) -> bool:
    """Whether nodegraft's daemon does. The machine may be off."""
    wanted = "etc/systemd/system/multi-user.target.wants/nodegraft.service"
    return (machine.directory / "changes" / wanted).is_symlink()


def overlay_addresses(lab: Lab, config: NodeConfig) -> dict[str, str]:
    assert config.activation
    peers = lab.hub.peers()
    names = [each.id for each in lab.aws.instances(config.activation.id)]
    return {name: peers[name]["address"] for name in names if name in peers}
