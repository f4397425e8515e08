"""Debian cloud images that boot through GRUB, made with no loop device and no mount."""

import os
from pathlib import Path

from lab.assets.cache import cached, copy
from lab.assets.debian import extract, mmdebstrap
from lab.host import run, write

GIVEN = os.environ.get("VM_IMAGE")
"""A cloud image to boot in place of Debian's."""

INSTALLED = (
    "ca-certificates,cloud-init,curl,dbus,e2fsprogs,grub-pc-bin,iproute2,linux-image-cloud-amd64,"
    "procps,systemd-resolved,systemd-sysv,systemd-zram-generator,udev,zstd"
)
INSTALLABLE = "apparmor containerd fapolicyd iptables nftables"
"""In a repository on the disk, since the lab serves only Debian 12's."""

# An emulator translates a library anew for each address at which it is loaded.
FOR_SPEED = "norandmaps mitigations=off init_on_alloc=0 cryptomgr.notests loglevel=4"
SMALL_INITRD = (
    'cd "$1" && mkdir -p etc/initramfs-tools/conf.d usr/share/initramfs-tools/modules.d'
    " && echo MODULES=list >etc/initramfs-tools/conf.d/vm"
    r" && printf 'virtio_pci\nvirtio_blk\next4\n' >usr/share/initramfs-tools/modules.d/vm"
)
MASKED = "apt-daily.timer apt-daily-upgrade.timer e2scrub_reap.service fstrim.timer getty.target"

FILES = {
    "etc/fstab": "LABEL=root / ext4 defaults 0 1\n",
    "etc/hostname": "localhost\n",
    "etc/hosts": "127.0.0.1 localhost\n::1 localhost\n",
    "etc/machine-id": "",
    "etc/apt/sources.list": "deb [trusted=yes] file:/srv/debs ./\n",
    "etc/cloud/cloud.cfg.d/90-image.cfg": (
        "datasource_list: [NoCloud]\n"
        "apt: {preserve_sources_list: true}\n"
        "system_info: {network: {renderers: [networkd], activators: [networkd]}}\n"
    ),
    "boot/grub/grub.cfg": (
        f"linux /vmlinuz root=LABEL=root console=ttyS0 {FOR_SPEED}\ninitrd /initrd.img\nboot\n"
    ),
}

SECTOR = 512
BOOT_CODE = 440
ROOT_START = 1 << 20
ROOT_SIZE = 8 << 30


def make_tree(suite: str, tree: Path) -> None:
    debs = tree / "srv/debs"
    mmdebstrap(
        suite,
        tree,
        "--variant=apt",
        f"--include={INSTALLED}",
        "--dpkgopt=path-exclude=/usr/share/doc/*",
        "--dpkgopt=path-exclude=/usr/share/locale/*",
        "--dpkgopt=path-exclude=/usr/share/man/man*/*",
        f"--essential-hook={SMALL_INITRD}",
        f"--customize-hook=mkdir -p {debs}/partial",
        "--customize-hook=APT_CONFIG=$MMDEBSTRAP_APT_CONFIG apt-get install --yes --download-only"
        f" -o Dir::Cache::archives={debs} {INSTALLABLE}",
        '--customize-hook=chroot "$1" systemctl enable systemd-networkd systemd-resolved',
        f'--customize-hook=chroot "$1" systemctl mask {MASKED}',
        '--customize-hook=touch "$1/etc/.updated" "$1/var/.updated"',
        '--customize-hook=chroot "$1" grub-mkimage --format=i386-pc --output=/boot/core.img'
        ' "--prefix=(hd0,msdos1)/boot/grub" biosdisk part_msdos ext2 normal linux boot',
        '--customize-hook=rm "$1/etc/apt/apt.conf.d/99mmdebstrap"',
    )
    write(debs / "Packages", run("apt-ftparchive", "packages", ".", cwd=debs))
    for path, content in FILES.items():
        write(tree / path, content)
    run("ln", "-sf", "../run/systemd/resolve/stub-resolv.conf", tree / "etc/resolv.conf")
    run("rm", "-f", tree / "var/lib/dbus/machine-id")


def make_image(suite: str, out: Path) -> None:
    tree = out / "tree"
    raw = out / "disk.raw"
    make_tree(suite, tree)
    run("truncate", f"--size={ROOT_START + ROOT_SIZE}", raw)
    run("sfdisk", raw, stdin=f"start={ROOT_START // SECTOR}, type=linux, bootable\n")
    layout = f"offset={ROOT_START},lazy_itable_init=0"
    run("mkfs.ext4", "-F", "-L", "root", "-E", layout, "-d", tree, raw, f"{ROOT_SIZE >> 10}k")
    with raw.open("r+b") as disk:
        # GRUB's first stage looks for its second in the next sector, unless it is told otherwise.
        disk.write((tree / "usr/lib/grub/i386-pc/boot.img").read_bytes()[:BOOT_CODE])
        disk.seek(SECTOR)
        disk.write((tree / "boot/core.img").read_bytes())
    run("qemu-img", "convert", "-f", "raw", "-O", "qcow2", raw, out / "disk.qcow2")
    run("rm", "-rf", "--one-file-system", tree, raw)


def build_vm_debian_12(out: Path) -> None:
    make_image("bookworm", out)


def build_vm_debian_13(out: Path) -> None:
    make_image("trixie", out)


def build_vm_wg(out: Path) -> None:
    extract("bookworm", out / "tree", "wireguard-tools")
    copy(out / "tree/usr/bin/wg", out / "wg")
    run("rm", "-rf", "--one-file-system", out / "tree")


BUILDERS = {"debian-12": build_vm_debian_12, "debian-13": build_vm_debian_13}


def debian(name: str) -> Path:
    return cached(BUILDERS[name]) / "disk.qcow2"


def wg() -> Path:
    """WireGuard's own tool, which cloud images lack. It needs only the C library."""
    return cached(build_vm_wg) / "wg"
