"""One node with four GPUs, from its join to its uninstall. The tests run in order."""

import json
from collections.abc import Iterator

import pytest

from lab import gpu
from lab.assets.nvidia import HOLD_BUILD, LIBRARIES, VERSION
from lab.instance import Lab
from support.assertions import booted_machine
from support.driver import init, init_command
from support.gpu_node import (
    FLAG,
    cards_of,
    configure,
    gpu_labels,
    gpu_pod,
    nvidia_packages,
    offered,
    outlive_a_reboot,
    seen_by,
    wait_for_offer,
)
from support.node import ManagedNode, names, words
from support.uninstall import SKIP_CHECKS, uninstall

CARDS = [gpu.L4] * 4


@pytest.fixture(scope="module")
def node(lab: Lab) -> Iterator[ManagedNode]:
    with booted_machine(lab) as machine:
        cards = gpu.fit(machine, CARDS, nouveau=True)
        cards[0].bridge_to(cards[3])
        cards[1].bridge_to(cards[2])
        yield ManagedNode(lab, machine, machine.name, configure(lab, machine))


def test_one_flag_ends_in_four_gpus_and_the_build_holds_nothing_up(node: ManagedNode) -> None:
    machine = node.machine
    machine.write(HOLD_BUILD, "")
    with machine.spawn(*init_command(FLAG)) as command:
        try:
            node.wait("the Node", lambda: node.node() or command.poll() is not None)
            assert command.poll() is None
            node.lab.cluster.wait_until_ready("node", node.name)
            assert (command.poll(), offered(node)) == (None, (0, 0))
        finally:
            machine.run("rm", HOLD_BUILD)
            _, log = command.communicate(timeout=300)
            print(log)
    assert command.returncode == 0
    assert log.index("https://www.nvidia.com/") < log.index("/usr/bin/kubelet")
    assert offered(node) == (4, 4)
    assert gpu_labels(node) == {
        "manufacturer": "NVIDIA",
        "model": "NVIDIA-L4",
        "count": "4",
        "memory-mib": "23034",
        "driver-version": VERSION,
    }
    assert nvidia_packages(machine)["nvidia-kernel-open-dkms"] == VERSION
    assert init(machine, "--dry-run", config=None) == {"changes": []}


def test_status_lists_the_gpus(node: ManagedNode) -> None:
    node.wait_until_healthy()
    uuids = [gpu.Card(node.machine, index).uuid for index in range(4)]
    assert [each["uuid"] for each in node.status()["gpus"]] == uuids
    assert {"address", "model", "memory_mib", "fault"} < set(node.status()["gpus"][0])
    assert node.machine.sh("nodegraft status").count("NVIDIA L4") == 4


def test_a_pod_sees_its_own_gpus_and_no_others(node: ManagedNode) -> None:
    with gpu_pod(node, 2) as one, gpu_pod(node, 2) as other, gpu_pod(node, 0) as third:
        first = cards_of(node, one)
        second = cards_of(node, other)
        assert (len(first), len(second), len(first | second)) == (2, 2, 4)
        assert {"/dev/nvidia0", "/dev/nvidia3"} in (first, second)
        assert seen_by(node, third) == set()
        assert seen_by(node, one, f"/{LIBRARIES}/libnvidia*")


def test_a_reload_of_systemd_takes_no_gpu_from_a_running_pod(node: ManagedNode) -> None:
    with gpu_pod(node, 1) as pod:
        (card,) = cards_of(node, pod)
        status = node.lab.cluster.find("pod", pod)["status"]["containerStatuses"][0]
        scope = f"cri-containerd-{status['containerID'].rpartition('/')[2]}.scope"
        # A reload rebuilds a container's device rules from what systemd itself was told.
        node.machine.sh("systemctl daemon-reload")
        assert "/dev/char/195:" in node.machine.sh(f"systemctl show -p DeviceAllow {scope}")
        assert cards_of(node, pod) == {card}


def test_the_nvidia_handler_runs_pods_that_name_it(node: ManagedNode) -> None:
    kind = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass"}
    manifest = json.dumps({**kind, "metadata": {"name": node.name}, "handler": "nvidia"})
    node.lab.kubectl("create", "--validate=false", "-f", "-", stdin=manifest)
    log = f"{gpu.FAULTS}/runtime.log"
    assert not node.machine.exists(log)
    with gpu_pod(node, 1, runtimeClassName=node.name) as pod:
        assert len(cards_of(node, pod)) == 1
    assert "create" in node.machine.read(log)


def test_neither_a_restart_of_kubelet_nor_a_reboot_fails_a_pod(node: ManagedNode) -> None:
    with gpu_pod(node, 2) as pod:
        cards = cards_of(node, pod)
        node.machine.run("systemctl", "restart", "kubelet")
        with gpu_pod(node, 1) as later:
            assert not cards_of(node, later) & cards
        outlive_a_reboot(node, pod)
        assert cards_of(node, pod) == cards


@pytest.mark.full
def test_a_card_in_mig_mode_is_not_offered_whole(node: ManagedNode) -> None:
    card = gpu.Card(node.machine, 0)
    card.set_mig_mode(is_on=True)
    node.machine.run("systemctl", "restart", "nodegraft-gpu")
    wait_for_offer(node, 4, 3)
    assert "MIG mode is on" in words(node.status()["problems"])
    card.set_mig_mode(is_on=False)
    node.machine.run("systemctl", "restart", "nodegraft-gpu")
    wait_for_offer(node, 4, 4)


@pytest.mark.full
def test_a_failed_card_takes_out_only_itself(node: ManagedNode) -> None:
    first, second, third, fourth = (gpu.Card(node.machine, index) for index in range(4))
    first.report_xid(31)
    node.wait("the application's Xid to be read", lambda: not first.has_unread_xid())
    second.report_xid(48)
    wait_for_offer(node, 4, 3)
    node.wait_for_events("NeedsAttention", second.uuid)
    assert "Xid 48" in words(node.status()["problems"])

    third.fall_off_the_bus()
    node.machine.run("systemctl", "restart", "nodegraft-gpu")
    wait_for_offer(node, 4, 2)
    with gpu_pod(node, 2) as pod:
        assert cards_of(node, pod) == {first.node, fourth.node}
    assert gpu_labels(node)["count"] == "4"


def test_uninstall_takes_the_driver_along(node: ManagedNode) -> None:
    machine = node.machine
    assert "blacklist nouveau" in machine.read(f"{gpu.STATE}/initramfs")
    uninstall(machine, SKIP_CHECKS)
    assert nvidia_packages(machine) == {}
    assert machine.sh("find /etc /run/cdi -name '*nodegraft*' -o -name '*nvidia*'") == ""
    assert "nouveau" not in machine.read(f"{gpu.STATE}/initramfs")
    assert "nvidia-driver" in names(init(machine, FLAG, "--dry-run")["changes"])
