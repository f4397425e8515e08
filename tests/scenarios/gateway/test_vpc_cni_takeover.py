"""Another CNI meets a node of the built-in pod network."""

from ipaddress import IPv4Network

import pytest

from lab.nodeconfig import NodeConfig
from support.node import ManagedNode, words
from support.other_cni import LABEL, OURS, THEIRS, conflist, labels
from support.overlay_cluster import OverlayCluster, OverlayNode


@pytest.fixture
def node(sites: OverlayCluster) -> OverlayNode:
    return sites("hard")[0]


def test_the_label_keeps_a_cnis_daemonset_off(node: OverlayNode) -> None:
    assert labels(node)[LABEL] == "builtin"
    elsewhere = node.lab.cluster.find("nodes", f"--selector={LABEL} notin (builtin)")["items"]
    assert [each["metadata"]["name"] for each in elsewhere] == ["cloud"]


@pytest.mark.parametrize("renames", [True, False], ids=["by-renaming", "by-sorting-first"])
def test_a_cni_that_takes_over_is_reported_and_not_fought(node: OverlayNode, renames: bool) -> None:
    machine = node.machine
    managed_node = ManagedNode(node.lab, machine, node.name, NodeConfig(""))
    theirs, text = THEIRS if renames else "/etc/cni/net.d/00-other.conflist", machine.read(OURS)
    machine.write(theirs, conflist(IPv4Network("10.250.0.0/24")))
    if renames:
        # A reconcile that began before their file was there would put ours back, once.
        machine.run("flock", "/run/nodegraft/converge.lock", "mv", OURS, f"{OURS}.cilium_bak")
    files = machine.sh("cd /etc/cni/net.d; md5sum *")
    try:
        managed_node.wait_for_condition("False", "NeedsAttention")
        for report in (managed_node.status(), managed_node.repair()):
            assert any(LABEL in each["fix"] for each in report["problems"]), report
            assert theirs.rpartition("/")[2] in words(report["problems"])
        assert machine.sh("cd /etc/cni/net.d; md5sum *") == files
    finally:
        machine.run("rm", theirs)
    managed_node.wait_for_condition("True", "Healthy")
    assert machine.read(OURS) == text
    machine.run("rm", "-f", f"{OURS}.cilium_bak")
