"""A newer kernel is installed on a node, which a workstation then reboots through the cluster."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import images
import pytest
from candidate import Candidate, candidate, is_ready, serve_binary
from kernels import newer_kernel
from vm import TIMEOUT

from lab import addresses as at
from lab.host import ENVIRONMENT
from lab.instance import Lab
from lab.product import product_binary

PACKAGES = "/var/tmp/kernel"


@pytest.fixture(scope="module")
def node(lab: Lab, image: Path) -> Iterator[Candidate]:
    if images.GIVEN or image != images.debian("debian-13"):
        pytest.skip("the newer kernel is for the lab's Debian 13")
    files = {f"{PACKAGES}/{each.name}": each.read_bytes() for each in newer_kernel()}
    with candidate(lab, image, files=files) as made:
        serve_binary(made.vm)
        made.vm.boot()
        yield made


def from_workstation(lab: Lab, *arguments: str) -> list[str]:
    kubeconfig = f"--kubeconfig={lab.cluster.kubeconfig}"
    return lab.cloud.command(product_binary(), *arguments, kubeconfig, "-o", "json")


def row_of(lab: Lab, name: str) -> Any:
    command = from_workstation(lab, "nodes", f"--selector=kubernetes.io/hostname={name}")
    listed = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)
    assert listed.stdout, listed.stderr
    (row,) = json.loads(listed.stdout)["nodes"]
    return row


def reasons_to_reboot(node: Candidate) -> str:
    state = json.loads(node.nodes()[0]["metadata"]["annotations"]["nodegraft.io/state"])
    return "\n".join(state.get("rebootNeeded", []))


@contextmanager
def workload(lab: Lab) -> Iterator[None]:
    """A Deployment of one pod, which ends as soon as it is told to."""
    idle = ("sh", "-c", "trap exit TERM; sleep infinity & wait")
    lab.kubectl("create", "deployment", "shop", f"--image={at.BUSYBOX_IMAGE}", "--", *idle)
    try:
        yield
    finally:
        lab.kubectl("delete", "deployment", "shop")


def ready_pods(lab: Lab) -> list[str]:
    pods = (lab.cluster.find("pods", "--selector=app=shop") or {}).get("items", [])
    return [each["metadata"]["name"] for each in pods if is_ready(each)]


def test_a_node_is_drained_and_comes_back_with_the_new_kernel(lab: Lab, node: Candidate) -> None:
    vm = node.vm
    name = node.wait_until_ready()["metadata"]["name"]
    vm.wait_for("a healthy row", lambda: row_of(lab, name)["healthy"], pause=5)
    assert row_of(lab, name)["reboot_needed"] is False
    old = vm.sh("uname -r")

    with workload(lab):
        before = vm.wait_for("a pod", lambda: ready_pods(lab))
        vm.sh(f"DEBIAN_FRONTEND=noninteractive apt-get -qqy install {PACKAGES}/*.deb")
        new = vm.sh("readlink /vmlinuz").removeprefix("boot/vmlinuz-")
        assert new != old
        # Not every kernel package leaves this flag, so the kernel alone must tell.
        vm.run("rm", "--force", "/run/reboot-required")
        vm.wait_for("the kernel to be named", lambda: new in reasons_to_reboot(node))
        assert row_of(lab, name)["reboot_needed"] is True

        command = from_workstation(lab, "reboot", f"--node={name}", f"--timeout={TIMEOUT}s")
        with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE) as reboot:
            try:
                vm.wait_for("a cordon", lambda: node.nodes()[0]["spec"].get("unschedulable"), 0.5)
                vm.reset()
                assert node.nodes()[0]["spec"]["unschedulable"]
                assert not any(lab.cluster.find("pod", each) for each in before)
                printed, _ = reboot.communicate(timeout=TIMEOUT)
            finally:
                reboot.kill()
        (outcome,) = json.loads(printed)["nodes"]
        assert (outcome["result"], reboot.returncode) == ("rebooted", 0), outcome

        after = node.wait_until_ready_again()
        assert vm.sh("uname -r") == after["status"]["nodeInfo"]["kernelVersion"] == new
        assert not after["spec"].get("unschedulable")
        assert row_of(lab, name)["reboot_needed"] is False
        vm.wait_for("the pod's successor", lambda: ready_pods(lab))
    node.wait_until_healthy()
    vm.wait_for("a healthy row", lambda: row_of(lab, name)["healthy"], pause=5)
    assert node.planned_changes() == []
    print(f"{old} -> {new}")
