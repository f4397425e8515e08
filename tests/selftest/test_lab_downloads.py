"""The artifact server answers as the real ones do, and spoils a download on request."""

import json
from typing import Any

import pytest
import yaml

from lab import addresses as at
from lab.assets.releases import EKS_COMPANIONS
from lab.host import ARCH, KUBERNETES_VERSIONS
from lab.machine import Machine

CURL = "curl -fsSL"


def artifacts(machine: Machine, version: str) -> dict[str, Any]:
    manifest = yaml.safe_load(machine.sh(f"{CURL} {at.MANIFEST_URL}"))
    patches = [p for each in manifest["supported_eks_releases"] for p in each["patch_releases"]]
    (release,) = [each for each in patches if each["version"] == version]
    return {each["name"]: each for each in release["artifacts"] if each["arch"] == ARCH}


@pytest.fixture
def kubectl(machine: Machine) -> Any:
    """Its entry in the manifest. Its checksum file is on the machine as `sum`."""
    entry = artifacts(machine, KUBERNETES_VERSIONS[0])["kubectl"]
    machine.sh(f"{CURL} -o sum {entry['checksum_uri']}")
    return entry


def intact(machine: Machine) -> bool:
    return machine.run("sha256sum", "--check", "sum", check=False).returncode == 0


@pytest.mark.parametrize("version", KUBERNETES_VERSIONS)
def test_the_manifest_leads_to_real_binaries(machine: Machine, version: str) -> None:
    found = artifacts(machine, version)
    for name in ("kubelet", "kubectl"):
        machine.sh(f"{CURL} {found[name]['gzip_uri']} | gunzip >{name}; chmod +x {name}")
    machine.sh(f"{CURL} -O {found['cni-plugins']['uri']}; tar -xf cni-plugins.tgz ./bridge")
    for name in EKS_COMPANIONS:
        machine.sh(f"{CURL} -O {found[name]['uri']}")
    for entry in found.values():
        machine.sh(f"{CURL} {entry['checksum_uri']} | sha256sum --check")
    assert machine.sh("./kubelet --version") == f"Kubernetes v{version}"


def test_github_redirects_to_any_version(machine: Machine) -> None:
    archive = f"containerd-static-9.8.7-linux-{ARCH}.tar.gz"
    containerd = f"https://github.com/containerd/containerd/releases/download/v9.8.7/{archive}"
    runc = "https://github.com/opencontainers/runc/releases/download/v6.5.4/runc"
    machine.sh(f"{CURL} -O {containerd}; {CURL} {containerd}.sha256sum | sha256sum --check")
    machine.sh(f"{CURL} -O {runc}.{ARCH} -O {runc}.sha256sum")
    machine.sh("sha256sum --check --ignore-missing runc.sha256sum")
    assert machine.read("runc.sha256sum").startswith("-----BEGIN PGP SIGNED MESSAGE-----")
    hops = [(each.host, each.status) for each in machine.traffic.requests(archive)]
    assert hops == [(at.GITHUB_HOST, 302), (at.GITHUB_ASSETS_HOST, 200)]


def test_ranges_tags_and_reused_connections(machine: Machine) -> None:
    whole = machine.run("curl", "-s", at.MANIFEST_URL).stdout
    tag = machine.sh(f"curl -sI -o /dev/null -w '%header{{etag}}' {at.MANIFEST_URL}")
    cases = [
        (["Range: bytes=5-9"], 206, whole[5:10]),
        (["Range: bytes=-4"], 206, whole[-4:]),
        (["Range: bytes=7-", f"If-Range: {tag}"], 206, whole[7:]),
        (["Range: bytes=7-", 'If-Range: "stale"'], 200, whole),
        ([f"Range: bytes={len(whole)}-"], 416, ""),
        ([f"If-None-Match: {tag}"], 304, ""),
    ]
    for headers, status, body in cases:
        options = [f"-H{header}" for header in headers]
        answer = machine.run("curl", "-sw", "%{http_code}", *options, at.MANIFEST_URL)
        assert answer.stdout == f"{body}{status}"
    machine.run("curl", at.MANIFEST_URL, at.MANIFEST_URL)
    first, second = machine.traffic.requests()[-2:]
    assert first.connection == second.connection


def test_a_corrupt_download_unpacks_but_fails_its_checksum(machine: Machine, kubectl: Any) -> None:
    download = f"{CURL} {kubectl['gzip_uri']} | gunzip >kubectl"
    machine.traffic.corrupt("kubectl.gz", times=1)
    machine.sh(download)
    assert not intact(machine)
    machine.sh(download)
    assert intact(machine)


def test_a_cut_download_resumes(machine: Machine, kubectl: Any) -> None:
    machine.traffic.cut("kubectl", after=1_000_000)
    assert machine.run("curl", "-O", kubectl["uri"], check=False).returncode == 18
    machine.sh(f"{CURL} -C - -O {kubectl['uri']}")
    assert intact(machine)
    assert [each.range for each in machine.traffic.requests("kubectl")] == [None, "bytes=1000000-"]


def test_a_held_download_goes_on_when_released(machine: Machine, kubectl: Any) -> None:
    with machine.traffic.hold("kubectl", after=4096) as hold:
        patient = machine.spawn("curl", "-sO", kubectl["uri"])
        hold.wait()
        report = ("-o", "/dev/null", "-w", "%{json}")
        hasty = machine.run("curl", "--max-time", "2", *report, kubectl["uri"], check=False)
        assert json.loads(hasty.stdout)["size_download"] == 4096
        assert patient.poll() is None
    patient.communicate(timeout=60)
    assert intact(machine)


def test_a_server_error_comes_as_often_as_asked(machine: Machine) -> None:
    machine.traffic.fail("manifest.yaml", status=503, times=2)
    for _ in range(3):
        machine.run("curl", at.MANIFEST_URL)
    assert [each.status for each in machine.traffic.requests()] == [503, 503, 200]
