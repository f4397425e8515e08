"""Container images, written straight into docker-registry's storage layout."""

import gzip
import hashlib
import json
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from lab.assets.cache import copy
from lab.host import ARCH, FOREIGN_ARCH, run, write

DOCKER = "application/vnd.docker"
Descriptor = dict[str, object]

UPSTREAM_PAUSE_TAGS = ("3.6", "3.8", "3.10", "3.10.1")
"""What containerd 1.6 to 2.2 pull from registry.k8s.io when they are told nothing else."""


def digest(content: bytes) -> str:
    return "sha256:" + hashlib.sha256(content).hexdigest()


@dataclass(frozen=True)
class Repository:
    storage: Path
    name: str

    def link(self, path: str, target: object) -> None:
        repository = self.storage / "docker/registry/v2/repositories" / self.name
        write(repository / path / "link", str(target))

    def blob(self, media_type: str, content: bytes, path: str = "_layers") -> Descriptor:
        name = digest(content).removeprefix("sha256:")
        write(self.storage / "docker/registry/v2/blobs/sha256" / name[:2] / name / "data", content)
        self.link(f"{path}/sha256/{name}", f"sha256:{name}")
        return {"mediaType": media_type, "size": len(content), "digest": f"sha256:{name}"}

    def manifest(self, media_type: str, **fields: object) -> Descriptor:
        content = json.dumps({"schemaVersion": 2, "mediaType": media_type, **fields})
        return self.blob(media_type, content.encode(), "_manifests/revisions")

    def image(self, tree: Path, arch: str, **settings: object) -> Descriptor:
        layer = subprocess.check_output(["tar", "--owner=0", "--group=0", "-cC", tree, "."])
        # Inflating a layer would take containerd longer than all the rest of a pull.
        stored = gzip.compress(layer, 0)
        platform = {"architecture": arch, "os": "linux"}
        config = {
            **platform,
            "config": {"Env": ["PATH=/usr/sbin:/usr/bin:/sbin:/bin"], **settings},
            "rootfs": {"type": "layers", "diff_ids": [digest(layer)]},
        }
        manifest = self.manifest(
            f"{DOCKER}.distribution.manifest.v2+json",
            config=self.blob(f"{DOCKER}.container.image.v1+json", json.dumps(config).encode()),
            layers=[self.blob(f"{DOCKER}.image.rootfs.diff.tar.gzip", stored)],
        )
        return manifest | {"platform": platform}

    def publish(self, tag: str, trees: dict[str, Path], **settings: object) -> None:
        """Tag an index of one image for each architecture in `trees`."""
        images = [self.image(tree, arch, **settings) for arch, tree in trees.items()]
        index = self.manifest(f"{DOCKER}.distribution.manifest.list.v2+json", manifests=images)
        self.link(f"_manifests/tags/{tag}/current", index["digest"])


def busybox_tree(tree: Path, tools: Path, arch: str) -> Path:
    copy(tools / f"busybox-{arch}/bin/busybox", tree / "bin/busybox")
    for applet in set(run(tools / f"busybox-{ARCH}/bin/busybox", "--list").split()) - {"busybox"}:
        (tree / "bin" / applet).symlink_to("busybox")
    (tree / "tmp").mkdir()
    (tree / "tmp").chmod(0o1777)
    return tree


def kube_proxy_tree(tree: Path, tools: Path, kubernetes: Path) -> Path:
    unused = shutil.ignore_patterns("dev", "etc", "gconv", "share", "var")
    shutil.copytree(tools / "iptables", tree, symlinks=True, ignore=unused)
    for family in ("iptables", "ip6tables"):
        for suffix in ("", "-save", "-restore"):
            (tree / f"usr/sbin/{family}{suffix}").symlink_to("xtables-nft-multi")
    copy(kubernetes / "bin/kube-proxy", tree / "usr/bin/kube-proxy")
    return tree


def build_images(out: Path, tools: Path, kubernetes: Path) -> None:
    """Two registries' storage: `public`, and `ecr` for those that need credentials."""
    trees = out / "trees"
    busybox = {arch: busybox_tree(trees / arch, tools, arch) for arch in (FOREIGN_ARCH, ARCH)}
    proxy = {ARCH: kube_proxy_tree(trees / "kube-proxy", tools, kubernetes)}
    Repository(out / "public", "busybox").publish("latest", busybox, Cmd=["sh"])
    Repository(out / "public", "kube-proxy").publish("latest", proxy, Entrypoint=["kube-proxy"])
    Repository(out / "ecr", "busybox").publish("latest", busybox, Cmd=["sh"], WorkingDir="/tmp")
    # Like the real one it ends on SIGTERM, or each shutdown would wait 90 s for it.
    idle = ["sh", "-c", "trap exit TERM; sleep infinity & wait"]
    pause = {"Entrypoint": idle, "User": "65535:65535"}
    Repository(out / "ecr", "eks/pause").publish("3.5", busybox, **pause)
    for tag in UPSTREAM_PAUSE_TAGS:
        Repository(out / "public", "pause").publish(tag, busybox, **pause, WorkingDir="/")
    shutil.rmtree(trees)
