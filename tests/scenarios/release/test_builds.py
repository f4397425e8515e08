"""What `make dist` leaves, and what `cargo install` makes of the repository."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from lab import gpu
from lab.host import ARCH, FOREIGN_ARCH, TESTS, run
from lab.instance import Lab
from lab.machine import Machine
from support.driver import refusal
from support.gpu_node import offered
from support.node import join_managed
from support.workstation import BINARY

pytestmark = pytest.mark.full

DIST = TESTS.parent / "dist"
WITH_GPUS = "  nvidia: {install: true}\n"
MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}


@pytest.fixture(scope="module")
def version() -> str:
    assert (DIST / "nodegraft").exists(), "run `make dist` first"
    return run(DIST / "nodegraft", "--version").split()[1]


@pytest.mark.parametrize("arch", MACHINES)
def test_each_architecture_has_a_static_binary_in_both_packages(
    version: str, arch: str, tmp_path: Path
) -> None:
    binary = DIST / f"nodegraft-linux-{arch}"
    deb = DIST / f"nodegraft_{version}_{arch}.deb"
    rpm = DIST / f"nodegraft-{version}.{MACHINES[arch]}.rpm"
    checked = run("env", f"--chdir={DIST}", "sha256sum", "--check", "SHA256SUMS")
    assert all(f"{each.name}: OK" in checked for each in (binary, deb, rpm))
    assert "INTERP" not in run("readelf", "--program-headers", binary)

    assert run("dpkg-deb", "--field", deb, "Architecture").strip() == arch
    run("dpkg-deb", "--extract", deb, tmp_path)
    assert (tmp_path / "usr/bin/nodegraft").read_bytes() == binary.read_bytes()
    query = ("rpm", "--dbpath", tmp_path / "db", "-qp", "--qf", "%{ARCH} [%{FILEDIGESTS} ]", rpm)
    machine, *digests = run(*query).split()
    assert machine == MACHINES[arch]
    assert run("sha256sum", binary).split()[0] in digests


@pytest.mark.parametrize("arch", MACHINES)
def test_the_image_holds_each_architectures_binary(version: str, arch: str, tmp_path: Path) -> None:
    image = DIST / f"nodegraft-image-{version}.tar"
    checked = run("env", f"--chdir={DIST}", "sha256sum", "--check", "SHA256SUMS")
    assert f"{image.name}: OK" in checked
    assert f"nodegraft-controller-{version}.tgz: OK" in checked

    run("skopeo", f"--override-arch={arch}", "copy", f"oci-archive:{image}", f"dir:{tmp_path}")
    (layer,) = json.loads((tmp_path / "manifest.json").read_text())["layers"]
    run("tar", "-xf", layer["digest"].removeprefix("sha256:"), cwd=tmp_path)
    run("cmp", tmp_path / "usr/bin/nodegraft", DIST / f"nodegraft-linux-{arch}")


@pytest.mark.parametrize("arch", MACHINES)
@pytest.mark.usefixtures("version")
def test_the_gpu_helper_inside_needs_no_more_than_glibc_2_28(arch: str, tmp_path: Path) -> None:
    binary = DIST / f"nodegraft-linux-{arch}"
    packed = tmp_path / "helper.gz"
    objcopy = f"{MACHINES[arch]}-linux-gnu-objcopy"
    run(objcopy, f"--dump-section=.nodegraft.gpu={packed}", binary, tmp_path / "rest")
    run("gunzip", packed)
    needs = run("readelf", "--version-info", tmp_path / "helper")
    assert max(int(minor) for minor in re.findall(r"GLIBC_2\.(\d+)", needs)) <= 28


def test_the_other_architectures_binary_logs_in_under_qemu(
    lab: Lab, machine: Machine, version: str
) -> None:
    """That takes its DNS, TLS, signatures and hashes, which have code of their own for each CPU."""
    emulator = shutil.which(f"qemu-{MACHINES[FOREIGN_ARCH]}-static")
    assert emulator, "run `tests/bin/setup --full` first"
    shutil.copy(emulator, machine.root / "root/qemu")
    shutil.copy(DIST / f"nodegraft-linux-{FOREIGN_ARCH}", machine.root / "root/foreign")
    foreign = ("/root/qemu", "/root/foreign")
    assert machine.run(*foreign, "--version").stdout.split() == ["nodegraft", version]

    config = lab.config(machine, "iam-ra")
    plan = machine.run(*foreign, "init", "-c", config.path, "--dry-run", "-o", "json")
    assert f"on {FOREIGN_ARCH}" in plan.stderr
    assert "accepts this node" in plan.stderr
    assert "/usr/bin/kubelet" in {each["name"] for each in json.loads(plan.stdout)["changes"]}


def test_the_release_package_joins_a_node(lab: Lab, machine: Machine, version: str) -> None:
    shutil.copy(DIST / f"nodegraft_{version}_{ARCH}.deb", machine.root / "var/tmp/release.deb")
    machine.sh(f"rm {BINARY}; apt-get -qqy install /var/tmp/release.deb")
    gpu.fit(machine, [gpu.L4])
    node = join_managed(lab, machine, overlay=True, extra=WITH_GPUS)
    node.wait_until_healthy()
    assert offered(node) == (1, 1)


def test_cargo_install_from_git_gives_a_binary_that_joins(
    lab: Lab, machine: Machine, tmp_path: Path
) -> None:
    """It builds the last commit, unoptimised to save time."""
    source = f"file://{TESTS.parent}"
    built = TESTS.parent / "target/installed"
    command = ("cargo", "install", "--locked", "--git", source, "nodegraft", "--debug")
    locations = (f"--root={tmp_path}", f"--target-dir={built}")
    plain = {key: value for key, value in os.environ.items() if key != "RUSTFLAGS"}
    subprocess.run([*command, *locations], cwd=tmp_path, env=plain, check=True)
    binary = tmp_path / "bin/nodegraft"
    assert "INTERP" in run("readelf", "--program-headers", binary)

    machine.write(BINARY, binary.read_bytes(), 0o755)
    gpu.fit(machine, [gpu.L4])
    node = join_managed(lab, machine, overlay=True, extra=WITH_GPUS)
    assert offered(node) == (1, 1)
    with node.pod_undisturbed():
        node.wait_until_healthy()
    assert "linked dynamically" in refusal(machine, "cloud-init", "--url", "https://example.test/x")
