"""`upgrade` on the node: what it moves, what it keeps, and how it drains."""

import json
from collections.abc import Iterator

import pytest

from lab import addresses as at
from lab.host import wait_for
from lab.instance import Lab
from lab.machine import Machine
from support.assertions import assert_unchanged, booted_machine
from support.credential_clients import api_user
from support.driver import refusal
from support.joined import JoinedNode, slots_used
from support.upgrade import (
    NEW,
    NEW_LINE,
    OLD,
    SCRATCH,
    TIMEOUT,
    assert_in_service,
    bare_pod,
    deployment,
    failed_upgrade,
    go_back,
    is_cordoned,
    join_behind,
    kubelet_of,
    running_pods,
    upgrade,
    upgrade_command,
    wait_for_event,
    wait_until_drain_waits,
)

FOREIGN_PLUGIN = "/opt/cni/bin/cilium-cni"
KUBE_PROXY = ("--namespace=kube-system", "--selector=k8s-app=kube-proxy")

TIME_TO_PREPARE = "--timeout=40s"
"""The downloads and the first self-test count towards it, and the drain needs what is left."""


@pytest.fixture(scope="module")
def shared(lab: Lab) -> Iterator[JoinedNode]:
    with booted_machine(lab) as machine:
        yield join_behind(lab, machine, "ssm")


@pytest.fixture
def node(shared: JoinedNode) -> JoinedNode:
    shared.lab.kubectl("uncordon", shared.name)
    go_back(shared)
    return shared


def test_an_upgrade_evicts_workloads_and_keeps_all_else(lab: Lab, node: JoinedNode) -> None:
    machine = node.machine
    machine.write(FOREIGN_PLUGIN, "#!/bin/sh\n", 0o755)
    uid = node.node()["metadata"]["uid"]
    key = lab.aws.instance(node.name).public_key
    daemons = wait_for("kube-proxy", lambda: running_pods(node, *KUBE_PROXY), TIMEOUT)

    with deployment(node) as workload:
        [evicted] = workload.wait_for_pod()
        row = upgrade(machine)
        assert (row["name"], row["from"], row["to"]) == (node.name, OLD, NEW)
        assert row["result"] == "upgraded"
        assert kubelet_of(lab, node.name) == NEW
        assert not is_cordoned(node)
        assert lab.cluster.find("pod", evicted) is None
        workload.wait_for_pod()

    assert_in_service(node, NEW)
    assert running_pods(node, *KUBE_PROXY) == daemons
    assert machine.read(FOREIGN_PLUGIN) == "#!/bin/sh\n"
    assert (node.node()["metadata"]["uid"], lab.aws.instance(node.name).public_key) == (uid, key)
    assert api_user(machine) == f"system:node:{node.name}"
    assert slots_used(lab, node.config) == 1
    wait_for_event(node, "Upgraded", NEW)


@pytest.mark.full
def test_a_second_upgrade_changes_nothing(shared: JoinedNode) -> None:
    upgrade(shared.machine)
    with deployment(shared) as workload:
        pod = workload.wait_for_pod()
        for version in (NEW_LINE, NEW):
            with assert_unchanged(shared.machine):
                row = upgrade(shared.machine, version)
            assert (row["from"], row["to"], row["result"]) == (NEW, NEW, "unchanged")
        assert workload.wait_for_pod() == pod
    assert not is_cordoned(shared)


@pytest.mark.full
def test_a_downgrade_must_be_asked_for(shared: JoinedNode) -> None:
    upgrade(shared.machine)
    with assert_unchanged(shared.machine):
        assert "--allow-downgrade" in failed_upgrade(shared.machine, OLD)
    assert not is_cordoned(shared)

    assert upgrade(shared.machine, OLD, "--allow-downgrade")["result"] == "upgraded"
    assert_in_service(shared, OLD)


@pytest.mark.full
def test_a_drain_deletes_data_or_a_bare_pod_only_when_told_to(node: JoinedNode) -> None:
    data_flag = "--delete-emptydir-data"
    pods_flag = "--delete-unmanaged-pods"
    with deployment(node, volumes=SCRATCH) as workload, bare_pod(node) as bare:
        [scratch] = workload.wait_for_pod()
        before = running_pods(node)
        with assert_unchanged(node.machine):
            for flags, named in [
                ((), {scratch, data_flag, bare, pods_flag}),
                (("--dry-run",), {scratch, data_flag, bare, pods_flag}),
                ((data_flag,), {bare, pods_flag}),
                ((pods_flag,), {scratch, data_flag}),
            ]:
                message = failed_upgrade(node.machine, NEW_LINE, *flags)
                assert {w for w in (scratch, data_flag, bare, pods_flag) if w in message} == named
            for flags in ((), ("--dry-run",)):
                message = refusal(node.machine, "uninstall", "--drain", *flags)
                assert scratch in message
                assert bare in message
            plan = upgrade(node.machine, NEW_LINE, "--dry-run", data_flag, pods_flag)
        assert (plan["result"], plan["from"], plan["to"]) == ("planned", OLD, NEW)
        assert sorted(plan["evictions"]) == [f"default/{scratch}", f"default/{bare}"]
        assert "/usr/bin/kubelet" in [change["name"] for change in plan["changes"]]
        assert running_pods(node) == before
        assert not is_cordoned(node)

        assert upgrade(node.machine, NEW_LINE, data_flag, pods_flag)["result"] == "upgraded"
        assert not {scratch, bare} & running_pods(node).keys()


@pytest.mark.full
def test_a_drain_waits_uncordoned_until_every_budget_allows_it(node: JoinedNode) -> None:
    with deployment(node) as workload, deployment(node) as database:
        [pod] = workload.wait_for_pod()
        unprotected = database.wait_for_pod()
        workload.protect()
        with assert_unchanged(node.machine):
            for flag in (TIME_TO_PREPARE, "--dry-run"):
                message = failed_upgrade(node.machine, NEW_LINE, flag)
                assert pod in message
                assert f"budget {workload.name}" in message
        assert_in_service(node, OLD)

        with node.machine.spawn(*upgrade_command()) as patient:
            try:
                assert pod in wait_until_drain_waits(patient)
                assert not is_cordoned(node)
                assert database.wait_for_pod() == unprotected
                node.lab.kubectl("cordon", node.name)
                workload.release()
                stdout, stderr = patient.communicate(timeout=TIMEOUT)
            finally:
                patient.kill()
        assert patient.returncode == 0, stderr
        assert json.loads(stdout)["nodes"][0]["result"] == "upgraded"
        assert node.lab.cluster.find("pod", pod) is None
    assert is_cordoned(node), "the operator's cordon came during the wait"


@pytest.mark.full
def test_a_budget_that_runs_out_in_the_drain_spares_other_pods(node: JoinedNode) -> None:
    with deployment(node, replicas=2) as web, deployment(node) as database:
        unprotected = database.wait_for_pod()
        web.protect(healthy=2)
        assert f"budget {web.name}" in failed_upgrade(node.machine, NEW_LINE, TIME_TO_PREPARE)
        assert database.wait_for_pod() == unprotected
    assert_in_service(node, OLD)


@pytest.mark.full
def test_drift_that_cannot_be_repaired_does_not_fail_an_upgrade(node: JoinedNode) -> None:
    settings = "/etc/sysctl.d/99-nodeadm.conf"
    node.machine.sh(f"echo '# theirs' > /root/theirs; mount --bind -o ro /root/theirs {settings}")
    try:
        assert upgrade(node.machine)["result"] == "upgraded"
        assert not is_cordoned(node)
    finally:
        node.machine.run("umount", settings)
    node.machine.run("nodegraft", "repair")
    assert_in_service(node, NEW)


@pytest.mark.full
def test_an_upgrade_that_takes_up_another_applies_its_own_file(node: JoinedNode) -> None:
    node.edit(kubelet={"config": {"maxPods": 64}})
    # The daemon would take the interrupted upgrade up first.
    node.machine.run("systemctl", "stop", "nodegraft")
    with deployment(node) as workload:
        workload.wait_for_pod()
        workload.protect()
        with node.machine.spawn(*upgrade_command()) as first:
            wait_until_drain_waits(first)
            first.kill()
    assert upgrade(node.machine, NEW_LINE, "-c", node.config.path)["result"] == "upgraded"
    assert_in_service(node, NEW)
    assert node.kubelet_settings()["maxPods"] == 64


@pytest.mark.full
def test_an_operators_cordon_stays(lab: Lab, node: JoinedNode) -> None:
    lab.kubectl("cordon", node.name)
    assert upgrade(node.machine)["result"] == "upgraded"
    assert kubelet_of(lab, node.name) == NEW
    assert is_cordoned(node)


@pytest.mark.full
@pytest.mark.parametrize("skipped", ["pod-validation", "pod-validation,node-validation"])
def test_skipping_the_drain_leaves_pods_running(node: JoinedNode, skipped: str) -> None:
    with deployment(node) as workload:
        containers = workload.wait_for_pod()
        workload.protect()
        assert upgrade(node.machine, NEW_LINE, "--skip", skipped)["result"] == "upgraded"
        assert_in_service(node, NEW)
        assert workload.wait_for_pod() == containers


@pytest.mark.full
def test_new_settings_arrive_with_the_software(node: JoinedNode) -> None:
    node.edit(kubelet={"config": {"maxPods": 42}})
    assert upgrade(node.machine, NEW_LINE, "-c", node.config.path)["result"] == "upgraded"
    assert_in_service(node, NEW)
    assert node.kubelet_settings()["maxPods"] == 42


@pytest.mark.full
@pytest.mark.parametrize("source", ["distro", "docker"])
def test_a_containerd_from_a_package_stays(lab: Lab, machine: Machine, source: str) -> None:
    machine.run("nodegraft", "install", OLD, "--containerd-source", source)
    node = join_behind(lab, machine, containerd={"source": source})
    assert upgrade(machine)["result"] == "upgraded"
    assert_in_service(node, NEW)
    assert not machine.exists("/usr/local/bin/containerd")
    lab.cluster.run_pod(node.name, image=at.PRIVATE_IMAGE)
