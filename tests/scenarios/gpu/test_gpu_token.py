"""GPUs on a node that has joined with a bootstrap token, whose kubelet has no token to wait for."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

import pytest

from lab import gpu
from lab.instance import Lab
from lab.pki import KeyPair
from support.assertions import booted_machine
from support.driver import init
from support.gpu_node import FLAG, cards_of, gpu_pod, outlive_a_reboot
from support.node import ManagedNode
from support.upgrade import wait_for_lease

pytestmark = pytest.mark.full
CURRENT = "/var/lib/kubelet/pki/kubelet-client-current.pem"
INVENTORY = "/run/nodegraft-gpu/inventory.json"


@pytest.fixture(scope="module")
def node(lab: Lab) -> Iterator[ManagedNode]:
    with booted_machine(lab) as machine:
        # A kubelet that has just started still counts the cards of pods that are gone.
        gpu.fit(machine, [gpu.L4] * 3)
        config = lab.config(machine, "token")
        yield ManagedNode(lab, machine, init(machine, FLAG)["name"], config)


def test_a_reboot_of_a_token_node_fails_no_gpu_pod(node: ManagedNode) -> None:
    with gpu_pod(node, 2) as pod:
        cards = cards_of(node, pod)
        outlive_a_reboot(node, pod)
        assert cards_of(node, pod) == cards


def test_a_token_nodes_kubelet_waits_for_the_gpu_plugin(node: ManagedNode) -> None:
    machine = node.machine
    machine.run("nodegraft", "repair", "--pause", "1h")
    machine.run("systemctl", "stop", "kubelet")
    node.wait_until(f"grep -qi waiting {INVENTORY}")
    machine.run("systemctl", "kill", "--signal=STOP", "nodegraft-gpu")
    try:
        machine.run("systemctl", "start", "kubelet")
        # The command ends at once unless it waits.
        node.wait_until("[ $(ps -o etimes= -p $(pgrep -of '^/usr/bin/nodegraft token')) -ge 3 ]")
    finally:
        machine.run("systemctl", "kill", "--signal=CONT", "nodegraft-gpu")
        machine.run("nodegraft", "repair", "--resume")
    with gpu_pod(node, 1) as pod:
        assert len(cards_of(node, pod)) == 1


def test_a_gpu_nodes_certificate_is_renewed_under_a_running_kubelet(
    lab: Lab, node: ManagedNode
) -> None:
    machine = node.machine
    worn = KeyPair(node.machine.directory / "worn")
    machine.run("systemctl", "stop", "nodegraft")
    ends = datetime.now(UTC) + timedelta(seconds=45)
    worn.create(f"CN=system:node:{node.name},O=system:nodes", lab.cluster.ca, until=ends)
    pem = worn.certificate.read_text() + worn.key.read_text()
    machine.write(machine.sh(f"readlink -f {CURRENT}"), pem, 0o600)
    machine.run("systemctl", "restart", "kubelet")
    wait_for_lease(lab, node.name, datetime.now(UTC).timestamp())
    kubelet = machine.sh("pidof kubelet")
    assert machine.read(CURRENT) == pem

    machine.run("systemctl", "start", "nodegraft")
    node.wait("a new certificate", lambda: machine.read(CURRENT) != pem)
    wait_for_lease(lab, node.name, ends.timestamp() + 1)
    assert machine.sh("pidof kubelet") == kubelet
    node.wait_until_healthy()
