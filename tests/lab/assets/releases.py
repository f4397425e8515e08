"""Release files: AWS's hybrid assets with their manifest, and containerd's and runc's."""

import gzip
from pathlib import Path

import yaml

from awsdouble.names import EKS_IMAGES_ACCOUNT, REGIONS
from lab.addresses import ASSETS_HOST
from lab.assets.cache import copy, sha256
from lab.assets.signing import new_signer
from lab.host import ARCH, FOREIGN_ARCH, run, write

RELEASE_DATE = "2025-12-11"
FILES = {"kubelet": "kubelet", "kubectl": "kubectl", "cni-plugins": "cni-plugins.tgz"}


def directory(version: str, arch: str) -> str:
    return f"releases/v{version}/{RELEASE_DATE}/bin/linux/{arch}"


def artifact(version: str, arch: str, name: str) -> dict[str, str]:
    uri = f"https://{ASSETS_HOST}/{directory(version, arch)}/{FILES[name]}"
    entry = {"name": name, "arch": arch, "os": "linux", "uri": uri, "checksum_uri": f"{uri}.sha256"}
    return entry if uri.endswith(".tgz") else entry | {"gzip_uri": f"{uri}.gz"}


def release(version: str) -> dict[str, object]:
    minor, _, patch = version.rpartition(".")
    # The other architecture comes first and is not served, so choosing it by mistake shows.
    artifacts = [artifact(version, arch, name) for arch in (FOREIGN_ARCH, ARCH) for name in FILES]
    return {
        "major_minor_version": minor,
        "latest_patch_version": patch,
        "patch_releases": [
            {
                "version": version,
                "patch_version": patch,
                "release_date": RELEASE_DATE,
                "artifacts": artifacts,
            }
        ],
    }


def manifest(versions: list[str]) -> dict[str, object]:
    return {
        "supported_eks_releases": [release(version) for version in versions],
        "iam_roles_anywhere_releases": [],
        "ssm_releases": None,
        "region_config": {
            region: {
                "ecr_account_id": EKS_IMAGES_ACCOUNT,
                "dns_suffix": "amazonaws.com",
                "partition": "aws",
                "cred_providers": {"ssm": True, "iam-ra": True},
            }
            for region in REGIONS
        },
    }


def pack(archive: Path, source: Path, *members: str) -> None:
    run("tar", "--owner=0", "--group=0", "--mode=go-w", "-czf", archive, "-C", source, *members)


def build_hybrid_assets(out: Path, *prefixes: Path) -> None:
    """`prefixes` are Kubernetes releases. The last also holds the CNI plugins."""
    versions = [prefix.name.removeprefix("kubernetes-") for prefix in prefixes]
    plugins = out / FILES["cni-plugins"]
    pack(plugins, prefixes[-1] / "lib/cni", ".")
    for version, prefix in zip(versions, prefixes, strict=True):
        target = out / directory(version, ARCH)
        for source in (prefix / "bin/kubelet", prefix / "bin/kubectl", plugins):
            file = copy(source, target / source.name)
            write(target / f"{file.name}.sha256", f"{sha256(file)}  {file.name}\n")
            if source != plugins:
                write(target / f"{file.name}.gz", gzip.compress(file.read_bytes(), 3))
    plugins.unlink()
    write(out / "manifest.yaml", yaml.safe_dump(manifest(versions), sort_keys=False))


def build_github_assets(out: Path, runtime: Path) -> None:
    archive = out / "containerd.tar.gz"
    pack(archive, runtime, "bin")
    write(out / "containerd.sha256", sha256(archive))
    runc = copy(runtime / "runc", out / f"runc.{ARCH}")
    sums = f"{sha256(archive)}  runc.tar.xz\n{sha256(runc)}  {runc.name}\n"
    with new_signer("runc") as signer:
        write(out / "runc.sha256sum", signer.clearsign(sums))
