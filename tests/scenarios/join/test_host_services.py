"""Living with the host's real firewalld, ufw, NetworkManager and networkd."""

import platform
import re

import pytest
import yaml

from lab import addresses as at
from lab.instance import Lab
from lab.machine import Machine, install
from lab.nodeconfig import CONFIG_PATH
from support.driver import init
from support.node import ManagedNode
from support.overlay_cluster import OverlayCluster, join_overlay
from support.streams import transfer
from support.uninstall import SKIP_CHECKS, uninstall

pytestmark = pytest.mark.full

ZONES = "firewall-cmd --list-all-zones; firewall-cmd --permanent --list-all-zones"
# The owner's rules, which overlap nodegraft's.
OWN_PORTS = """firewall-cmd --add-port=30022/tcp --add-port=10250/tcp
firewall-cmd --permanent --add-port=30022/tcp --add-port=32000-33000/tcp"""
OWN_RULES = "ufw allow 10250/tcp comment 'for a while'; ufw limit 10256/tcp; ufw allow 30022/tcp"
FIREWALLS = {
    "firewalld": (f"systemctl start firewalld; {OWN_PORTS}", ZONES),
    "ufw": (f"ufw logging off; {OWN_RULES}; ufw --force enable", "ufw status"),
}
CALL_API = ("nc", "-w5", at.API, "443", "-e", "true")
PRETEND_SELINUX = """
mkdir -p /run/fs; mount -t tmpfs none /run/fs; mkdir /run/fs/{cgroup,selinux}
echo 1 > /run/fs/selinux/enforce
mount --rbind /sys/fs/cgroup /run/fs/cgroup; mount --rbind /run/fs /sys/fs
"""
# Leaves the machine's own cable and DNS as the lab has set it up.
NOT_THE_CABLE = "[main]\ndns=none\n[keyfile]\nunmanaged-devices=interface-name:eth*\n"


@pytest.mark.parametrize("firewall", FIREWALLS)
def test_pods_on_the_overlay_are_reached_through_the_firewall(
    lab: Lab, mesh: OverlayCluster, firewall: str
) -> None:
    start, listing = FIREWALLS[firewall]
    machine = mesh.fleet(nat="easy")
    install(machine, firewall, "netbase")
    machine.sh(start)
    before = machine.sh(listing)
    guarded = mesh.adopt(firewall, join_overlay(lab, machine))
    (other,) = mesh("none")
    assert init(machine, "--dry-run") == {"changes": []}
    transfer(other.pod, guarded.pod)
    transfer(guarded.pod, other.pod)
    other.wait_for_path(guarded, "direct")
    lab.cluster.wait_until_serving(guarded.name)
    lab.kubectl("exec", guarded.pod_name, "--", *CALL_API)

    assert "41641" in machine.sh(listing)
    assert "trusted (active)" not in machine.sh(listing)
    settings = yaml.safe_load(machine.read(CONFIG_PATH))
    settings["spec"]["overlay"]["port"] = 41700
    machine.write(CONFIG_PATH, yaml.safe_dump(settings), 0o600)
    init(machine)
    assert [port in machine.sh(listing) for port in ("41641", "41700")] == [False, True]

    uninstall(machine, SKIP_CHECKS)
    assert machine.sh(listing) == before


def test_firewalld_follows_another_cni_and_is_repaired(lab: Lab, machine: Machine) -> None:
    install(machine, "firewalld", "netbase")
    machine.sh("systemctl start firewalld")
    config = lab.config(machine, "iam-ra")
    node = ManagedNode(lab, machine, init(machine)["name"], config)
    ports = re.findall(r'port="(.*?)"', machine.sh("firewall-cmd --list-rich-rules"))
    assert sorted(ports) == ["10250", "10256", "30000-32767"]
    pod = lab.cluster.run_pod(node.name)
    lab.cluster.wait_until_serving(node.name)
    call = ("exec", pod, "--", *CALL_API)
    lab.kubectl(*call)

    machine.sh("nodegraft repair --pause 1h")
    machine.sh("rm /etc/firewalld/policies/nodegraft-pods.xml; firewall-cmd --reload")
    assert lab.kubectl(*call, check=False).returncode
    machine.sh("cp /etc/cni/net.d/{10-lab,20-cilium}.conflist; nodegraft repair")
    lab.kubectl(*call)
    assert "8472" in machine.sh("firewall-cmd --permanent --list-rich-rules")


def test_firewalld_keeps_its_unsaved_direct_rules_and_bans(lab: Lab, machine: Machine) -> None:
    install(machine, "firewalld", "iptables", "netbase")
    machine.sh(
        """systemctl start firewalld
        firewall-cmd --permanent --new-ipset=banned --type=hash:ip
        firewall-cmd --permanent --ipset=banned --add-entry=198.51.100.1
        firewall-cmd --permanent --direct --add-rule ipv4 filter INPUT 0 -s 198.51.100.4 -j ACCEPT
        firewall-cmd --reload
        firewall-cmd --ipset=banned --remove-entry=198.51.100.1
        firewall-cmd --ipset=banned --add-entry=198.51.100.2
        firewall-cmd --direct --remove-rule ipv4 filter INPUT 0 -s 198.51.100.4 -j ACCEPT
        firewall-cmd --direct --add-chain ipv4 filter bans
        firewall-cmd --direct --add-rule ipv4 filter bans 0 -m comment --comment 'a b' -j DROP
        firewall-cmd --direct --add-passthrough ipv4 -I INPUT -s 198.51.100.3 -j bans"""
    )
    listing = """firewall-cmd --ipset=banned --get-entries
        for kind in chains rules passthroughs; do firewall-cmd --direct --get-all-$kind; done"""
    before = machine.sh(listing)
    assert len(before.splitlines()) == 4
    lab.config(machine, "iam-ra")
    init(machine)
    assert "nodegraft-pods" in machine.sh("firewall-cmd --get-policies"), "that takes a reload"
    assert machine.sh(listing) == before
    assert "-s 198.51.100.3/32 -j bans" in machine.sh("iptables -S INPUT")


def test_a_firewalld_that_is_stopped_stays_stopped(lab: Lab, machine: Machine) -> None:
    install(machine, "firewalld", "netbase")
    machine.sh("systemctl disable --now firewalld")
    settings = "find /etc/firewalld -type f -exec cksum {} +"
    before = machine.sh(settings)
    lab.config(machine, "iam-ra")
    assert init(machine)["status"] == "Ready"
    assert machine.sh("systemctl show --value --property=ActiveState firewalld") == "inactive"
    assert machine.sh(settings) == before


def test_network_managers_leave_the_tunnel_alone(lab: Lab, machine: Machine) -> None:
    machine.write("/etc/NetworkManager/conf.d/10-lab.conf", NOT_THE_CABLE)
    install(machine, "network-manager")
    cloud_setup = "/etc/systemd/system/timers.target.wants/nm-cloud-setup.timer"
    machine.sh(f"mkdir -p $(dirname {cloud_setup}); ln -s ../unit {cloud_setup}")
    machine.sh("systemctl start NetworkManager systemd-networkd")
    join_overlay(lab, machine)

    states = dict(line.split(":") for line in machine.sh("nmcli -t -f DEVICE,STATE d").splitlines())
    assert (states["graft0"], states["eth0"]) == ("unmanaged", "unmanaged")
    assert "masked" in machine.sh("systemctl show --property=LoadState nm-cloud-setup.timer")
    machine.sh("nodegraft repair --pause 1h; systemctl restart NetworkManager systemd-networkd")
    assert init(machine, "--dry-run") == {"changes": []}

    uninstall(machine, SKIP_CHECKS)
    assert machine.sh("find /etc -name '*nodegraft*' -o -lname /dev/null -name 'nm-*'") == ""


def test_a_kernel_with_the_newer_apparmor_gets_our_profile(lab: Lab, machine: Machine) -> None:
    if tuple(map(int, re.findall(r"\d+", platform.release())[:2])) < (6, 17):
        pytest.skip("the host's kernel is older than 6.17")
    parameters = "/sys/module/apparmor/parameters"
    machine.sh(
        f"mount -t tmpfs none /sys/module; mkdir -p {parameters}; echo Y >{parameters}/enabled"
    )
    lab.config(machine, "iam-ra")
    init(machine)
    profile = "/etc/apparmor.d/nodegraft-cri-containerd"
    machine.run("apparmor_parser", "--skip-kernel-load", "--skip-cache", profile)
    uninstall(machine, SKIP_CHECKS)
    assert not machine.exists(profile)


@pytest.mark.preinstalled
def test_under_selinux_the_binaries_are_labelled_before_they_start(
    lab: Lab, machine: Machine
) -> None:
    record = 'echo $(systemctl is-active containerd kubelet) "$@" >> /root/restored'
    machine.write("/usr/sbin/restorecon", f"#!/bin/sh\n{record}\n", 0o755)
    machine.sh(PRETEND_SELINUX)
    lab.config(machine, "iam-ra")
    init(machine)
    first, second = (line.split() for line in machine.read("/root/restored").splitlines())
    assert (first[:2], second[:2]) == (["inactive", "inactive"], ["active", "inactive"])
    assert {"/usr/local/bin/containerd", "/usr/bin/kubelet"} <= set(first)
    assert "-R" not in first
