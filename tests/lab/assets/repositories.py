"""Signed apt repositories: the distribution's, and one laid out like Docker's."""

import gzip
import shutil
from pathlib import Path

from lab.assets.cache import copy
from lab.assets.signing import new_signer
from lab.host import ARCH, run, write

CONTAINERD_CONTROL = """\
Package: containerd.io
Version: {version}
Architecture: {arch}
Maintainer: The nodegraft lab <lab@lab.test>
Depends: libc6, libseccomp2
Conflicts: containerd, runc
Provides: containerd, runc
Replaces: containerd, runc
Description: containerd and runc in one package
"""

CONTAINERD_POSTINST = """\
#!/bin/sh
set -e
systemctl enable containerd.service
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload
    systemctl restart containerd.service
fi
"""

CONTAINERD_PRERM = """\
#!/bin/sh
set -e
[ "$1" = remove ] || exit 0
if [ -d /run/systemd/system ]; then
    systemctl stop containerd.service
fi
systemctl disable containerd.service
"""


def index(root: Path, pool: str, component: str, origin: str, name: str = "bookworm") -> str:
    """Index and sign the packages under `pool`, and return the public key."""
    suite = root / "dists" / name
    packages = run("apt-ftparchive", "packages", pool, cwd=root)
    listing = write(suite / component / f"binary-{ARCH}/Packages", packages)
    write(listing.with_suffix(".gz"), gzip.compress(packages.encode()))
    fields = {
        "Origin": origin,
        "Suite": name,
        "Codename": name,
        "Components": component,
        "Architectures": ARCH,
    }
    options = [f"-oAPT::FTPArchive::Release::{key}={value}" for key, value in fields.items()]
    release = run("apt-ftparchive", *options, "release", suite)
    with new_signer(origin) as signer:
        write(suite / "InRelease", signer.clearsign(release))
        return signer.public_key()


def build_debian_repository(out: Path, base: Path) -> None:
    root = out / "debian"
    for package in (base / "debs").glob("*.deb"):
        copy(package, root / "pool" / package.name.replace("%3a", "."))
    write(out / "key.asc", index(root, "pool", "main", "Lab"))


def build_docker_repository(out: Path, runtime: Path) -> None:
    tree = out / "package"
    for binary in (*runtime.glob("bin/*"), runtime / "runc"):
        copy(binary, tree / "usr/bin" / binary.name)
    copy(runtime / "containerd.service", tree / "lib/systemd/system/containerd.service")
    # Docker's package ships with CRI switched off.
    write(tree / "etc/containerd/config.toml", 'disabled_plugins = ["cri"]\n')

    upstream = run(tree / "usr/bin/containerd", "--version").split()[2].lstrip("v")
    version = upstream.replace("~", "+").split("+")[0] + "-1~debian.12~bookworm"
    write(tree / "DEBIAN/control", CONTAINERD_CONTROL.format(version=version, arch=ARCH))
    write(tree / "DEBIAN/conffiles", "/etc/containerd/config.toml\n")
    write(tree / "DEBIAN/postinst", CONTAINERD_POSTINST, 0o755)
    write(tree / "DEBIAN/prerm", CONTAINERD_PRERM, 0o755)

    root = out / "linux/debian"
    pool = f"dists/bookworm/pool/stable/{ARCH}"
    (root / pool).mkdir(parents=True)
    run("dpkg-deb", "--root-owner-group", "-Zgzip", "-z1", "--build", tree, root / pool)
    shutil.rmtree(tree)
    write(root / "gpg", index(root, pool, "stable", "Docker"))

    ubuntu = out / "linux/ubuntu"
    ubuntu.mkdir()
    (ubuntu / "pool").symlink_to(f"../debian/{pool}")
    write(ubuntu / "gpg", index(ubuntu, "pool/", "stable", "Docker", "noble"))
