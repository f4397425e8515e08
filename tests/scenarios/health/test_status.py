"""What `status` and `repair` print, and their exit codes."""

import json
import time

import pytest
import yaml

from lab.host import CLUSTER_VERSION
from lab.instance import Lab
from lab.machine import USER, Machine
from lab.nodeconfig import CERTIFICATE_PATH, KEY_PATH
from support.consumers import epoch
from support.driver import fingerprint, invocations, pause_repair, refusal
from support.tended import DAY, KUBECTL, Tended, names, outage, report_of, words

SYSCTL = "net.ipv4.ip_forward"


def test_a_machine_that_has_not_joined(machine: Machine) -> None:
    files = fingerprint(machine, state=True)
    status = report_of(machine, "status")
    assert (status["state"], status["healthy"]) == ("absent", False)
    assert [status[each] for each in ("name", "kubernetes", "node")] == [None] * 3
    assert machine.run("nodegraft", "repair", check=False).returncode == 1
    assert fingerprint(machine, state=True) == files

    machine.run("nodegraft", "install", "1.34")
    status = report_of(machine, "status")
    assert (status["state"], status["healthy"]) == ("installed", False)
    assert status["kubernetes"] == CLUSTER_VERSION


def test_a_healthy_node_in_each_format(tended: Tended) -> None:
    status = tended.status()
    assert tended.repair() == status
    assert yaml.safe_load(tended.machine.sh("nodegraft status -o yaml")).keys() == status.keys()
    table = tended.machine.sh("nodegraft status")
    assert all(word in table for word in (tended.name, CLUSTER_VERSION, "Ready"))

    assert epoch(status.pop("credentials_until")) > time.time()
    assert status == {
        "name": tended.name,
        "kubernetes": CLUSTER_VERSION,
        "state": "joined",
        "healthy": True,
        "node": "Ready",
        "repair_mode": "auto",
        "paused_until": None,
        **{each: [] for each in ("gpus", "repaired", "drift", "problems", "warnings")},
    }


def test_status_and_a_dry_run_list_the_drift_that_repair_then_removes(tended: Tended) -> None:
    machine = tended.machine
    pause_repair(machine)
    machine.sh(f"rm {KUBECTL}; sysctl {SYSCTL}=0; echo >> /var/lib/kubelet/kubeconfig")
    before = fingerprint(machine, state=True), invocations(machine)

    status = tended.status()
    table = machine.run("nodegraft", "status", check=False)
    plan = json.loads(machine.sh("nodegraft repair --dry-run -o json"))

    assert (fingerprint(machine, state=True), invocations(machine)) == before
    assert (status["healthy"], status["repaired"], table.returncode) == (False, [], 1)
    assert plan == {"changes": status["drift"]}
    fields = ("action", "kind", "name", "restarts")
    assert {tuple(change[each] for each in fields) for change in status["drift"]} == {
        ("create", "file", KUBECTL, None),
        ("update", "sysctl", SYSCTL, None),
        ("update", "file", "/var/lib/kubelet/kubeconfig", "kubelet.service"),
        ("restart", "unit", "kubelet.service", None),
    }
    assert all(name in table.stdout for name in names(status["drift"]))

    repaired = tended.repair()
    assert (repaired["healthy"], repaired["drift"]) == (True, [])
    assert repaired["repaired"] == status["drift"]
    assert repaired["paused_until"] == status["paused_until"]
    assert json.loads(machine.sh("nodegraft repair --dry-run -o json")) == {"changes": []}
    tended.wait_for_events("Repaired", KUBECTL, SYSCTL)


def test_a_repair_that_fails_says_why_and_does_the_rest(tended: Tended) -> None:
    machine = tended.machine
    pause_repair(machine)
    machine.sh(f"rm /opt/cni/bin/vlan {KUBECTL}; mount -o bind,ro /opt/cni/bin /opt/cni/bin")
    try:
        report = tended.repair()
    finally:
        machine.sh("umount /opt/cni/bin")
    assert not report["healthy"]
    assert names(report["repaired"]) == {KUBECTL}
    assert "read-only" in words(report["problems"]).lower()


@pytest.mark.full
def test_a_missing_node_and_an_api_server_that_is_away(lab: Lab, tended: Tended) -> None:
    pause_repair(tended.machine)
    lab.kubectl("delete", "node", tended.name)
    status = tended.status()
    assert (status["node"], status["healthy"]) == ("Missing", False)
    tended.repair()
    lab.cluster.wait_until_ready("node", tended.name)

    with outage(lab, "api"):
        status = tended.status()
    assert (status["node"], status["drift"]) == (None, [])
    assert "cannot ask the cluster" in words(status["problems"])


@pytest.mark.full
def test_a_hung_kubelet_is_not_healthy(tended: Tended) -> None:
    machine = tended.machine
    pause_repair(machine)
    machine.sh("systemctl kill --kill-whom=main --signal=STOP kubelet")
    try:
        tended.wait("kubelet to be listed", lambda: "kubelet" in str(tended.status()["drift"]))
    finally:
        machine.sh("systemctl kill --kill-whom=main --signal=CONT kubelet")


def test_status_notices_that_the_service_is_off(tended: Tended) -> None:
    tended.machine.sh("systemctl disable --now nodegraft")
    assert names(tended.status()["drift"]) == {"nodegraft.service"}
    assert tended.repair()["healthy"]
    tended.machine.sh("systemctl is-active nodegraft; systemctl is-enabled nodegraft")


def test_a_certificate_is_warned_of_thirty_days_ahead(lab: Lab, tended: Tended) -> None:
    machine = tended.machine

    def install_certificate(days: int) -> None:
        anchor, end = lab.account.arns.trust_anchor, time.time() + days * DAY
        certificate = lab.aws.issue_certificate(anchor, machine.name, valid_until=days * DAY)
        machine.write(KEY_PATH, certificate.key_pem, 0o600)
        machine.write(CERTIFICATE_PATH, certificate.certificate_pem)
        assert abs(tended.wait_for_pass()["certificate_expiry_timestamp_seconds"] - end) < 3600

    install_certificate(31)
    assert tended.status()["warnings"] == []
    assert tended.events("CertificateExpiring") == []

    install_certificate(29)
    status = tended.status()
    assert status["healthy"]
    assert CERTIFICATE_PATH in words(status["warnings"])
    tended.wait_for_condition("True", "Healthy", "certificate")
    tended.wait_for_events("CertificateExpiring", "certificate")
    tended.wait_for_pass()
    assert len(tended.events("CertificateExpiring")) == 1

    install_certificate(365)
    tended.wait("the warning to go", lambda: "certificate" not in tended.condition()["message"])


@pytest.mark.parametrize("verb", ["status", "repair", "debug"])
def test_they_need_root(long_tended: Tended, verb: str) -> None:
    assert "root" in refusal(long_tended.machine, verb, user=USER)


@pytest.mark.parametrize(
    "flags", ["--pause", "--pause soon", "--pause 1h --resume", "--pause 1h --dry-run"]
)
def test_wrong_usage_pauses_nothing(long_tended: Tended, flags: str) -> None:
    result = long_tended.machine.run("nodegraft", "repair", *flags.split(), check=False)
    assert result.returncode == 2
    assert long_tended.status()["paused_until"] is None
