"""Signed dnf repositories, packed from Debian's binaries: a distribution's, and Docker's."""

import shutil
from pathlib import Path

from lab.assets.cache import copy
from lab.assets.signing import new_signer
from lab.host import run, write

RELEASES = ("8", "9", "10")
SPEC = """\
Name: {name}
Version: {version}
Release: 1
Summary: Made for the lab
License: None
AutoReqProv: no
{more}
%description
%install
cp -a {tree}/. %{{buildroot}}
%files
{files}
"""
IPTABLES_NAMES = [f"ip{v}tables{verb}" for v in ("", "6") for verb in ("", "-save", "-restore")]


def package(folder: Path, name: str, version: str, tree: Path, more: str = "") -> None:
    tree.mkdir(parents=True, exist_ok=True)
    paths = [each for each in tree.rglob("*") if each.is_symlink() or each.is_file()]
    files = "\n".join(f"/{each.relative_to(tree)}" for each in paths)
    text = SPEC.format(name=name, version=version, tree=tree, files=files, more=more)
    settings = {
        "_topdir": tree.parent / "top",
        "_rpmdir": folder,
        "_rpmfilename": f"{name}-{version}.rpm",
        "_build_id_links": "none",
        "__os_install_post": "%{nil}",
        "_binary_payload": "w1.gzdio",
    }
    options = [f"--define={key} {value}" for key, value in settings.items()]
    spec = write(tree.parent / f"{name}.spec", text)
    run("rpmbuild", "-bb", "--dbpath", tree.parent / "db", *options, spec)


def publish(folder: Path) -> str:
    """Sign and index the packages there, and return the public key."""
    with new_signer(folder.name) as signer:
        names = (f"--define=_gpg_name {folder.name}", f"--define=__gpg {shutil.which('gpg')}")
        run(
            "env", f"GNUPGHOME={signer.home}", "rpmsign", "--addsign", *names, *folder.glob("*.rpm")
        )
        run("createrepo_c", "--quiet", folder)
        signer.gpg("--detach-sign", str(folder / "repodata/repomd.xml"))
        return signer.public_key()


def unpack_debs(base: Path, tree: Path, *patterns: str) -> None:
    tree.mkdir(parents=True)
    for pattern in patterns:
        for deb in (base / "debs").glob(f"{pattern}.deb"):
            run("dpkg-deb", "--extract", deb, tree)
    shutil.rmtree(tree / "usr/share")


def build_rpm_repositories(out: Path, base: Path, runtime: Path) -> None:
    work = out / "work"
    libraries = ("libip?tc*", "libnetfilter-conntrack*", "libnfnetlink*", "libnftnl*")
    unpack_debs(base, work / "libraries", "iptables_*", *libraries)
    libraries = ("libnftables1_*", "libjansson4_*", "libedit2_*", "libbsd0_*")
    unpack_debs(base, work / "nftables", "nftables_*", *libraries)
    # Its unit would take /lib, which is a link on the machine.
    shutil.rmtree(work / "nftables/lib")
    (work / "iptables/usr/sbin").mkdir(parents=True)
    for name in IPTABLES_NAMES:
        (work / "iptables/usr/sbin" / name).symlink_to("xtables-nft-multi")
    for binary in (*runtime.glob("bin/*"), runtime / "runc"):
        copy(binary, work / "containerd/usr/bin" / binary.name)
    unit = work / "containerd/usr/lib/systemd/system/containerd.service"
    copy(runtime / "containerd.service", unit)
    write(work / "containerd/etc/containerd/config.toml", 'disabled_plugins = ["cri"]\n')
    version = run(runtime / "bin/containerd", "--version").split()[2].lstrip("v")
    version = version.replace("~", "+").split("+")[0]

    distribution = out / "distribution"
    stable = out / "stable"
    package(distribution, "iptables-libs", "1.8", work / "libraries")
    for name in ("iptables", "iptables-nft"):
        package(distribution, name, "1.8", work / "iptables", "Requires: iptables-libs")
    package(distribution, "nftables", "1", work / "nftables", "Requires: iptables-libs")
    for name in ("container-selinux", "iproute", "kmod"):
        package(distribution, name, "1", work / "empty")
    package(distribution, "containerd", version, work / "containerd")
    package(stable, "containerd.io", version, work / "containerd", "Requires: container-selinux")
    write(distribution / "gpg", publish(distribution))
    write(out / "gpg", publish(stable))
    shutil.rmtree(work)
