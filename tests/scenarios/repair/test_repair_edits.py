"""Edits to the configuration are input: the daemon applies them, and never reverts one."""

import pytest

from lab import addresses as at
from support.driver import SAVED_CONFIG, differences, init, invocations
from support.joined import JoinedNode
from support.node import KUBECTL, ManagedNode, words

CONTAINERD_CONFIG = "/etc/containerd/config.toml"
FRAGMENT = "/etc/containerd/config.d/50-mine.toml"
KUBELET_ENVIRONMENT = "/etc/eks/kubelet/environment"
KUBELET_DROP_IN = "/etc/kubernetes/kubelet/config.json.d/00-nodeadm.conf"


def wait_for_max_pods(managed_node: ManagedNode, count: int) -> None:
    managed_node.wait(
        f"{count} pods", lambda: managed_node.node()["status"]["capacity"]["pods"] == str(count)
    )


@pytest.mark.full
def test_edits_are_applied(managed_node: ManagedNode) -> None:
    machine = managed_node.machine
    with managed_node.pod_undisturbed():
        units = invocations(machine)
        managed_node.edit(kubelet={"config": {"maxPods": 42}}, node={"zone": "rack-b"})
        text = machine.read(SAVED_CONFIG)
        wait_for_max_pods(managed_node, 42)
        assert managed_node.node()["metadata"]["labels"]["topology.kubernetes.io/zone"] == "rack-b"
        assert differences(units, invocations(machine)) == {"kubelet"}

        machine.write(FRAGMENT, '[debug]\nlevel = "warn"\n')
        managed_node.wait_until(f"grep -q warn {CONTAINERD_CONFIG}")
        managed_node.wait_for_reconcile()
        assert differences(units, invocations(machine)) == {"kubelet", "containerd"}

    machine.sh(f"rm {FRAGMENT} {SAVED_CONFIG}")
    managed_node.wait_until(f"test -f {SAVED_CONFIG} && ! grep -q warn {CONTAINERD_CONFIG}")
    assert machine.read(SAVED_CONFIG) == text
    assert machine.sh(f"stat -c %a {SAVED_CONFIG}") == "600"


@pytest.mark.full
def test_many_edits_in_a_row_are_not_taken_for_a_fight(managed_node: ManagedNode) -> None:
    for count in range(50, 55):
        managed_node.edit(kubelet={"config": {"maxPods": count}})
        managed_node.wait_for_reconcile()
        assert str(count) in managed_node.machine.read(KUBELET_DROP_IN)


@pytest.mark.full
def test_while_an_edit_is_invalid_the_last_good_settings_hold(managed_node: ManagedNode) -> None:
    machine = managed_node.machine
    managed_node.edit(kubelet={"config": {"maxPods": 43}})
    wait_for_max_pods(managed_node, 43)
    good = machine.read(KUBELET_DROP_IN)

    managed_node.edit(kubelet={"confg": {"maxPods": 44}})
    invalid = machine.read(SAVED_CONFIG)
    managed_node.wait_for_condition("False", "NeedsAttention", "confg")
    assert "confg" in words(managed_node.status()["problems"])

    machine.sh(f"systemctl restart nodegraft; rm {KUBELET_DROP_IN}")
    managed_node.wait_until(f"test -f {KUBELET_DROP_IN}")
    assert not managed_node.repair()["healthy"]
    assert (machine.read(KUBELET_DROP_IN), machine.read(SAVED_CONFIG)) == (good, invalid)

    managed_node.edit(kubelet={"config": {"maxPods": 44}})
    wait_for_max_pods(managed_node, 44)
    managed_node.wait_for_condition("True", "Healthy")


@pytest.mark.full
@pytest.mark.parametrize(
    ("path", "text", "mention"),
    [
        (SAVED_CONFIG, "", SAVED_CONFIG),
        (FRAGMENT, "[debug\n", FRAGMENT),
        (FRAGMENT, 'oom_score = "high"\n', "containerd"),
    ],
    ids=["emptied", "not-toml", "refused-by-containerd"],
)
def test_a_mistake_is_reported_and_stops_no_other_repair(
    managed_node: ManagedNode, path: str, text: str, mention: str
) -> None:
    machine = managed_node.machine
    units = invocations(machine)
    settings = machine.read(CONTAINERD_CONFIG)
    try:
        machine.write(path, text, 0o600)
        machine.sh(f"rm {KUBECTL}")
        managed_node.wait_for_condition("False", "NeedsAttention", mention)
        managed_node.wait_until(f"test -x {KUBECTL}")
        assert (machine.read(path), machine.read(CONTAINERD_CONFIG)) == (text, settings)
        assert invocations(machine) == units
    finally:
        machine.sh(f"rm -f {FRAGMENT}")


@pytest.mark.full
def test_an_edit_that_kubelet_dies_of_is_taken_back_once(managed_node: ManagedNode) -> None:
    machine = managed_node.machine
    good = machine.read(KUBELET_ENVIRONMENT)
    with managed_node.pod_undisturbed():
        managed_node.edit(kubelet={"flags": ["--no-such-flag=1"]})
        edited = machine.read(SAVED_CONFIG)
        assert "no-such-flag" in managed_node.wait_for_condition(
            "False", "NeedsAttention", "taken back"
        )
        units = invocations(machine)
        assert managed_node.wait_for_reconcile()["problems"] == 1
    assert (machine.read(KUBELET_ENVIRONMENT), machine.read(SAVED_CONFIG)) == (good, edited)
    assert invocations(machine) == units


def test_an_edit_cannot_move_the_node_to_another_cluster(managed_node: ManagedNode) -> None:
    units = invocations(managed_node.machine)
    moved = managed_node.config.text.replace(f"name: {at.CLUSTER}\n", "name: other\n")
    managed_node.machine.write(SAVED_CONFIG, moved, 0o600)
    managed_node.wait_for_condition("False", "NeedsAttention", "cluster")
    assert invocations(managed_node.machine) == units
    assert managed_node.status()["node"] == "Ready"


@pytest.mark.parametrize(
    "blocks",
    [
        pytest.param({"kubelet": {"config": {"cgroupDriver": "cgroupfs"}}}, marks=pytest.mark.full),
        pytest.param(
            {"kubelet": {"flags": ["--root-dir=/var/lib/elsewhere"]}}, marks=pytest.mark.full
        ),
        pytest.param(
            {"containerd": {"config": 'root = "/var/lib/elsewhere"\n'}}, marks=pytest.mark.full
        ),
        {"kubelet": {"flags": ["--node-ip=10.64.99.1"]}},
        {"overlay": {"hub": "hub.lab.test:443"}},
    ],
    ids=["cgroup-driver", "kubelet-root", "containerd-root", "node-ip", "overlay"],
)
def test_an_edit_that_needs_a_drain_is_reported_and_left(
    managed_node: ManagedNode, blocks: dict[str, object]
) -> None:
    machine = managed_node.machine
    units = invocations(machine)
    managed_node.edit(**blocks)
    edited = machine.read(SAVED_CONFIG)

    assert managed_node.wait_for_reconcile()["problems"] == 1
    managed_node.wait_for_condition("False", "NeedsAttention")
    advice = words(managed_node.repair()["problems"])
    assert "drain" in advice.lower()
    assert "nodegraft init" in advice
    assert (invocations(machine), machine.read(SAVED_CONFIG)) == (units, edited)


@pytest.mark.full
def test_init_applies_an_edit_that_needed_a_drain(managed_node: ManagedNode) -> None:
    managed_node.edit(kubelet={"config": {"topologyManagerPolicy": "best-effort"}})
    assert managed_node.wait_for_reconcile()["problems"] == 1
    summary = init(managed_node.machine, config=None)
    managed_node.wait_for_condition("True", "Healthy")
    joined = JoinedNode(managed_node.lab, managed_node.machine, managed_node.config, summary)
    assert joined.kubelet_settings()["topologyManagerPolicy"] == "best-effort"
    init(managed_node.machine)
