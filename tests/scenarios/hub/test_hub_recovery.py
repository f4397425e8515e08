"""What hubs put back after a loss, and do under an earlier manifest, in a lab of its own."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from ipaddress import ip_address, ip_network
from pathlib import Path
from typing import Any

import pytest

from lab.fleet import Fleet
from lab.host import wait_for
from lab.hub import FIRST_MANIFEST, STATE_DIRECTORY, HubSettings
from lab.instance import Lab
from support.driver import repair_paused
from support.enrolment import CsrClient, answer_to
from support.fake_peer import enrol_fake_peer
from support.node import outage
from support.overlay_cluster import UNIT, OverlayCluster, OverlayNode, private_lab
from support.streams import control_plane, conversation, transfer
from support.upgrade import status_of, wait_until_healthy

KINDS = ("overlaypeers", "overlayclaims", "overlaypools")
OWN = "--namespace=nodegraft-system"
SECRET = (OWN, "secret", "nodegraft-overlay-ca")
BACKUP = (OWN, "configmap", "nodegraft-overlay-backup")
APPLY_MANIFEST = "nodegraft hub manifest | kubectl apply -f -"
SETTINGS = HubSettings(pods="10.160.0.0/21")
ROOM = 8


@pytest.fixture(scope="module")
def lab() -> Iterator[Lab]:
    with private_lab("recovery", SETTINGS) as lab:
        yield lab


@pytest.fixture(autouse=True)
def fresh_backup(lab: Lab) -> None:
    """A loss also undoes the deletions of the minute before it, such as an earlier test's."""
    with outage(lab, "hub"):
        lab.kubectl("delete", *BACKUP, "--ignore-not-found")
        lab.hub.machine.sh(f"rm -f {STATE_DIRECTORY}/records.json")


@pytest.fixture
def cleanup() -> Iterator[ExitStack]:
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def enrolled(lab: Lab, cleanup: ExitStack) -> Callable[[], CsrClient]:
    def enrol() -> CsrClient:
        csr_client = CsrClient()
        cleanup.callback(lab.hub.forget, csr_client.name)
        assert csr_client.enrol(lab).chain
        return csr_client

    return enrol


def delete_definitions(lab: Lab) -> None:
    lab.kubectl("delete", "crd", *(f"{kind}.nodegraft.io" for kind in KINDS))


def wait_for_peers(lab: Lab, expected: dict[str, Any]) -> None:
    wait_for("the records as they were", lambda: lab.hub.peers() == expected)


def wait_for_backup(lab: Lab) -> None:
    """`hub allow` writes the ConfigMap before it returns."""
    wait_for("the ConfigMap", lambda: lab.cluster.find(*BACKUP))
    lab.hub.run("allow", lab.hub.name)


def take_all_free_cidrs(lab: Lab, cleanup: ExitStack) -> set[str]:
    clients = [CsrClient() for _ in range(ROOM)]
    cleanup.callback(lab.hub.forget, *(each.name for each in clients))
    denials = [each.enrol(lab).denial for each in clients]
    assert "full" in denials[-1]
    peers = lab.hub.peers()
    return {peers[each.name]["pod_range"] for each in clients if each.name in peers}


@pytest.mark.full
def test_a_loss_of_the_custom_resources_is_only_an_outage(
    lab: Lab, mesh: OverlayCluster, enrolled: Callable[[], CsrClient], cleanup: ExitStack
) -> None:
    first, other = mesh("easy", "easy/2")
    absent, revoked = enrolled(), enrolled()
    lab.hub.run("revoke", revoked.name)
    first.wait_for_path(other, "direct")
    before, log = lab.hub.peers(), first.machine.journal(UNIT)

    with conversation(first.pod, other.pod) as talk:
        delete_definitions(lab)
        early = revoked.file(lab)
        wait_for("the hub to notice", lambda: "cannot follow" in lab.hub.journal())
        assert APPLY_MANIFEST in lab.hub.checks()["rbac"]["fix"]
        talk.goes_on()
        transfer(control_plane(lab), first.host)
        lab.hub.apply_manifest()
        wait_for_peers(lab, before)

    assert "revoked" in answer_to(lab, early).denial
    assert first.machine.journal(UNIT) == log, "the node has noticed nothing"
    taken = take_all_free_cidrs(lab, cleanup)
    assert len(taken) == ROOM - 4
    assert taken.isdisjoint(each["pod_range"] for each in before.values())
    assert absent.enrol(lab).address == before[absent.name]["address"]
    assert lab.hub.checks()["records"]["result"] == "pass"


@pytest.mark.full
@pytest.mark.parametrize("copy", ["disk", "configmap"])
def test_either_copy_serves_a_hub_that_was_stopped_during_the_loss(
    lab: Lab, enrolled: Callable[[], CsrClient], copy: str
) -> None:
    enrolled()
    revoked = enrolled()
    lab.hub.run("revoke", revoked.name)
    before = lab.hub.peers()
    wait_for_backup(lab)
    with outage(lab, "hub"):
        lab.kubectl("delete", ",".join(KINDS), "--all")
        if copy == "disk":
            lab.kubectl("delete", *BACKUP)
        else:
            lab.hub.machine.sh(f"rm {STATE_DIRECTORY}/*")
        assert lab.hub.checks()["records"]["result"] == "fail"
    assert lab.hub.peers() == before
    assert "revoked" in revoked.enrol(lab).denial


@pytest.mark.full
def test_one_deleted_record_stays_deleted_and_all_of_them_come_back(
    lab: Lab, enrolled: Callable[[], CsrClient], cleanup: ExitStack
) -> None:
    kept = enrolled()
    before = lab.hub.peers()
    lab.kubectl("delete", "overlaypeers", "--all")
    wait_for("the records", lambda: before.items() <= lab.hub.peers().items())

    fake_peer = enrol_fake_peer(lab, cleanup)
    with fake_peer.attached() as line:
        lab.kubectl("delete", "overlaypeer", fake_peer.name)
        line.wait_until_closed()
    assert fake_peer.name not in lab.hub.peers()

    lab.kubectl("delete", "overlayclaims", "--all")
    assert before[kept.name]["pod_range"] not in take_all_free_cidrs(lab, cleanup)


@pytest.mark.full
def test_the_ca_secret_is_put_back(lab: Lab, enrolled: Callable[[], CsrClient]) -> None:
    before, csr_client = lab.cluster.find(*SECRET)["data"], enrolled()
    ca = csr_client.enrol(lab).chain[-1]
    assert lab.hub.checks()["ca-secret"]["result"] == "pass"

    lab.kubectl("delete", *SECRET)
    assert wait_for("the Secret", lambda: lab.cluster.find(*SECRET))["data"] == before
    assert "put it back" in lab.hub.checks()["ca-secret"]["detail"]

    with outage(lab, "hub"):
        lab.kubectl("delete", *SECRET)
        check = lab.hub.checks()["ca-secret"]
        assert check["result"] == "fail"
        assert "is missing" in check["detail"]
    assert lab.cluster.find(*SECRET)["data"] == before
    assert csr_client.enrol(lab).chain[-1] == ca


@pytest.mark.full
def test_with_the_first_releases_manifest_a_hub_does_all_that_it_did(
    lab: Lab, mesh: OverlayCluster, enrolled: Callable[[], CsrClient], cleanup: ExitStack
) -> None:
    cleanup.callback(lab.hub.apply_manifest)
    with outage(lab, "hub"):
        lab.hub.apply(FIRST_MANIFEST.read_text())
        lab.kubectl("delete", *BACKUP, "--ignore-not-found")
    check = lab.hub.checks()["rbac"]
    assert "delete nodes" in check["detail"]
    assert APPLY_MANIFEST in check["fix"]
    assert APPLY_MANIFEST in lab.hub.journal()

    node, relayed = mesh("easy", "no-udp")
    node.wait_for_path(relayed, "relay")
    transfer(control_plane(lab), relayed.host)
    revoked = enrolled()
    lab.hub.run("revoke", revoked.name)
    before = lab.hub.peers()
    delete_definitions(lab)
    lab.hub.apply(FIRST_MANIFEST.read_text())
    wait_for_peers(lab, before)

    lab.cluster.apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": revoked.name}})
    lab.hub.apply_manifest()
    wait_for("the new permission's use", lambda: lab.cluster.find("node", revoked.name) is None)
    assert lab.hub.checks()["rbac"]["result"] == "pass"


@pytest.mark.full
def test_a_machine_that_is_switched_off_through_the_loss_of_the_whole_manifest_keeps_its_addresses(
    lab: Lab, mesh: OverlayCluster, cleanup: ExitStack
) -> None:
    node, other = mesh("easy", "easy/2")
    before, keys = lab.hub.peers(), node.machine.read("/var/lib/nodegraft/overlay.json")
    node.machine.power_off()
    try:
        lab.kubectl("delete", "-f", "-", stdin=lab.hub.run("manifest"))
        lab.hub.apply_manifest()
        lab.hub.stop()
        lab.hub.start()
        assert before[node.name]["pod_range"] not in take_all_free_cidrs(lab, cleanup)
    finally:
        node.machine.boot()
    wait_until_healthy(node.machine)
    assert lab.hub.peers()[node.name] == before[node.name]
    assert node.machine.read("/var/lib/nodegraft/overlay.json") == keys
    node.wait_for_path(other, "direct")


@pytest.mark.full
def test_a_replica_with_an_old_backup_undoes_no_revocation(
    lab: Lab, enrolled: Callable[[], CsrClient], cleanup: ExitStack
) -> None:
    revoked = enrolled()
    stale = lab.add_hub()
    cleanup.callback(lab.hub.forget, stale.name)
    cleanup.callback(lab.remove_hub, stale)
    stale.stop()
    late = enrolled()
    lab.hub.run("revoke", revoked.name)
    before = lab.hub.peers()
    lab.hub.stop()
    lab.kubectl("delete", ",".join(KINDS), "--all")
    lab.kubectl("delete", *BACKUP)

    stale.start()
    assert late.name not in stale.peers()
    wait_for("the stale replica's backup", lambda: lab.cluster.find(*BACKUP))
    stale.stop()
    lab.hub.start()
    assert lab.hub.peers() == before

    stale.start()
    lab.kubectl("delete", ",".join(KINDS), "--all")
    wait_for_peers(lab, before)


@pytest.mark.full
def test_a_replica_with_no_backup_that_starts_first_erases_nothing(
    lab: Lab, enrolled: Callable[[], CsrClient], cleanup: ExitStack
) -> None:
    enrolled()
    revoked = enrolled()
    lab.hub.run("revoke", revoked.name)
    before = lab.hub.peers()
    with outage(lab, "hub"):
        lab.kubectl("delete", ",".join(KINDS), "--all")
        lab.kubectl("delete", *BACKUP, "--ignore-not-found")
        empty = lab.add_hub()
        cleanup.callback(lab.hub.forget, empty.name)
        cleanup.callback(lab.remove_hub, empty)
        wait_for("the empty replica's backup", lambda: lab.cluster.find(*BACKUP))
        assert lab.hub.checks()["records"]["result"] == "fail"
    assert before.items() <= lab.hub.peers().items()
    assert "revoked" in revoked.enrol(lab).denial
    assert lab.hub.checks()["records"]["result"] == "pass"


def copy_etcd(lab: Lab, source: Path, target: Path) -> None:
    lab.cluster.kill()
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(source, target)
    lab.cluster.start()


def owners_of_claims(lab: Lab) -> set[str]:
    return {each["spec"]["owner"] for each in lab.cluster.find("overlayclaims")["items"]}


@pytest.mark.full
@pytest.mark.parametrize("hub", ["running", "stopped"])
def test_an_etcd_restore_undoes_no_revocation_and_frees_no_cidr(
    lab: Lab, enrolled: Callable[[], CsrClient], tmp_path: Path, hub: str
) -> None:
    data, snapshot = lab.cluster.directory / "etcd", tmp_path / "etcd"
    revoked = enrolled()
    copy_etcd(lab, data, snapshot)
    late, late_and_revoked = enrolled(), enrolled()
    for each in (revoked, late_and_revoked):
        lab.hub.run("revoke", each.name)
    assert "revoked" in late_and_revoked.enrol(lab).denial
    before = lab.hub.peers()

    with outage(lab, "hub") if hub == "stopped" else ExitStack():
        copy_etcd(lab, snapshot, data)
    shutil.rmtree(snapshot)
    wait_for_peers(lab, before)
    assert "revoked" in revoked.enrol(lab).denial
    assert {late.name, late_and_revoked.name} <= owners_of_claims(lab)
    assert lab.hub.checks()["records"]["result"] == "pass"


@pytest.mark.full
def test_an_old_tombstone_spares_the_node_of_a_replacement(
    lab: Lab, enrolled: Callable[[], CsrClient], cleanup: ExitStack
) -> None:
    name, machine = enrolled().name, lab.hub.machine
    lab.hub.run("revoke", name)
    with outage(lab, "hub"):
        machine.sh(f"cp {STATE_DIRECTORY}/records.json /root/old.json")
        lab.hub.run("allow", name)
    lab.cluster.apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}})
    cleanup.callback(lab.kubectl, "delete", "node", name, "--ignore-not-found")
    assert CsrClient(name).enrol(lab).chain
    with outage(lab, "hub"):
        lab.kubectl("delete", ",".join(KINDS), "--all")
        lab.kubectl("delete", *BACKUP, "--ignore-not-found")
        machine.sh(f"mv /root/old.json {STATE_DIRECTORY}/records.json")
    wait_for("the hub's warning", lambda: f"says that {name} is revoked" in lab.hub.journal())
    assert lab.cluster.find("node", name)


@pytest.mark.full
def test_a_pools_limit_holds_through_a_loss(lab: Lab, cleanup: ExitStack) -> None:
    allocation = {
        "capacity": {"cpuMillis": 2000},
        "pool": {"name": "p", "limits": {"cpuMillis": 3000}},
    }
    first, second = CsrClient(allocation=allocation), CsrClient(allocation=allocation)
    cleanup.callback(lab.hub.forget, first.name, second.name)
    assert first.enrol(lab).chain
    delete_definitions(lab)
    lab.hub.apply_manifest()
    assert "is full" in second.enrol(lab).denial


@pytest.mark.full
def test_remove_reports_lost_records_and_a_revocation_with_no_hub_running_holds(
    lab: Lab, enrolled: Callable[[], CsrClient]
) -> None:
    name, machine = enrolled().name, lab.hub.machine
    machine.write("/root/admin", lab.cluster.kubeconfig_for("operator", "system:masters"), 0o600)
    remove = ("remove", "--node", name, "--kubeconfig=/root/admin")
    wait_for_backup(lab)
    with outage(lab, "hub"):
        lab.kubectl("delete", "overlaypeers", "--all")
        result = machine.run("nodegraft", *remove, check=False)
        assert result.returncode == 1
        assert "records are lost" in result.stderr
    with outage(lab, "hub"):
        machine.run("nodegraft", *remove)
        lab.kubectl("delete", "overlaypeers", "--all")
    assert lab.hub.peers()[name]["state"] == "revoked"


def pod_status(node: OverlayNode) -> Any:
    return node.lab.cluster.find("pod", node.pod_name)["status"]


@pytest.mark.full
def test_pods_are_recreated_before_their_node_takes_a_new_cidr(
    lab: Lab, cleanup: ExitStack
) -> None:
    (node,) = OverlayCluster(Fleet(lab, cleanup))("none")
    machine, old, new = node.machine, node.pod.address, ip_network("10.161.0.0/21")
    lease = f"/run/nodegraft-ipam/nodegraft/{old}"

    # A pod that is outside the pod CIDR, as an earlier release left them, is drift.
    with repair_paused(machine):
        machine.sh(f"mv {lease} {lease.replace(old, '10.162.0.2')}")
        assert "all pods" in json.dumps(status_of(machine)["drift"])
    wait_for("a new sandbox", lambda: pod_status(node)["containerStatuses"][0]["restartCount"], 90)
    wait_until_healthy(machine)

    def restart_hub(settings: HubSettings) -> None:
        with outage(lab, "hub"):
            lab.hub.configure(settings)

    cleanup.callback(restart_hub, SETTINGS)
    with repair_paused(machine):
        restart_hub(replace(SETTINGS, pods=str(new)))
        lab.kubectl("delete", "overlaypeer", node.name)
        wait_for("the pod to move", lambda: ip_address(pod_status(node)["podIP"]) in new, 120)
    wait_until_healthy(machine)
    log = machine.journal("nodegraft")
    assert log.rindex("recreating 1 pods") < log.rindex(
        "update file /var/lib/nodegraft/overlay.json"
    )
    lab.cluster.wait_until_ready("pod", node.pod_name)
    transfer(control_plane(lab), node.inside(node.pod_name))


@pytest.mark.full
def test_a_hub_takes_nothing_from_an_earlier_cluster_and_keeps_the_ca_that_it_displaces() -> None:
    with private_lab("reset", SETTINGS) as lab:
        machine, csr_client = lab.hub.machine, CsrClient()
        assert csr_client.enrol(lab).chain
        old_secret = lab.cluster.find(*SECRET)["data"]
        old_uid = lab.cluster.find("namespace", "kube-system")["metadata"]["uid"]
        with outage(lab, "hub"):
            lab.cluster.kill()
            shutil.rmtree(lab.cluster.directory / "etcd")
            lab.cluster.start()
            lab.hub.apply_manifest()
        assert list(lab.hub.peers()) == [lab.hub.name]
        assert lab.cluster.find(*SECRET)["data"] != old_secret
        assert old_uid in machine.read(f"{STATE_DIRECTORY}/ca.json.nodegraft-kept-1")
