"""A node with the lab's GPUs, and pods that ask for them."""

import json
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lab import addresses as at
from lab import gpu
from lab.instance import Lab
from lab.machine import Machine
from lab.nodeconfig import NodeConfig
from support.driver import init_command
from support.node import DAY, ManagedNode

FLAG = "--install-nvidia-drivers"
RESOURCE = "nvidia.com/gpu"
CONTROL_NODES = {"/dev/nvidiactl", "/dev/nvidia-uvm"}


def configure(lab: Lab, machine: Machine, extra: str = "") -> NodeConfig:
    anchor = lab.account.arns.trust_anchor
    certificate = lab.aws.issue_certificate(anchor, machine.name, valid_until=365 * DAY)
    return lab.config(machine, "iam-ra", extra=extra, certificate=certificate)


def join_with(
    lab: Lab, machine: Machine, devices: Sequence[int], **fitting: bool
) -> tuple[ManagedNode, str]:
    """The node, and what `init` logged."""
    gpu.fit(machine, devices, **fitting)
    node = ManagedNode(lab, machine, machine.name, configure(lab, machine))
    return node, machine.run(*init_command(FLAG)).stderr


def offered(node: ManagedNode) -> tuple[int, int]:
    """Capacity and allocatable."""
    status = node.node()["status"]
    return int(status["capacity"].get(RESOURCE, 0)), int(status["allocatable"].get(RESOURCE, 0))


def wait_for_offer(node: ManagedNode, capacity: int, allocatable: int) -> None:
    wanted = (capacity, allocatable)
    node.wait(f"{allocatable} of {capacity} GPUs", lambda: offered(node) == wanted)


def gpu_labels(node: ManagedNode) -> dict[str, str]:
    prefix = "nodegraft.io/accelerator-"
    labels = node.node()["metadata"]["labels"]
    return {key.removeprefix(prefix): labels[key] for key in labels if key.startswith(prefix)}


def nvidia_packages(machine: Machine) -> dict[str, str]:
    """Versions by name."""
    listing = machine.sh(r"dpkg-query --show --showformat='${Package} ${Version}\n'")
    lines = (line.split() for line in listing.splitlines() if "nvidia" in line)
    return {name: version.removesuffix("-1") for name, version in lines}


@contextmanager
def gpu_pod(node: ManagedNode, count: int, **more: Any) -> Iterator[str]:
    """A Ready pod with this many GPUs."""
    name = f"gpu-{secrets.token_hex(4)}"
    container = {
        "name": "main",
        "image": at.BUSYBOX_IMAGE,
        "command": ["sleep", "infinity"],
        "resources": {"limits": {RESOURCE: count}},
    }
    spec = {
        "nodeSelector": {"kubernetes.io/hostname": node.name},
        "containers": [container],
        "terminationGracePeriodSeconds": 0,
        **more,
    }
    manifest = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
    node.lab.kubectl("create", "--validate=false", "-f", "-", stdin=json.dumps(manifest))
    try:
        node.lab.cluster.wait_until_ready("pod", name)
        yield name
    finally:
        node.lab.kubectl("delete", "pod", name, check=False)


def seen_by(node: ManagedNode, pod: str, pattern: str = "/dev/nvidia*") -> set[str]:
    ask = ("exec", pod, "--", "sh", "-c", f"echo {pattern}")
    answer = node.wait("the pod's answer", lambda: node.lab.kubectl(*ask, check=False).stdout)
    return set(answer.split()) - {pattern}


def cards_of(node: ManagedNode, pod: str) -> set[str]:
    seen = seen_by(node, pod)
    assert seen >= CONTROL_NODES
    return seen - CONTROL_NODES


def outlive_a_reboot(node: ManagedNode, pod: str) -> None:
    def restarted() -> bool:
        status = node.lab.cluster.find("pod", pod)["status"]
        assert status["phase"] != "Failed", status
        return any(each["restartCount"] and each["ready"] for each in status["containerStatuses"])

    node.machine.boot()
    node.wait("the pod to run again", restarted)
