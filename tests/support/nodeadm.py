"""Joins a lab machine with AWS's own nodeadm."""

import subprocess

import yaml

from lab.host import CLUSTER_VERSION
from lab.instance import Lab
from lab.machine import Machine
from lab.nodeconfig import CONFIG_PATH, NodeConfig, Provider
from support import ssmagent
from support.aws_tools import (
    AUTHENTICATOR,
    NO_METADATA,
    NODEADM,
    SIGNING_HELPER,
    copy_binaries,
    keep_from_metadata,
)
from support.joined import JoinedNode

BINARIES = (NODEADM, AUTHENTICATOR, SIGNING_HELPER, *ssmagent.BINARIES)
SOURCE = f"file://{CONFIG_PATH}"
TRACKER = "/opt/nodeadm/tracker"
SSM_INSTALLER = "/opt/ssm/ssm-setup-cli"
HELPER_UNIT = "aws_signing_helper_update"

MODULES_UNIT = "[Service]\nType=oneshot\nRemainAfterExit=yes\nExecStart=/bin/true\n"


def prepare(machine: Machine, provider: Provider) -> None:
    """Give the machine what nodeadm needs and cannot get in the lab."""
    # nodeadm restarts this unit, which the lab masks.
    machine.write("/etc/systemd/system/systemd-modules-load.service", MODULES_UNIT)
    # It also applies all of sysctl.d, and these two set what is read-only in the lab.
    for name in ("50-pid-max.conf", "99-protect-links.conf"):
        machine.write(f"/etc/sysctl.d/{name}", "")
    for unit in ("kubelet", HELPER_UNIT):
        keep_from_metadata(machine, unit)
    machine.run("systemctl", "daemon-reload")
    if provider == "ssm":
        ssmagent.install(machine, Ssm={"CredentialRetryMaxSleepSeconds": 60})


def install_binary(machine: Machine) -> None:
    copy_binaries(machine, NODEADM, folder="/usr/local/bin")


def run(machine: Machine, *arguments: str, check: bool = True) -> subprocess.CompletedProcess[str]:
    """Runs whichever binary has the name there."""
    return machine.run(NODEADM, *arguments, env=NO_METADATA, check=check, timeout=600)


def install(machine: Machine, provider: Provider, version: str = CLUSTER_VERSION) -> None:
    """A machine with no containerd gets Docker's, since Debian's lets imports undo settings."""
    # nodeadm takes Docker's repository for Ubuntu on any system with apt.
    release = machine.read("/usr/lib/os-release")
    machine.write("/usr/lib/os-release", release.replace("=bookworm", "=noble"))
    line = version.rpartition(".")[0]
    run(machine, "install", line, "--credential-provider=iam-ra", "--containerd-source=docker")
    machine.write("/usr/lib/os-release", release)
    if provider == "ssm":
        # An install for SSM wants AWS's signature on the installer. This is what it would leave.
        tracker = yaml.safe_load(machine.read(TRACKER))
        tracker["Artifacts"] |= {"IamRolesAnywhere": False, "Ssm": True}
        machine.write(TRACKER, yaml.safe_dump(tracker))
        machine.run("rm", f"/usr/local/bin/{SIGNING_HELPER}")
        machine.write(SSM_INSTALLER, "#!/bin/sh\nexit 1\n", 0o755)


def init(lab: Lab, machine: Machine, config: NodeConfig) -> JoinedNode:
    """The node must become Ready, which nodeadm does not wait for."""
    run(machine, "init", "--config-source", SOURCE)
    name = lab.aws.instances(config.activation.id)[-1].id if config.activation else machine.name
    lab.cluster.wait_until_ready("node", name)
    return JoinedNode(lab, machine, config, {"name": name})


def join(
    lab: Lab, machine: Machine, provider: Provider, version: str = CLUSTER_VERSION, extra: str = ""
) -> JoinedNode:
    prepare(machine, provider)
    install_binary(machine)
    install(machine, provider, version)
    return init(lab, machine, lab.config(machine, provider, extra=extra))
