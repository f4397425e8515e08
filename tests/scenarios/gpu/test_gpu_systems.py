"""NVIDIA's packages on other systems: stand-ins with real apt and dnf, and Debian's own."""

import platform
import re
from pathlib import Path

import pytest

from lab import addresses as at
from lab import gpu
from lab.assets import nvidia
from lab.assets.cache import cached
from lab.assets.debian import mmdebstrap
from lab.assets.nvidia_rpms import build_nvidia_rpms
from lab.fleet import Fleet
from lab.host import ARCH, run
from lab.instance import Lab
from lab.machine import Machine, install
from support.distros import dress, link
from support.driver import init
from support.gpu_node import FLAG, configure, join_with, nvidia_packages, offered
from support.uninstall import SKIP_CHECKS, uninstall

pytestmark = pytest.mark.full

RPMS = "rpm -qa --qf '%{NAME} %{VERSION}\\n' '*nvidia*' | sort"


def test_ubuntu_builds_the_gpu_module_where_none_is_precompiled(lab: Lab, machine: Machine) -> None:
    dress(machine, "ubuntu-24.04")
    line = f"deb [trusted=yes] https://{at.CUDA_HOST}/{nvidia.CUDA_PATH} /\n"
    machine.write("/etc/apt/sources.list.d/archive.list", line)
    node, _ = join_with(lab, machine, [gpu.L4])
    assert offered(node) == (1, 1)
    assert nvidia_packages(machine)["nvidia-dkms-580-server-open"] == nvidia.VERSION
    uninstall(machine, SKIP_CHECKS)
    assert nvidia_packages(machine) == {}


def test_ubuntus_kernel_is_held_while_the_gpu_module_is_precompiled(
    lab: Lab, machine: Machine, tmp_path: Path
) -> None:
    def publish(name: str, version: str, files: nvidia.Files) -> None:
        nvidia.pack(tmp_path, name, version, files)
        for package in tmp_path.glob("*.deb"):
            machine.write(f"/srv/archive/{package.name}", package.read_bytes())
        machine.write("/srv/archive/Packages", run("apt-ftparchive", "packages", ".", cwd=tmp_path))
        machine.sh("apt-get -qq update")

    def kernel_would_move() -> bool:
        return "Inst linux-image-generic" in machine.sh("apt-get --simulate dist-upgrade")

    dress(machine, "ubuntu-24.04")
    archives = (f"https://{at.CUDA_HOST}/{nvidia.CUDA_PATH} /", "file:/srv/archive ./")
    lines = "".join(f"deb [trusted=yes] {archive}\n" for archive in archives)
    machine.write("/etc/apt/sources.list.d/archive.list", lines)
    no_dkms = "/etc/apt/preferences.d/a-no-dkms"
    machine.write(no_dkms, "Package: nvidia-dkms-*\nPin: version *\nPin-Priority: -1\n")
    kernel, module = platform.release(), nvidia.kernel_module(tmp_path, nvidia.VERSION)
    files: nvidia.Files = {
        # The lab's modprobe looks only there.
        f"lib/modules/{kernel}/updates/dkms/nvidia.ko": module,
        "DEBIAN/postinst": "#!/bin/sh\ndepmod 2>/dev/null\n",
    }
    publish(f"linux-modules-nvidia-580-server-open-{kernel}", nvidia.VERSION, files)
    publish("linux-image-generic", "1", {})
    machine.sh("apt-get -qqy install linux-image-generic kmod")
    node, _ = join_with(lab, machine, [gpu.L4])
    assert offered(node) == (1, 1)

    publish("linux-image-generic", "2", {})
    assert not kernel_would_move()
    assert "the kernel gets no updates" in machine.run("nodegraft", "status").stdout

    machine.run("rm", no_dkms)
    machine.sh("apt-get -qqy install nvidia-dkms-580-server-open")
    node.wait("the end of the hold", kernel_would_move)


def test_dnf_installs_holds_and_removes_the_gpu_driver(lab: Lab, new_machine: Fleet) -> None:
    debs = nvidia.repositories()
    rpms = cached(build_nvidia_rpms, debs, Path(platform.release()))
    link(debs / "cuda" / nvidia.CUDA_PATH.replace("debian12", "amzn2023"), rpms / "cuda")
    project = debs / "toolkit/libnvidia-container"
    link(project / "stable/rpm" / platform.machine(), rpms / "toolkit")
    machine = new_machine()
    install(machine, "kmod")
    dress(machine, "amzn-2023")
    with machine.traffic.replace("gpgkey", (rpms / "gpgkey").read_bytes()):
        node, _ = join_with(lab, machine, [gpu.L4])
        assert offered(node) == (1, 1)
        machine.sh("dnf -qy upgrade")
    assert machine.sh(RPMS).splitlines() == [
        f"kmod-nvidia-open-dkms {nvidia.VERSION}",
        "nvidia-container-toolkit 1.18.0",
        f"nvidia-driver-cuda {nvidia.VERSION}",
    ]
    assert init(machine, "--dry-run", config=None) == {"changes": []}
    uninstall(machine, SKIP_CHECKS)
    assert machine.sh(RPMS) == ""


def test_debians_real_gpu_driver_resolves_and_its_module_builds(
    lab: Lab, machine: Machine, tmp_path: Path
) -> None:
    """The packages are those that nodegraft plans, for Debian's kernel in place of the host's."""
    machine.write("/etc/os-release", 'ID=debian\nVERSION_ID="13"\nPRETTY_NAME="Debian 13"\n')
    gpu.fit(machine, [gpu.P4])
    configure(lab, machine)
    plan = init(machine, FLAG, "--dry-run")["changes"]
    (planned,) = (each["reason"] for each in plan if each["name"] == "nvidia-driver")
    packages = planned.replace(platform.release(), ARCH).replace(" ", "")

    root = tmp_path / "root"
    components = "--components=main,contrib,non-free,non-free-firmware"
    try:
        mmdebstrap("trixie", root, "--variant=apt", components, f"--include={packages}")
        (modules,) = (root / "usr/lib/modules").iterdir()
        about = run("chroot", root, "modinfo", "-k", modules.name, "nvidia-current")
        assert re.search(rf"^vermagic: +{re.escape(modules.name)} ", about, re.MULTILINE)
        library = run("chroot", root, "realpath", f"/{nvidia.LIBRARIES}/libnvidia-ml.so.1").strip()
        assert re.search(rf"^version: +{library.rpartition('.so.')[2]}$", about, re.MULTILINE)

        real = run("nm", "--dynamic", "--format=just-symbols", root / library.lstrip("/")).split()
        imitated = re.findall(r"^int (nvml\w+)", (nvidia.SOURCES / "nvml.c").read_text(), re.M)
        assert imitated
        assert set(imitated) <= set(real)
    finally:
        run("rm", "-rf", "--one-file-system", root)
