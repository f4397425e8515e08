"""What the tests of `uninstall` share."""

import json

from lab.machine import Machine
from support.driver import SAVED_CONFIG, STATE_DIRECTORY

SKIP_CHECKS = "--skip=node-validation,pod-validation"
"""As nodeadm's users write it."""
INSTALLED = (
    "/usr/bin/kubelet",
    "/usr/bin/nodegraft",
    "/var/lib/kubelet/kubeconfig",
    f"{STATE_DIRECTORY}/identity/profile.json",
    SAVED_CONFIG,
)


def uninstall(machine: Machine, *flags: str) -> str:
    """Run an `uninstall` that must succeed and leave no node, and return its standard output."""
    output = machine.run("nodegraft", "uninstall", *flags).stdout
    assert [path for path in INSTALLED if machine.exists(path)] == []
    units = machine.sh("systemctl list-units --all --no-legend 'kubelet*' 'nodegraft*'")
    assert not units, units
    assert not {"kubelet", "kube-proxy", "pause"} & processes(machine)
    assert state(machine) == "absent"
    return output


def state(machine: Machine) -> str:
    status = machine.run("nodegraft", "status", "-o", "json", check=False)
    return str(json.loads(status.stdout)["state"])


def processes(machine: Machine) -> set[str]:
    return set(machine.sh("ps -eo comm=").split())


def mount_points(machine: Machine) -> set[str]:
    listing = json.loads(machine.sh("findmnt --json --list --output=TARGET"))
    return {each["target"] for each in listing["filesystems"]}
