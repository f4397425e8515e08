"""Choosing, keeping, holding and watching NVIDIA's driver."""

import platform

import pytest

from lab import addresses as at
from lab import gpu
from lab.assets.nvidia import CUDA_PATH, HOLD_BUILD, LATER, OLDER, VERSION
from lab.instance import Lab
from lab.machine import Machine
from support.assertions import harmless_refusal
from support.driver import SAVED_CONFIG, init, init_command, refusal
from support.gpu_node import (
    FLAG,
    cards_of,
    configure,
    gpu_labels,
    gpu_pod,
    join_with,
    nvidia_packages,
    offered,
    wait_for_offer,
)
from support.joined import spec
from support.node import ManagedNode, words
from support.uninstall import SKIP_CHECKS, uninstall

KERNEL = platform.release()
RIVAL = "/var/lib/kubelet/device-plugins/nvidia-gpu.sock"
SECURE_BOOT = "/sys/firmware/efi/efivars/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c"


def install_by_hand(machine: Machine, version: str) -> None:
    names = ("nvidia-kernel-open-dkms", "nvidia-driver-cuda", "libnvidia-ml1")
    wanted = " ".join(f"{name}={version}-1" for name in names)
    machine.sh("apt-get -qq update")
    machine.sh(f"apt-get -qqy --allow-downgrades install linux-headers-{KERNEL} {wanted}")


@pytest.mark.parametrize(
    ("cards", "reason"),
    [([], "no NVIDIA GPU"), ([gpu.K80], "Kepler"), ([gpu.P4, gpu.B200], "proprietary")],
    ids=["none", "too-old", "mixed"],
)
def test_gpus_that_cannot_be_served_are_refused_before_anything_happens(
    lab: Lab, unjoined: Machine, cards: list[int], reason: str
) -> None:
    gpu.fit(unjoined, cards)
    config = lab.config(unjoined, "ssm")
    assert reason in harmless_refusal(unjoined, FLAG)
    assert config.activation
    assert lab.aws.instances(config.activation.id) == []


def test_secure_boot_is_refused_until_it_trusts_the_gpu_modules_key(
    lab: Lab, unjoined: Machine
) -> None:
    gpu.fit(unjoined, [gpu.L4])
    lab.config(unjoined, "iam-ra")
    unjoined.sh("mount -t tmpfs firmware /sys/firmware")
    try:
        unjoined.write(SECURE_BOOT, b"\6\0\0\0\1")
        unjoined.write("/var/lib/dkms/mok.pub", "its key")
        assert "mokutil --import" in harmless_refusal(unjoined, FLAG)
        unjoined.write("/sys/firmware/efi/mok-variables/MokListRT", "a key, its key, another")
        assert "nvidia-driver" in {
            each["name"] for each in init(unjoined, FLAG, "--dry-run")["changes"]
        }
    finally:
        unjoined.sh("umount /sys/firmware")


@pytest.mark.full
def test_the_daemon_finishes_the_gpus_after_a_reboot(lab: Lab, machine: Machine) -> None:
    node, log = join_with(lab, machine, [gpu.P4, gpu.L4], nouveau=True, console=True)
    assert "a reboot is needed" in log
    assert "nvidia-kernel-dkms" in nvidia_packages(machine)
    node.wait_for_condition("False", "NeedsAttention", "a reboot is needed")
    assert offered(node) == (0, 0)
    machine.boot()
    wait_for_offer(node, 2, 2)
    node.wait_for_condition("True", "Healthy")
    assert gpu_labels(node)["count"] == "2"


@pytest.mark.full
def test_a_gpu_driver_that_is_there_is_kept(lab: Lab, machine: Machine) -> None:
    line = f"deb [trusted=yes] https://{at.CUDA_HOST}/{CUDA_PATH} /\n"
    machine.write("/etc/apt/sources.list.d/cuda.list", line)
    install_by_hand(machine, OLDER)
    theirs = nvidia_packages(machine)
    node, log = join_with(lab, machine, [gpu.L4])
    assert f"keeping the NVIDIA driver {OLDER}" in log
    assert (offered(node), gpu_labels(node)["driver-version"]) == ((1, 1), OLDER)
    assert "memory-mib" not in gpu_labels(node)
    uninstall(machine, SKIP_CHECKS)
    assert nvidia_packages(machine) == theirs


@pytest.mark.preinstalled
@pytest.mark.full
def test_no_gpu_is_offered_without_fabric_manager(lab: Lab, machine: Machine) -> None:
    node, _ = join_with(lab, machine, [gpu.H100, gpu.H100, gpu.NVSWITCH])
    assert offered(node) == (2, 2)

    with gpu_pod(node, 1) as pod:
        machine.run("systemctl", "kill", "--signal=KILL", "nvidia-fabricmanager")
        wait_for_offer(node, 2, 0)
        assert "Fabric Manager is not running" in words(node.status()["problems"])
        assert len(cards_of(node, pod)) == 1

    # Its owner may run it in some other way than by its unit.
    machine.run("cp", "/bin/sleep", "/root/nv-fabricmanager")
    machine.run("systemd-run", "--unit=by-hand", "/root/nv-fabricmanager", "infinity")
    wait_for_offer(node, 2, 2)
    assert "Fabric Manager" not in words(node.status()["problems"])


@pytest.mark.full
def test_gpus_wait_for_a_fabric_manager_that_fails_at_boot(lab: Lab, machine: Machine) -> None:
    node, _ = join_with(lab, machine, [gpu.H100, gpu.H100, gpu.NVSWITCH])
    broken = "/etc/systemd/system/nvidia-fabricmanager.service.d/broken.conf"
    machine.write(broken, "[Service]\nExecStartPre=false\n")
    machine.boot()
    node.wait_for_condition("False", "NeedsAttention", "pods cannot use the GPUs")
    node.wait_until("grep -q serving /run/nodegraft-gpu/inventory.json")
    wait_for_offer(node, 2, 0)

    machine.sh(f"rm {broken}; systemctl daemon-reload; systemctl start nvidia-fabricmanager")
    wait_for_offer(node, 2, 2)
    node.wait_for_condition("True", "Healthy")


@pytest.mark.full
def test_gpu_trouble_is_reported_before_it_bites(lab: Lab, machine: Machine) -> None:
    node, _ = join_with(lab, machine, [gpu.H100, gpu.H100, gpu.NVSWITCH])
    assert machine.sh("systemctl is-active nvidia-fabricmanager") == "active"
    packages = nvidia_packages(machine)
    assert packages["nvidia-fabricmanager"] == VERSION
    machine.sh("apt-get -qqy dist-upgrade")
    assert nvidia_packages(machine) == packages
    assert LATER in machine.sh("apt-cache madison nvidia-fabricmanager")

    machine.write(f"/boot/vmlinuz-{KERNEL}", "")
    node.wait_until_healthy()
    machine.write("/boot/vmlinuz-99.0.0-1", "")
    assert "99.0.0-1, has no NVIDIA module" in words(node.status()["problems"])
    machine.run("rm", "/boot/vmlinuz-99.0.0-1")

    install_by_hand(machine, OLDER)
    node.wait_for_events("NeedsAttention", f"module is {VERSION}, and the libraries are {OLDER}")
    wait_for_offer(node, 2, 0)
    machine.boot()
    wait_for_offer(node, 2, 2)
    assert OLDER in machine.read("/run/cdi/nodegraft-gpu.json")
    node.wait("the new label", lambda: gpu_labels(node)["driver-version"] == OLDER)
    with gpu_pod(node, 1) as pod:
        assert len(cards_of(node, pod)) == 1


@pytest.mark.full
def test_the_gpu_plugin_stands_aside_and_follows_edits(lab: Lab, machine: Machine) -> None:
    node, _ = join_with(lab, machine, [gpu.L4] * 2)
    machine.run("systemd-run", "--unit=rival", "nc", "-lkU", RIVAL)
    wait_for_offer(node, 2, 0)
    assert "another device plugin" in words(node.status()["warnings"])
    machine.run("systemctl", "stop", "rival")
    wait_for_offer(node, 2, 2)

    node.edit(nvidia={"install": True, "devicePlugin": False})
    wait_for_offer(node, 2, 0)
    assert len(node.status()["gpus"]) == 2

    node.edit(nvidia={"install": False})
    node.wait("the labels to go", lambda: not gpu_labels(node))
    node.wait_until("! systemctl is-active nodegraft-gpu")
    node.wait_until_healthy()
    assert "nvidia-driver-cuda" in nvidia_packages(machine)

    node.edit(nvidia={"devicePlugin": True})
    wait_for_offer(node, 2, 2)
    machine.run("systemctl", "stop", "nodegraft-gpu")
    node.wait_for_events("Repaired", "start unit nodegraft-gpu")
    node.wait_until_healthy()


@pytest.mark.full
def test_a_power_cut_during_the_gpu_modules_build_is_got_over(lab: Lab, machine: Machine) -> None:
    gpu.fit(machine, [gpu.L4])
    node = ManagedNode(lab, machine, machine.name, configure(lab, machine))
    machine.write(HOLD_BUILD, "")
    with machine.spawn(*init_command(FLAG)):
        node.wait_until("pgrep -f 'dkms.postins[t]'")
        node.wait("the Node", node.node)
        machine.boot()
    wait_for_offer(node, 1, 1)
    node.wait_until_healthy()
    uninstall(machine, SKIP_CHECKS)
    assert nvidia_packages(machine) == {}


@pytest.mark.full
def test_a_gpu_driver_that_cannot_be_had_leaves_a_working_node(lab: Lab, machine: Machine) -> None:
    gpu.fit(machine, [gpu.L4])
    config = configure(lab, machine, spec(nvidia={"install": True}))
    node = ManagedNode(lab, machine, machine.name, config)
    machine.run("nodegraft", "install", "1.33")
    preference = "/etc/apt/preferences.d/no-headers"
    machine.write(preference, "Package: linux-headers-*\nPin: version *\nPin-Priority: -1\n")
    assert f"linux-headers-{KERNEL}" in refusal(machine, "init", "-c", config.path)
    node.wait_for_condition("False", "NeedsAttention", "cannot install nvidia-driver")
    machine.run("nodegraft", "upgrade", "1.34")
    node.wait_for_condition("False", "NeedsAttention", "backs off")
    assert not machine.exists("/etc/modprobe.d/nodegraft-nouveau.conf")
    machine.run("rm", preference)
    init(machine, config=SAVED_CONFIG)
    assert offered(node) == (1, 1)
