"""The machine before `init` and after `uninstall`. Run with `-rP` to see the reasons counted."""

from difflib import ndiff

import pytest

from lab.fleet import Fleet
from lab.host import wait_for
from lab.instance import Lab
from lab.machine import Machine
from lab.nodeconfig import Provider
from support.credential_clients import CREDENTIALS_FILE_ON
from support.driver import STATE_DIRECTORY, init, pause_repair
from support.fs_diff import Reasons, Snapshot, firewall, snapshot, unexplained
from support.joined import join
from support.preexisting import DOCKERS_CONTAINERD, FSTAB, INSTALL_UFW
from support.uninstall import SKIP_CHECKS, uninstall

ALWAYS: Reasons = {
    "the journal and systemd's own state": (
        "/var/log/journal",
        "/run/log/journal",
        "/run/systemd",
    ),
    "the package manager's records": (
        "/var/lib/dpkg",
        "/var/lib/apt",
        "/var/cache/apt",
        "/var/cache/debconf",
        "/var/log/apt",
        "/var/log/dpkg.log",
        "/var/log/alternatives.log",
        "/var/lib/systemd/deb-systemd-helper-enabled/nftables.service.dsh-also",
    ),
    "what installing iptables links and indexes": (
        "/etc/alternatives/*tables*",
        "/usr/sbin/*tables*",
        "/etc/ld.so.cache",
        "/etc/networks",
        "/var/cache/ldconfig",
    ),
    "the backups that the account tools make": (
        "/etc/passwd-",
        "/etc/shadow-",
        "/etc/group-",
        "/etc/gshadow-",
    ),
    "locks and dead sockets, which go at the next boot": (
        "/run/nodegraft",
        "/run/containerd",
        "/run/netns",
        "/run/nri",
    ),
}
UNLESS_FORCED: Reasons = {
    "the CNI's state and settings": ("/var/lib/cni", "/etc/cni"),
    "pods' logs": ("/var/log/pods", "/var/log/containers"),
    "the images of a containerd that was removed": ("/var/lib/containerd",),
}

CONTAINERD_SETTINGS = 'version = 2\nroot = "/var/elsewhere"\n[debug]\nlevel = "warn"\n'
FOREIGN_SETTINGS = """
ufw allow 22/tcp; ufw allow 10256/tcp; ufw logging off; ufw --force enable
iptables -t nat -N THEIRS; iptables -t nat -A POSTROUTING -s 192.168.9.0/24 -j THEIRS
ip route add blackhole 192.168.9.0/24 table 77; ip rule add from 192.168.9.1 table 77
sysctl kernel.panic=7
"""


def assert_same(machine: Machine, before: Snapshot, reasons: Reasons) -> None:
    after = snapshot(machine)
    found = unexplained(machine, before, after, reasons)
    found += [f"package {each} is gone" for each in before.packages - after.packages]
    found += [each for each in ndiff(before.settings, after.settings) if each[0] in "+-"]
    assert not found, "\n".join(found)


def work(lab: Lab, machine: Machine, name: str) -> None:
    """Give the node every kind of trace."""
    lab.cluster.run_pod(name, "echo a line for the log")
    lab.cluster.wait_until_serving(name)
    wait_for("kube-proxy's rules", lambda: any("KUBE-SVC" in each for each in firewall(machine)))


@pytest.mark.parametrize(("provider", "force"), [("ssm", False), ("iam-ra", True)])
@pytest.mark.full
def test_a_bare_machine_is_bare_again(
    lab: Lab, machine: Machine, provider: Provider, force: bool
) -> None:
    config = lab.config(machine, provider, overlay=True)
    text = config.text.replace("  overlay:\n", f"{CREDENTIALS_FILE_ON}  overlay:\n")
    machine.write(config.path, text, 0o600)
    before = snapshot(machine)
    work(lab, machine, init(machine)["name"])

    flags = (SKIP_CHECKS, "--force") if force else (SKIP_CHECKS,)
    uninstall(machine, *flags)

    assert_same(machine, before, ALWAYS if force else {**ALWAYS, **UNLESS_FORCED})
    if not force:
        assert machine.sh(
            "find /var/log/pods /var/lib/containerd -name '*.log' -o -name meta.db"
        ).count("\n")
    after = snapshot(machine)
    uninstall(machine, *flags)
    assert_same(machine, after, ALWAYS)


@pytest.mark.full
def test_a_machine_in_use_gets_its_own_settings_back(lab: Lab, machine: Machine) -> None:
    theirs = {
        "/etc/containerd/config.toml": CONTAINERD_SETTINGS,
        "/etc/sysctl.d/99-nodeadm.conf": "# the owner's settings\n",
        "/usr/local/bin/kubectl": "#!/bin/sh\necho the owner's kubectl\n",
        "/opt/cni/bin/bridge": "#!/bin/sh\necho the owner's bridge\n",
        "/opt/cni/bin/cilium-cni": "#!/bin/sh\n",
        "/etc/kubernetes/notes": "the owner's\n",
        "/etc/systemd/system/kubelet.service.d/theirs.conf": "[Service]\nNice=1\n",
    }
    for path, text in theirs.items():
        machine.write(path, text, 0o750)
    machine.write("/etc/fstab", b"".join(FSTAB), 0o640)
    machine.sh(
        f"{DOCKERS_CONTAINERD}ctr namespaces create earlier; {INSTALL_UFW}{FOREIGN_SETTINGS}"
    )
    lab.config(machine, "iam-ra", overlay=True)
    before = snapshot(machine)
    assert "iptables-save filter :FORWARD DROP" in before.settings

    work(lab, machine, init(machine)["name"])
    assert "41641" in machine.sh("ufw status")
    uninstall(machine, SKIP_CHECKS)

    assert_same(
        machine,
        before,
        {
            **ALWAYS,
            **UNLESS_FORCED,
            "the data of the containerd that runs on": ("/var/elsewhere",),
        },
    )
    assert "earlier" in machine.sh("ctr namespaces list --quiet").split()
    assert machine.sh("ctr --namespace k8s.io containers list --quiet") == ""
    started = machine.sh("journalctl --unit=containerd _PID=$(pidof containerd)")
    assert "level=info" not in started.partition("starting containerd")[2]


@pytest.mark.preinstalled
def test_a_containerd_that_others_have_come_to_use_stays(lab: Lab, machine: Machine) -> None:
    join(lab, machine)
    machine.sh(
        "ctr --namespace theirs images pull registry.lab.test/busybox:latest;"
        " ctr --namespace theirs containers create registry.lab.test/busybox:latest theirs"
    )
    machine.run("sh", "-c", "echo '# my edit' >> /etc/modules-load.d/containerd.conf")
    machine.run("nodegraft", "repair")
    pause_repair(machine)
    machine.run("systemctl", "stop", "containerd")

    uninstall(machine, "--force")

    machine.reboot()
    assert machine.sh("ctr --namespace theirs containers list --quiet") == "theirs"
    assert machine.sh(f"grep -rl 'my edit' {STATE_DIRECTORY}/originals")


@pytest.mark.parametrize("source", ["upstream", pytest.param("docker", marks=pytest.mark.full)])
def test_an_image_that_was_only_installed_is_bare_again(new_machine: Fleet, source: str) -> None:
    image = new_machine(systemd=False)
    image.write("/etc/cni/net.d/87-podman.conflist", "{}\n")
    before = snapshot(image)
    image.run("nodegraft", "install", "1.34", f"--containerd-source={source}")
    assert "kubectl" not in image.run("nodegraft", "uninstall", "--force").stdout
    assert_same(image, before, ALWAYS)
    assert image.sh("command -v containerd || true") == ""


def test_settings_that_were_there_before_their_package_outlast_it(
    lab: Lab, machine: Machine
) -> None:
    machine.write("/etc/containerd/config.toml", CONTAINERD_SETTINGS)
    join(lab, machine, containerd={"source": "distro"})
    uninstall(machine)
    assert machine.sh("command -v containerd || true") == ""
    assert machine.read("/etc/containerd/config.toml") == CONTAINERD_SETTINGS
