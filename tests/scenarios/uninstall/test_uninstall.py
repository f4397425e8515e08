"""When `uninstall` refuses, whom it tells, and what the machine can do afterwards."""

import re
from collections.abc import Iterator
from contextlib import ExitStack

import pytest

from lab import addresses as at
from lab.cluster import Cluster
from lab.fleet import Fleet
from lab.host import CLUSTER_VERSION, wait_for
from lab.instance import Lab, erase
from lab.machine import USER, Machine
from support.assertions import (
    assert_unchanged,
    booted_machine,
    diagnosis_of,
    edit_config,
    fix_of,
    harmless_refusal,
)
from support.credential_clients import api_user
from support.driver import fingerprint, init, refusal
from support.joined import JoinedNode, join
from support.overlay_cluster import join_overlay
from support.uninstall import SKIP_CHECKS, processes, state, uninstall


@pytest.fixture(scope="module")
def busy(lab: Lab) -> Iterator[JoinedNode]:
    with booted_machine(lab, CLUSTER_VERSION) as machine:
        yield join(lab, machine, "ssm")


@pytest.fixture(scope="module")
def workload(lab: Lab, busy: JoinedNode) -> Iterator[str]:
    pod = busy.run_pod()
    yield pod
    lab.kubectl("delete", "pod", pod, "--force", "--ignore-not-found")


def harmless(joined: JoinedNode, *flags: str, user: str = "root") -> str:
    """The message of an `uninstall` that must leave the node and its workload as they are."""
    machine = joined.machine
    with assert_unchanged(machine):
        message = refusal(machine, "uninstall", *flags, user=user, timeout=300)
    assert state(machine) == "joined"
    assert "sleep" in processes(machine)
    return message


@pytest.mark.parametrize("flags", [(), ("--force",), ("--skip=node-validation",)], ids=str)
def test_a_workload_is_a_reason_to_refuse(
    lab: Lab, busy: JoinedNode, workload: str, flags: tuple[str, ...]
) -> None:
    message = harmless(busy, *flags)
    assert workload in diagnosis_of(message)
    assert "kube-proxy" not in message
    for option in ("--drain", "pod-validation"):
        assert option in fix_of(message)
    assert lab.aws.instance(busy.name).registered
    assert not busy.node()["spec"].get("unschedulable")


@pytest.mark.usefixtures("workload")
@pytest.mark.full
def test_a_silent_api_server_is_no_proof_that_nothing_runs(lab: Lab, busy: JoinedNode) -> None:
    lab.stop("api")
    try:
        assert "pod-validation" in fix_of(harmless(busy))
    finally:
        lab.start("api")
    assert lab.aws.instance(busy.name).registered


@pytest.mark.full
def test_a_budget_that_blocks_the_drain_keeps_the_node(
    lab: Lab, busy: JoinedNode, workload: str
) -> None:
    lab.kubectl("create", "pdb", workload, f"--selector=run={workload}", "--min-available=1")
    try:
        assert workload in diagnosis_of(
            harmless(busy, "--drain", "--delete-unmanaged-pods", "--timeout=8s")
        )
    finally:
        lab.kubectl("delete", "pdb", workload)
    assert lab.aws.instance(busy.name).registered
    assert not busy.node()["spec"].get("unschedulable")


@pytest.mark.usefixtures("workload")
def test_with_ssm_away_the_node_stays_whole(lab: Lab, busy: JoinedNode) -> None:
    with busy.machine.traffic.break_name(f"ssm.{at.REGION}.amazonaws.com", "refuse"):
        message = harmless(busy, SKIP_CHECKS)
    assert "SSM" in message
    assert "deregistration" in fix_of(message)
    assert lab.aws.instance(busy.name).registered
    assert api_user(busy.machine) == f"system:node:{busy.name}"


@pytest.mark.usefixtures("workload")
def test_only_root_may_uninstall(busy: JoinedNode) -> None:
    assert "sudo" in fix_of(harmless(busy, SKIP_CHECKS, user=USER))


@pytest.mark.usefixtures("workload")
def test_a_dry_run_only_lists_what_would_go(lab: Lab, busy: JoinedNode) -> None:
    with assert_unchanged(busy.machine):
        plan = busy.machine.run("nodegraft", "uninstall", SKIP_CHECKS, "--dry-run").stdout
    for name in ("/usr/bin/kubelet", "kubelet.service", "nodegraft.service"):
        assert name in plan
    assert state(busy.machine) == "joined"
    assert lab.aws.instance(busy.name).registered


@pytest.mark.full
@pytest.mark.preinstalled
def test_a_drained_node_leaves_ssm_and_the_overlay_and_says_how_to_delete_it(
    lab: Lab, new_machine: Fleet
) -> None:
    node = join_overlay(lab, new_machine(nat="easy"), "ssm")
    pod = node.pod_name
    assert node.name in lab.hub.peers()

    output = uninstall(node.machine, "--drain", "--delete-unmanaged-pods")

    assert lab.cluster.find("pod", pod) is None
    assert not lab.aws.instance(node.name).registered
    wait_for("the hub to forget it", lambda: node.name not in lab.hub.peers())
    assert node.name not in lab.hub.status()["connected"]
    assert lab.cluster.find("node", node.name)["spec"]["unschedulable"]
    command = re.search(r"kubectl (delete node \S+)", output)
    assert command, output
    assert "AWS bills" in output
    lab.kubectl(*command[1].split())
    assert lab.cluster.find("node", node.name) is None
    assert node.machine.traffic.metadata_packets() == 0


@pytest.mark.full
def test_with_the_checks_skipped_a_node_that_is_cut_off_can_leave(
    lab: Lab, new_machine: Fleet
) -> None:
    node = join_overlay(lab, new_machine(), "ssm")
    assert node.pod_name
    node.machine.run("ip", "route", "delete", "default")

    output = uninstall(node.machine, f"{SKIP_CHECKS},deregistration")

    assert "sleep" not in processes(node.machine)
    assert f"kubectl delete node {node.name}" in output
    assert lab.aws.instance(node.name).registered


@pytest.mark.full
def test_an_instance_that_ssm_has_forgotten_is_no_obstacle(lab: Lab, machine: Machine) -> None:
    joined = join(lab, machine, "ssm")
    lab.aws.deregister_instance(joined.name)
    assert f"kubectl delete node {joined.name}" in uninstall(machine)


@pytest.mark.preinstalled
def test_a_role_that_deregisters_by_tag_is_explained_and_an_instance_that_is_gone_needs_none(
    lab: Lab, machine: Machine
) -> None:
    joined = join(lab, machine, "ssm")
    client = machine.source_address
    wait_for("a heartbeat", lambda: lab.aws.calls("UpdateInstanceInformation", client=client))
    fault = lab.aws.add_fault("DeregisterManagedInstance", "deny", client=client, times=None)
    try:
        assert "EKSClusterARN" in refusal(machine, "uninstall")
        lab.aws.deregister_instance(joined.name)
        uninstall(machine)
    finally:
        lab.aws.remove_fault(fault)


def test_a_bare_machine_is_left_as_it_is(machine: Machine) -> None:
    theirs = ("/etc/kubernetes/admin.conf", "/var/lib/kubelet/pods/one/data", "/opt/cni/bin/bridge")
    for path in theirs:
        machine.write(path, "another installer's\n")
    before = fingerprint(machine, state=True)
    for flags in ((), ("--force",)):
        assert "kubectl" not in uninstall(machine, *flags)
        assert fingerprint(machine, state=True) == before


@pytest.fixture
def second_cluster(lab: Lab) -> Iterator[Cluster]:
    """Another control plane, with its own CA, in the same AWS account."""
    cluster = Cluster(lab.directory / "second-cluster", lab.cloud, "second", port_offset=8000)
    with ExitStack() as cleanup:
        cleanup.callback(erase, cluster.directory)
        cluster.create(lab.key_pair("internet-ca").certificate)
        cluster.start()
        lab.aws.put_cluster(
            cluster.name,
            endpoint=cluster.url(),
            ca_pem=cluster.ca.certificate.read_text(),
            version=CLUSTER_VERSION.rpartition(".")[0],
            service_cidr=str(at.SERVICES),
            remote_node_cidrs=[str(at.NODES)],
        )
        lab.aws.add_access_entry(cluster.name, lab.account.arns.role)
        yield cluster


@pytest.mark.preinstalled
@pytest.mark.full
def test_only_after_an_uninstall_does_a_machine_join_another_cluster(
    lab: Lab, machine: Machine, second_cluster: Cluster
) -> None:
    first = join(lab, machine, "ssm")
    edit_config(machine, f"name: {at.CLUSTER}\n", f"name: {second_cluster.name}\n")
    for flags in ((), ("--new-identity",)):
        message = harmless_refusal(machine, *flags)
        assert at.CLUSTER in diagnosis_of(message)
        assert "nodegraft uninstall" in fix_of(message)

    uninstall(machine)
    name = init(machine)["name"]

    assert name != first.name
    second_cluster.wait_until_ready("node", name)
    assert lab.cluster.find("node", name) is None
    assert machine.read("/etc/kubernetes/pki/ca.crt") == second_cluster.ca.certificate.read_text()
    wait_for("an account for pods", lambda: second_cluster.find("serviceaccount", "default"))
    second_cluster.run_pod(name, image=at.PRIVATE_IMAGE)
