"""What the daemon reports and leaves: it obeys modes and pauses, and never fights."""

import time

import pytest

from support.credential_clients import epoch
from support.driver import differences, fingerprint, invocations, pause_repair
from support.node import KUBECTL, ManagedNode, names, words

OWN_DROP_INS = {
    "/etc/systemd/system/kubelet.service.d/90-mine.conf": "[Service]\nEnvironment=MINE=1\n",
    "/etc/systemd/system/containerd.service.d/90-mine.conf": "[Service]\nLimitNOFILE=4096\n",
    "/etc/kubernetes/kubelet/config.json.d/90-mine.conf": "{}\n",
    "/etc/sysctl.d/99-mine.conf": "net.ipv4.tcp_syncookies = 1\n",
    "/opt/cni/bin/mine": "#!/bin/sh\n",
}


@pytest.mark.full
def test_in_report_mode_drift_is_reported_and_stays(managed_node: ManagedNode) -> None:
    machine = managed_node.machine
    managed_node.edit(repair={"mode": "report"})
    machine.sh(f"rm {KUBECTL}")

    managed_node.wait_for_condition("False", "Drift", KUBECTL)
    metrics = managed_node.wait_for_reconcile()
    status = managed_node.status()
    assert not machine.exists(KUBECTL)
    assert (metrics["healthy"], metrics["drift"]) == (0, 1)
    assert (status["repair_mode"], names(status["drift"])) == ("report", {KUBECTL})

    assert names(managed_node.repair()["repaired"]) == {KUBECTL}
    managed_node.wait_for_condition("True", "Healthy")


@pytest.mark.full
def test_when_disabled_the_daemon_waits_for_the_mode_to_change(managed_node: ManagedNode) -> None:
    machine = managed_node.machine
    machine.sh(f"systemctl stop nodegraft; rm {KUBECTL}")
    managed_node.edit(repair={"mode": "disabled"})
    machine.sh("systemctl start nodegraft")

    managed_node.wait_for_condition("Unknown", "RepairDisabled")
    status = managed_node.status()
    assert (status["repair_mode"], names(status["drift"])) == ("disabled", {KUBECTL})

    managed_node.edit(repair={"mode": "auto"})
    managed_node.wait_until(f"test -x {KUBECTL}")
    managed_node.wait_for_condition("True", "Healthy")


@pytest.mark.full
def test_a_pause_holds_across_a_reboot_until_it_is_ended(managed_node: ManagedNode) -> None:
    machine = managed_node.machine
    asked = time.time()
    machine.run("nodegraft", "repair", "--pause", "2h")
    until = managed_node.status()["paused_until"]
    assert asked - 1 <= epoch(until) - 7200 <= time.time() + 1
    machine.sh(f"rm {KUBECTL}")
    managed_node.wait_for_condition("False", "Drift", KUBECTL)

    machine.reboot()
    assert managed_node.wait_for_reconcile()["drift"] >= 1
    assert not machine.exists(KUBECTL)
    assert managed_node.status()["paused_until"] == until

    machine.run("nodegraft", "repair", "--resume")
    managed_node.wait_until(f"test -x {KUBECTL}")
    assert managed_node.status()["paused_until"] is None


@pytest.mark.full
def test_a_pause_runs_out(managed_node: ManagedNode) -> None:
    asked = time.time()
    managed_node.machine.sh(f"nodegraft repair --pause 20s; rm {KUBECTL}")
    managed_node.wait_until(f"test -x {KUBECTL}")
    assert time.time() > asked + 19
    assert managed_node.status()["paused_until"] is None


@pytest.mark.full
def test_a_unit_that_was_stopped_during_a_pause_stays_stopped(managed_node: ManagedNode) -> None:
    pause_repair(managed_node.machine)
    managed_node.machine.sh("systemctl stop kubelet")
    managed_node.wait_for_condition("False", "Drift", "kubelet")
    assert managed_node.machine.sh("systemctl show --value -p ActiveState kubelet") == "inactive"


def fight(managed_node: ManagedNode) -> None:
    """Delete one file until the daemon gives way."""
    for _ in range(3):
        managed_node.machine.sh(f"rm {KUBECTL}")
        managed_node.wait_until(f"test -x {KUBECTL}")
    managed_node.machine.sh(f"rm {KUBECTL}")
    managed_node.wait_for_condition("False", "NeedsAttention", KUBECTL)


@pytest.mark.full
def test_a_repair_that_keeps_recurring_backs_off_and_is_reported(managed_node: ManagedNode) -> None:
    machine = managed_node.machine
    fight(managed_node)
    machine.sh("rm /opt/cni/bin/vlan")
    managed_node.wait_until("test -x /opt/cni/bin/vlan")
    assert not machine.exists(KUBECTL)
    assert KUBECTL in words(managed_node.status()["problems"])
    assert managed_node.metrics()["problems"] == 1
    managed_node.wait_for_events("NeedsAttention", KUBECTL)

    assert names(managed_node.repair()["repaired"]) == {KUBECTL}
    for _ in range(2):
        machine.sh(f"rm {KUBECTL}")
        managed_node.wait_for_reconcile()
        assert machine.exists(KUBECTL)
    managed_node.wait_for_condition("True", "Healthy")
    assert len([each for each in managed_node.events("NeedsAttention") if KUBECTL in each]) == 1


@pytest.mark.full
def test_after_backing_off_the_daemon_tries_again(managed_node: ManagedNode) -> None:
    started = time.time()
    fight(managed_node)
    managed_node.wait_until(f"test -x {KUBECTL}")
    assert time.time() > started + 60


def test_a_link_to_a_disk_that_is_late_is_not_replaced(managed_node: ManagedNode) -> None:
    machine = managed_node.machine
    pause_repair(machine)
    machine.sh("mkdir /late; mv /opt /late; ln -s /data/opt /opt")
    try:
        assert "the link /opt leads nowhere" in words(managed_node.repair()["problems"])
        machine.sh("mv /late /data")
        assert managed_node.repair()["healthy"]
        assert machine.sh("readlink /opt") == "/data/opt"
    finally:
        machine.sh("mv /late /data || true; rm -r /opt; mv /data/opt /opt; rmdir /data")


def test_a_users_own_drop_ins_are_left_alone(managed_node: ManagedNode) -> None:
    machine = managed_node.machine
    for path, text in OWN_DROP_INS.items():
        machine.write(path, text)
    machine.sh("systemctl daemon-reload")
    files = fingerprint(machine)
    units = invocations(machine)
    assert managed_node.wait_for_reconcile()["healthy"] == 1
    assert invocations(machine) == units

    machine.sh("rm /etc/systemd/system/kubelet.service /opt/cni/bin/vlan")
    managed_node.wait_until_healthy()
    assert differences(files, fingerprint(machine)) & OWN_DROP_INS.keys() == set()
    assert "MINE=1" in machine.sh("systemctl show --property=Environment kubelet")


@pytest.mark.full
@pytest.mark.parametrize("flag", ["--healthz-port 0", "--config-dir=/root/mine"])
def test_a_kubelet_whose_health_port_was_moved_is_not_taken_for_hung(
    managed_node: ManagedNode, flag: str
) -> None:
    machine = managed_node.machine
    drop_in = "/etc/systemd/system/kubelet.service.d/95-health.conf"
    header = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n"
    machine.write("/root/mine/health.conf", header + "healthzPort: 10299\n")
    machine.write(drop_in, f'[Service]\nEnvironment="KUBELET_EXTRA_ARGS={flag}"\n')
    try:
        machine.sh("systemctl daemon-reload; systemctl restart kubelet")
        units = invocations(machine)
        # A younger kubelet is not asked at all.
        managed_node.wait_until("(( $(ps -o etimes= $(systemctl show -P MainPID kubelet)) > 21 ))")
        assert ":10248" not in machine.sh("ss -Hltn")
        assert managed_node.repair()["healthy"]
        assert invocations(machine) == units
    finally:
        machine.sh(f"rm {drop_in}; systemctl daemon-reload; systemctl restart kubelet")
