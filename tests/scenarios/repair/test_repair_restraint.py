"""What the service reports and leaves: it obeys modes and pauses, and never fights."""

import time

import pytest

from support.consumers import epoch
from support.driver import differences, fingerprint, invocations, pause_repair
from support.tended import KUBECTL, Tended, names, words

OWN_DROP_INS = {
    "/etc/systemd/system/kubelet.service.d/90-mine.conf": "[Service]\nEnvironment=MINE=1\n",
    "/etc/systemd/system/containerd.service.d/90-mine.conf": "[Service]\nLimitNOFILE=4096\n",
    "/etc/kubernetes/kubelet/config.json.d/90-mine.conf": "{}\n",
    "/etc/sysctl.d/99-mine.conf": "net.ipv4.tcp_syncookies = 1\n",
    "/opt/cni/bin/mine": "#!/bin/sh\n",
}


def test_in_report_mode_drift_is_reported_and_stays(tended: Tended) -> None:
    machine = tended.machine
    tended.edit(repair={"mode": "report"})
    machine.sh(f"rm {KUBECTL}")

    tended.wait_for_condition("False", "Drift", KUBECTL)
    metrics, status = tended.wait_for_pass(), tended.status()
    assert not machine.exists(KUBECTL)
    assert (metrics["healthy"], metrics["drift"]) == (0, 1)
    assert (status["repair_mode"], names(status["drift"])) == ("report", {KUBECTL})

    assert names(tended.repair()["repaired"]) == {KUBECTL}
    tended.wait_for_condition("True", "Healthy")


def test_when_disabled_the_service_waits_for_the_mode_to_change(tended: Tended) -> None:
    machine = tended.machine
    machine.sh(f"systemctl stop nodegraft; rm {KUBECTL}")
    tended.edit(repair={"mode": "disabled"})
    machine.sh("systemctl start nodegraft")

    tended.wait_for_condition("Unknown", "RepairDisabled")
    status = tended.status()
    assert (status["repair_mode"], names(status["drift"])) == ("disabled", {KUBECTL})

    tended.edit(repair={"mode": "auto"})
    tended.wait_until(f"test -x {KUBECTL}")
    tended.wait_for_condition("True", "Healthy")


@pytest.mark.full
def test_a_pause_holds_across_a_reboot_until_it_is_ended(tended: Tended) -> None:
    machine, asked = tended.machine, time.time()
    machine.run("nodegraft", "repair", "--pause", "2h")
    until = tended.status()["paused_until"]
    assert asked - 1 <= epoch(until) - 7200 <= time.time() + 1
    machine.sh(f"rm {KUBECTL}")
    tended.wait_for_condition("False", "Drift", KUBECTL)

    machine.reboot()
    assert tended.wait_for_pass()["drift"] >= 1
    assert not machine.exists(KUBECTL)
    assert tended.status()["paused_until"] == until

    machine.run("nodegraft", "repair", "--resume")
    tended.wait_until(f"test -x {KUBECTL}")
    assert tended.status()["paused_until"] is None


@pytest.mark.full
def test_a_pause_runs_out(tended: Tended) -> None:
    asked = time.time()
    tended.machine.sh(f"nodegraft repair --pause 20s; rm {KUBECTL}")
    tended.wait_until(f"test -x {KUBECTL}")
    assert time.time() > asked + 19
    assert tended.status()["paused_until"] is None


def test_a_unit_that_was_stopped_during_a_pause_stays_stopped(tended: Tended) -> None:
    pause_repair(tended.machine)
    tended.machine.sh("systemctl stop kubelet")
    tended.wait_for_condition("False", "Drift", "kubelet")
    assert tended.machine.sh("systemctl show --value -p ActiveState kubelet") == "inactive"


def fight(tended: Tended) -> None:
    """Delete one file until the service gives way."""
    for _ in range(3):
        tended.machine.sh(f"rm {KUBECTL}")
        tended.wait_until(f"test -x {KUBECTL}")
    tended.machine.sh(f"rm {KUBECTL}")
    tended.wait_for_condition("False", "NeedsAttention", KUBECTL)


def test_a_repair_that_keeps_recurring_backs_off_and_is_reported(tended: Tended) -> None:
    machine = tended.machine
    fight(tended)
    machine.sh("rm /opt/cni/bin/vlan")
    tended.wait_until("test -x /opt/cni/bin/vlan")
    assert not machine.exists(KUBECTL)
    assert KUBECTL in words(tended.status()["problems"])
    assert tended.metrics()["problems"] == 1
    tended.wait_for_events("NeedsAttention", KUBECTL)

    assert names(tended.repair()["repaired"]) == {KUBECTL}
    for _ in range(2):
        machine.sh(f"rm {KUBECTL}")
        tended.wait_for_pass()
        assert machine.exists(KUBECTL)
    tended.wait_for_condition("True", "Healthy")
    assert len([each for each in tended.events("NeedsAttention") if KUBECTL in each]) == 1


@pytest.mark.full
def test_after_backing_off_the_service_tries_again(tended: Tended) -> None:
    started = time.time()
    fight(tended)
    tended.wait_until(f"test -x {KUBECTL}")
    assert time.time() > started + 60


def test_a_link_to_a_disk_that_is_late_is_not_replaced(tended: Tended) -> None:
    machine = tended.machine
    pause_repair(machine)
    machine.sh("mkdir /late; mv /opt /late; ln -s /data/opt /opt")
    try:
        assert "the link /opt leads nowhere" in words(tended.repair()["problems"])
        machine.sh("mv /late /data")
        assert tended.repair()["healthy"]
        assert machine.sh("readlink /opt") == "/data/opt"
    finally:
        machine.sh("mv /late /data || true; rm -r /opt; mv /data/opt /opt; rmdir /data")


def test_a_users_own_drop_ins_are_left_alone(tended: Tended) -> None:
    machine = tended.machine
    for path, text in OWN_DROP_INS.items():
        machine.write(path, text)
    machine.sh("systemctl daemon-reload")
    files, units = fingerprint(machine), invocations(machine)
    assert tended.wait_for_pass()["healthy"] == 1
    assert invocations(machine) == units

    machine.sh("rm /etc/systemd/system/kubelet.service /opt/cni/bin/vlan")
    tended.wait_until_healthy()
    assert differences(files, fingerprint(machine)) & OWN_DROP_INS.keys() == set()
    assert "MINE=1" in machine.sh("systemctl show --property=Environment kubelet")


@pytest.mark.full
@pytest.mark.parametrize("flag", ["--healthz-port 0", "--config-dir=/root/mine"])
def test_a_kubelet_whose_health_port_was_moved_is_not_taken_for_hung(
    tended: Tended, flag: str
) -> None:
    machine, drop_in = tended.machine, "/etc/systemd/system/kubelet.service.d/95-health.conf"
    header = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n"
    machine.write("/root/mine/health.conf", header + "healthzPort: 10299\n")
    machine.write(drop_in, f'[Service]\nEnvironment="KUBELET_EXTRA_ARGS={flag}"\n')
    try:
        machine.sh("systemctl daemon-reload; systemctl restart kubelet")
        units = invocations(machine)
        # A younger kubelet is not asked at all.
        tended.wait_until("(( $(ps -o etimes= $(systemctl show -P MainPID kubelet)) > 21 ))")
        assert ":10248" not in machine.sh("ss -Hltn")
        assert tended.repair()["healthy"]
        assert invocations(machine) == units
    finally:
        machine.sh(f"rm {drop_in}; systemctl daemon-reload; systemctl restart kubelet")
