"""What `status` and `repair` print, and their exit codes."""

import json
import time

import pytest
import yaml

from lab.host import CLUSTER_VERSION
from lab.instance import Lab
from lab.machine import USER, Machine
from lab.nodeconfig import CERTIFICATE_PATH, KEY_PATH
from support.credential_clients import epoch
from support.driver import fingerprint, invocations, pause_repair, refusal
from support.node import DAY, KUBECTL, ManagedNode, beside_coredns, names, outage, report_of, words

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


def test_a_healthy_node_in_each_format(managed_node: ManagedNode) -> None:
    status = managed_node.status()
    assert managed_node.repair() == status
    assert (
        yaml.safe_load(managed_node.machine.sh("nodegraft status -o yaml")).keys() == status.keys()
    )
    table = managed_node.machine.sh("nodegraft status")
    assert all(word in table for word in (managed_node.name, CLUSTER_VERSION, "Ready"))

    assert epoch(status.pop("credentials_until")) > time.time()
    assert beside_coredns(status.pop("warnings")) == []
    assert status == {
        "name": managed_node.name,
        "kubernetes": CLUSTER_VERSION,
        "state": "joined",
        "healthy": True,
        "node": "Ready",
        "repair_mode": "auto",
        "paused_until": None,
        **{each: [] for each in ("gpus", "repaired", "drift", "problems")},
    }


def test_status_and_a_dry_run_list_the_drift_that_repair_then_removes(
    managed_node: ManagedNode,
) -> None:
    machine = managed_node.machine
    pause_repair(machine)
    machine.sh(f"rm {KUBECTL}; sysctl {SYSCTL}=0; echo >> /var/lib/kubelet/kubeconfig")
    before = fingerprint(machine, state=True), invocations(machine)

    status = managed_node.status()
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

    repaired = managed_node.repair()
    assert (repaired["healthy"], repaired["drift"]) == (True, [])
    assert repaired["repaired"] == status["drift"]
    assert repaired["paused_until"] == status["paused_until"]
    assert json.loads(machine.sh("nodegraft repair --dry-run -o json")) == {"changes": []}
    managed_node.wait_for_events("Repaired", KUBECTL, SYSCTL)


def test_a_repair_that_fails_says_why_and_does_the_rest(managed_node: ManagedNode) -> None:
    machine = managed_node.machine
    pause_repair(machine)
    machine.sh(f"rm /opt/cni/bin/vlan {KUBECTL}; mount -o bind,ro /opt/cni/bin /opt/cni/bin")
    try:
        report = managed_node.repair()
    finally:
        machine.sh("umount /opt/cni/bin")
    assert not report["healthy"]
    assert names(report["repaired"]) == {KUBECTL}
    assert "read-only" in words(report["problems"]).lower()


@pytest.mark.full
def test_a_missing_node_and_an_api_server_that_is_away(lab: Lab, managed_node: ManagedNode) -> None:
    pause_repair(managed_node.machine)
    lab.kubectl("delete", "node", managed_node.name)
    status = managed_node.status()
    assert (status["node"], status["healthy"]) == ("Missing", False)
    managed_node.repair()
    lab.cluster.wait_until_ready("node", managed_node.name)

    with outage(lab, "api"):
        status = managed_node.status()
    assert (status["node"], status["drift"]) == (None, [])
    assert "cannot ask the cluster" in words(status["problems"])


@pytest.mark.full
def test_a_hung_kubelet_is_not_healthy(managed_node: ManagedNode) -> None:
    machine = managed_node.machine
    pause_repair(machine)
    machine.sh("systemctl kill --kill-whom=main --signal=STOP kubelet")
    try:
        managed_node.wait(
            "kubelet to be listed", lambda: "kubelet" in str(managed_node.status()["drift"])
        )
    finally:
        machine.sh("systemctl kill --kill-whom=main --signal=CONT kubelet")


def test_status_notices_that_the_daemon_is_off(managed_node: ManagedNode) -> None:
    managed_node.machine.sh("systemctl disable --now nodegraft")
    assert names(managed_node.status()["drift"]) == {"nodegraft.service"}
    assert managed_node.repair()["healthy"]
    managed_node.machine.sh("systemctl is-active nodegraft; systemctl is-enabled nodegraft")


@pytest.mark.full
def test_a_certificate_is_warned_of_thirty_days_ahead(lab: Lab, managed_node: ManagedNode) -> None:
    machine = managed_node.machine

    def install_certificate(days: int) -> None:
        anchor = lab.account.arns.trust_anchor
        end = time.time() + days * DAY
        certificate = lab.aws.issue_certificate(anchor, machine.name, valid_until=days * DAY)
        machine.write(KEY_PATH, certificate.key_pem, 0o600)
        machine.write(CERTIFICATE_PATH, certificate.certificate_pem)
        assert (
            abs(managed_node.wait_for_reconcile()["certificate_expiry_timestamp_seconds"] - end)
            < 3600
        )

    install_certificate(31)
    assert beside_coredns(managed_node.status()["warnings"]) == []
    assert managed_node.events("CertificateExpiring") == []

    install_certificate(29)
    status = managed_node.status()
    assert status["healthy"]
    assert CERTIFICATE_PATH in words(status["warnings"])
    managed_node.wait_for_condition("True", "Healthy", "certificate")
    managed_node.wait_for_events("CertificateExpiring", "certificate")
    managed_node.wait_for_reconcile()
    assert len(managed_node.events("CertificateExpiring")) == 1

    install_certificate(365)
    managed_node.wait(
        "the warning to go", lambda: "certificate" not in managed_node.condition()["message"]
    )


@pytest.mark.parametrize("verb", ["status", "repair", "debug"])
def test_they_need_root(shared_node: ManagedNode, verb: str) -> None:
    assert "root" in refusal(shared_node.machine, verb, user=USER)


@pytest.mark.parametrize(
    "flags", ["--pause", "--pause soon", "--pause 1h --resume", "--pause 1h --dry-run"]
)
def test_wrong_usage_pauses_nothing(shared_node: ManagedNode, flags: str) -> None:
    result = shared_node.machine.run("nodegraft", "repair", *flags.split(), check=False)
    assert result.returncode == 2
    assert shared_node.status()["paused_until"] is None
