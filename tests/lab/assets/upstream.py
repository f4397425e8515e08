"""The Kubernetes project's own release layout, with the same binaries as AWS's."""

from pathlib import Path

from lab.assets.releases import FILES, directory
from lab.host import ARCH, KUBERNETES_VERSIONS, write


def build_upstream(out: Path, hybrid: Path) -> None:
    for version in KUBERNETES_VERSIONS:
        write(out / f"release/stable-{version.rpartition('.')[0]}.txt", f"v{version}")
        source = hybrid / directory(version, ARCH)
        target = f"release/v{version}/bin/linux/{ARCH}"
        for name, file in FILES.items():
            # The plugins are on GitHub, whose server finds them here.
            link = out / (name if name == "cni-plugins" else f"{target}/{name}")
            # The file holds the digest alone.
            write(Path(f"{link}.sha256"), (source / f"{file}.sha256").read_text().split()[0])
            if not link.exists():
                link.symlink_to(source / file)
