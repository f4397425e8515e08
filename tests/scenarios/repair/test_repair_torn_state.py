"""Torn state files are set aside where that harms no pod, and reported where it would."""

import pytest

from support.node import ManagedNode, words

KUBELET = "/var/lib/kubelet"
CHECKPOINTS = ("cpu_manager_state", "memory_manager_state")
DATABASE = "/var/lib/containerd/io.containerd.metadata.v1.bolt/meta.db"


def test_kubelet_comes_back_and_its_pod_runs_on(managed_node: ManagedNode) -> None:
    machine = managed_node.machine
    torn = [f"{KUBELET}/{name}" for name in (*CHECKPOINTS, "pki/kubelet-server-current.pem")]
    with managed_node.pod_undisturbed():
        machine.sh(f"for file in {' '.join(torn)}; do echo '{{' > $file; done")
        machine.sh("systemctl kill --kill-whom=main --signal=KILL kubelet")
        managed_node.wait_until(" && ".join(f"test -e {path}.torn" for path in torn))
        managed_node.wait_until_healthy()
    assert machine.read(f"{torn[0]}.torn") == "{\n"


@pytest.mark.full
def test_what_running_pods_depend_on_is_left_until_none_runs(managed_node: ManagedNode) -> None:
    machine = managed_node.machine
    claims = f"{KUBELET}/dra_manager_state"
    managed_node.lab.cluster.run_pod(managed_node.name)
    machine.sh(f"echo '{{' > {claims}; systemctl kill --kill-whom=main --signal=KILL kubelet")

    def quoted() -> bool:
        problems = words(managed_node.status()["problems"])
        return "keeps recurring" in problems and "kubelet.service has exited" in problems

    managed_node.wait("kubelet's own error beside the backoff", quoted)
    assert machine.read(claims) == "{\n"

    sizes = [f"{KUBELET}/{name}_pods_state" for name in ("allocated", "actuated")]
    machine.run("truncate", "--size=0", *sizes)
    machine.reboot()
    managed_node.wait_until(" && ".join(f"test -e {path}.torn" for path in (claims, *sizes)))
    managed_node.wait_until_healthy()


@pytest.mark.full
def test_containerds_database_is_left_under_pods_and_set_aside_after_a_boot(
    managed_node: ManagedNode,
) -> None:
    machine = managed_node.machine
    managed_node.lab.cluster.run_pod(managed_node.name)
    tear = f"rm {DATABASE}; head -c 65536 /dev/zero > {DATABASE}"
    machine.sh(f"{tear}; systemctl kill --kill-whom=main --signal=KILL containerd")
    managed_node.wait(
        "containerd's own error",
        lambda: "invalid database" in words(managed_node.status()["problems"]),
    )
    assert machine.sh("find /var/lib/containerd -maxdepth 1 -name '*.torn'") == ""

    machine.reboot()
    managed_node.wait_until_healthy()
    assert len(machine.sh("find /var/lib/containerd -maxdepth 1 -name '*.torn'").split()) == 2
    managed_node.lab.cluster.run_pod(managed_node.name)


def test_only_a_torn_result_of_the_cni_is_removed(managed_node: ManagedNode) -> None:
    machine = managed_node.machine
    torn, whole = (f"/var/lib/cni/results/lab-{number}-eth0" for number in range(2))
    machine.write(torn, "")
    machine.write(whole, "{}")
    machine.run("touch", "--date=1 hour ago", torn, whole)
    managed_node.repair()
    assert [machine.exists(path) for path in (torn, whole)] == [False, True]


@pytest.mark.full
def test_the_snapshotters_database_is_set_aside_though_containerd_starts(
    managed_node: ManagedNode,
) -> None:
    machine = managed_node.machine
    snapshots = "/var/lib/containerd/io.containerd.snapshotter.v1.overlayfs"
    count = f"find /var/lib/containerd -maxdepth 1 -path '{snapshots}*.torn' | wc -l"
    before = int(machine.sh(count))
    machine.sh(f"rm {snapshots}/metadata.db; head -c 65536 /dev/zero > {snapshots}/metadata.db")
    machine.reboot()
    managed_node.wait_until(f"test $({count}) = {before + 1}")
    managed_node.wait_until_healthy()
    managed_node.lab.cluster.run_pod(managed_node.name)
