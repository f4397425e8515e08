"""Release files: AWS's hybrid assets with their manifest, and containerd's and runc's."""

import gzip
import os
from pathlib import Path

import yaml

from fake_aws.names import REGIONS, WORLD
from lab.addresses import ASSETS_HOST
from lab.assets.cache import cached, copy, sha256
from lab.assets.signing import new_signer
from lab.host import ARCH, FOREIGN_ARCH, run, write

RELEASE_DATE = "2025-12-11"
FILES = {"kubelet": "kubelet", "kubectl": "kubectl", "cni-plugins": "cni-plugins.tgz"}
EKS_COMPANIONS = ("ecr-credential-provider", "aws-iam-authenticator")
SIGNING_HELPER = "aws_signing_helper"
SIGNING_HELPER_VERSION = "v1.7.0"
COMPANIONS = (*EKS_COMPANIONS, SIGNING_HELPER)
"""The binaries that nodeadm installs, and that nodegraft only mirrors."""

LISTED_REGIONS = (*REGIONS, "cn-north-1", "us-gov-west-1", "eusc-de-east-1")
"""The isolated regions are left out, so that a client must know their registries itself."""


def directory(version: str, arch: str) -> str:
    return f"releases/v{version}/{RELEASE_DATE}/bin/linux/{arch}"


def helper_directory(arch: str) -> str:
    return f"iam-ra/{SIGNING_HELPER_VERSION}/bin/linux/{arch}"


def artifact(folder: str, arch: str, name: str) -> dict[str, str]:
    uri = f"https://{ASSETS_HOST}/{folder}/{FILES.get(name, name)}"
    entry = {"name": name, "arch": arch, "os": "linux", "uri": uri, "checksum_uri": f"{uri}.sha256"}
    return entry | {"gzip_uri": f"{uri}.gz"} if name != "cni-plugins" else entry


def release(version: str) -> dict[str, object]:
    minor, _, patch = version.rpartition(".")
    # The other architecture comes first and is not served, so choosing it by mistake shows.
    artifacts = [
        artifact(directory(version, arch), arch, name)
        for arch in (FOREIGN_ARCH, ARCH)
        for name in (*FILES, *EKS_COMPANIONS)
    ]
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
    helpers = [
        artifact(helper_directory(arch), arch, SIGNING_HELPER) for arch in (FOREIGN_ARCH, ARCH)
    ]
    return {
        "supported_eks_releases": [release(version) for version in versions],
        "iam_roles_anywhere_releases": [{"version": SIGNING_HELPER_VERSION, "artifacts": helpers}],
        "ssm_releases": None,
        "region_config": {
            region: {
                "ecr_account_id": WORLD[region].images_account,
                "dns_suffix": WORLD[region].dns_suffix,
                "partition": WORLD[region].partition,
                "cred_providers": {"ssm": True, "iam-ra": True},
            }
            for region in LISTED_REGIONS
        },
    }


def pack(archive: Path, source: Path, *members: str) -> None:
    run("tar", "--owner=0", "--group=0", "--mode=go-w", "-czf", archive, "-C", source, *members)


def peers() -> list[Path]:
    """The real companions, of which the folder named by `PEERS` may hold some."""
    folder = os.environ.get("PEERS")
    return [file for name in COMPANIONS if folder and (file := Path(folder, name)).is_file()]


def build_companions(out: Path, *_stamps: Path) -> None:
    for name in COMPANIONS:
        write(out / name, f"#!/bin/sh\necho '{name} is a stand-in' >&2\nexit 1\n", 0o755)
    for file in peers():
        copy(file, out / file.name)


def companions() -> Path:
    return cached(build_companions, *(file / str(file.stat().st_mtime_ns) for file in peers()))


def publish(source: Path, target: Path) -> Path:
    file = copy(source, target / source.name)
    write(target / f"{file.name}.sha256", f"{sha256(file)}  {file.name}\n")
    return file


def publish_binary(source: Path, target: Path) -> None:
    file = publish(source, target)
    write(target / f"{file.name}.gz", gzip.compress(file.read_bytes(), 3))


def build_hybrid_assets(out: Path, binaries: Path, *prefixes: Path) -> None:
    """`binaries` holds the companions. `prefixes` are Kubernetes releases, the last with CNI."""
    versions = [prefix.name.removeprefix("kubernetes-") for prefix in prefixes]
    plugins = out / FILES["cni-plugins"]
    pack(plugins, prefixes[-1] / "lib/cni", ".")
    for version, prefix in zip(versions, prefixes, strict=True):
        target = out / directory(version, ARCH)
        for name in ("kubelet", "kubectl"):
            publish_binary(prefix / "bin" / name, target)
        for name in EKS_COMPANIONS:
            publish_binary(binaries / name, target)
        publish(plugins, target)
    publish_binary(binaries / SIGNING_HELPER, out / helper_directory(ARCH))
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
