"""A machine's disk: an overlay on the cached root filesystem, with a /var of its own."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from lab import addresses as at
from lab import tuning
from lab.assets import Assets
from lab.host import run, write
from lab.process import Daemon, Namespace

MASKED = (
    # These would act on the host's kernel or devices.
    "fstrim.timer",
    "e2scrub_all.timer",
    "e2scrub_reap.service",
    "proc-sys-fs-binfmt_misc.automount",
    "proc-sys-fs-binfmt_misc.mount",
    "dev-hugepages.mount",
    "sys-fs-fuse-connections.mount",
    "sys-kernel-config.mount",
    "sys-kernel-debug.mount",
    "sys-kernel-tracing.mount",
    "systemd-binfmt.service",
    "systemd-modules-load.service",
    "systemd-pstore.service",
    "systemd-sysctl.service",
    "systemd-udevd.service",
    # These would disturb a test, or have no terminal to use.
    "apt-daily.timer",
    "apt-daily-upgrade.timer",
    "dpkg-db-backup.timer",
    "console-getty.service",
    "getty.target",
)

SYSCTL_UNIT = """\
[Unit]
Description=Apply sysctl.d to the settings that a lab machine may change
DefaultDependencies=no
Before=sysinit.target

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=-/usr/sbin/sysctl --quiet --system
"""

CONTAINERD_SETTINGS = """\
# A lab machine lacks CAP_SYS_RESOURCE, so it cannot lower a container's OOM score.
version = 2

[plugins."io.containerd.grpc.v1.cri"]
restrict_oom_score_adj = true
"""

# Without CAP_SYS_BOOT systemd ends every shutdown by exiting, so only this tells a reboot apart.
RESET_HOOK = """\
#!/bin/sh
[ "$1" != reboot ] || echo >/dev/reset
"""

APT_KEY = "usr/share/keyrings/lab-archive-keyring.asc"

# /var is in memory for two reasons. containerd cannot stack overlays on an overlay, and
# kubelet would report DiskPressure whenever the host's disk was nine tenths full.
MOUNT = """
cd "$1"
mount -t overlay -o "$3,upperdir=$1/changes,workdir=$1/work" overlay root
mount -t tmpfs -o "size=16g,mode=755$4" var root/var
cp -a "$2/." root/var
rm -f root/var/lib/dbus/machine-id
"""
HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")
"""Where tmpfs has them, it takes a large file four times as fast."""


@dataclass(frozen=True)
class Image:
    """What a disk starts with. Machines share its files, and so the memory that caches them."""

    layers: tuple[Path, ...]
    """The topmost first."""
    var: Path

    @classmethod
    def of(cls, assets: Assets) -> "Image":
        """The root filesystem alone."""
        return cls((assets.root_filesystem,), assets.root_filesystem / "var")

    @classmethod
    def with_binary(cls, assets: Assets, binary: Path, directory: Path) -> "Image":
        """The root filesystem and nodegraft. `directory` is filled unless it exists."""
        if not directory.exists():
            draft = directory.with_suffix(".draft")
            shutil.copyfile(binary, write(draft / "usr/local/bin/nodegraft", b"", 0o755))
            open_directories(draft)
            draft.rename(directory)
        return cls((directory, assets.root_filesystem), assets.root_filesystem / "var")

    def with_snapshot(self, directory: Path) -> "Image":
        """This image, with what `Disk.snapshot` has saved of a disk that started from it."""
        return Image((directory / "changes", *self.layers), directory / "var")


def open_directories(tree: Path) -> None:
    """Whatever the umask. A layer's directories lend their modes to the merged ones."""
    for directory, _, _ in tree.walk():
        directory.chmod(0o755)


@dataclass(frozen=True)
class Disk:
    directory: Path

    @property
    def mounts(self) -> Namespace:
        return Namespace(Daemon(self.directory / "disk.pid"), "mount")

    @property
    def root(self) -> Path:
        """Empty, except inside `mounts`."""
        return self.directory / "root"

    def create(
        self, assets: Assets, image: Image, name: str, address: str, ca: Path, *, volatile: bool
    ) -> None:
        """A `volatile` disk ignores fsync and has `tuning`, which only a benchmark can tell."""
        base = assets.root_filesystem
        changes = self.directory / "changes"
        bundle = "etc/ssl/certs/ca-certificates.crt"
        source = f"deb [signed-by=/{APT_KEY}] http://{at.APT_HOST}/debian bookworm main\n"
        files = {
            "etc/hostname": f"{name}\n",
            "etc/hosts": f"127.0.0.1 localhost\n::1 localhost\n{address} {name}\n",
            "etc/resolv.conf": f"nameserver {at.DNS}\n",
            "etc/machine-id": "",
            "etc/apt/sources.list": source,
            APT_KEY: (assets.sites[at.APT_HOST] / "key.asc").read_text(),
            bundle: (base / bundle).read_text() + ca.read_text(),
            "usr/local/share/ca-certificates/lab.crt": ca.read_text(),
            "etc/containerd/config.d/10-lab.toml": CONTAINERD_SETTINGS,
            "etc/systemd/system/lab-sysctl.service": SYSCTL_UNIT,
        }
        masks = [f"etc/systemd/system/{unit}" for unit in MASKED]
        if volatile:
            files |= tuning.FILES
            masks += tuning.MASKS
        for path, content in files.items():
            write(changes / path, content)
        write(changes / "usr/lib/systemd/system-shutdown/lab-reset", RESET_HOOK, 0o755)
        for path in masks:
            (changes / path).parent.mkdir(exist_ok=True)
            (changes / path).symlink_to("/dev/null")
        units = changes / "etc/systemd/system"
        (units / "sysinit.target.wants").mkdir()
        (units / "sysinit.target.wants/lab-sysctl.service").symlink_to("../lab-sysctl.service")
        open_directories(changes)

        self.root.mkdir()
        (self.directory / "work").mkdir()
        self.mounts.create()
        options = f"lowerdir={':'.join(map(str, image.layers))}{',volatile' if volatile else ''}"
        pages = ",huge=within_size" if volatile and HUGE_PAGES.exists() else ""
        self.mounts.run("sh", "-ec", MOUNT, "sh", self.directory, image.var, options, pages)

    def snapshot(self, directory: Path) -> None:
        """Take away all that has been written. The machine must be off, and never boots again."""
        draft = directory.with_suffix(".draft")
        run("rm", "-rf", draft)
        draft.mkdir()
        self.mounts.run("cp", "-a", self.root / "var", draft)
        run("cp", "-al", self.directory / "changes", draft)
        draft.rename(directory)
