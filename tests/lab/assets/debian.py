"""Everything that comes from Debian's archive."""

from pathlib import Path

from lab.assets.cache import copy
from lab.host import ARCH, FOREIGN_ARCH, run

INSTALLED = (
    "ca-certificates,curl,dbus,iperf3,iproute2,iputils-ping,netcat-openbsd,procps,systemd,"
    "systemd-sysv"
)
INSTALLABLE = (
    "apparmor cloud-init containerd dnf fapolicyd firewalld iptables kmod lintian network-manager"
    " nftables openssh-server rpm runc squid-openssl sudo tcpdump ufw"
)


def mirror() -> list[str]:
    """The host's Debian mirror if it has one. With none named, mmdebstrap uses its default."""
    found = run(
        "apt-get", "indextargets", "--format=$(REPO_URI)", "Origin: Debian", "Label: Debian"
    )
    return [uri for uri in found.split() if uri.startswith("http")][:1]


def mirror_settings() -> list[str]:
    """How the host's apt reaches that mirror, and whether it takes it for a frozen snapshot."""
    settings = ("http::Proxy", "https::Proxy", "Check-Valid-Until", "Check-Date")
    dump = run("apt-config", "dump", "--no-empty", *(f"Acquire::{each}" for each in settings))
    return [f"--aptopt={line}" for line in dump.splitlines()]


def mmdebstrap(suite: str, target: Path, *options: str) -> None:
    run(
        *("unshare", "--mount", "mmdebstrap", "--mode=root", "--format=directory"),
        "--keyring=/usr/share/keyrings/debian-archive-keyring.gpg",
        '--aptopt=Acquire::Retries "3"',
        *mirror_settings(),
        *options,
        suite,
        target,
        *mirror(),
    )


def extract(suite: str, target: Path, packages: str, arch: str = ARCH) -> None:
    """Unpack packages and their dependencies, running none of their scripts."""
    options = ("--variant=extract", "--skip=check/qemu", f"--architectures={arch}")
    mmdebstrap(suite, target, *options, f"--include={packages}")


def build_base(out: Path) -> None:
    """A machine's root filesystem in `root`, and the packages that it may add in `debs`."""
    (out / "debs/partial").mkdir(parents=True)
    mmdebstrap(
        "bookworm",
        out / "root",
        "--variant=apt",
        f"--include={INSTALLED}",
        "--dpkgopt=path-exclude=/usr/share/doc/*",
        "--dpkgopt=path-exclude=/usr/share/locale/*",
        "--dpkgopt=path-exclude=/usr/share/man/man*/*",
        "--customize-hook=APT_CONFIG=$MMDEBSTRAP_APT_CONFIG apt-get install --yes --download-only"
        f" -o Dir::Cache::archives={out}/debs {INSTALLABLE}",
        # A bundle takes these with all that they need on a bare system.
        "--customize-hook=APT_CONFIG=$MMDEBSTRAP_APT_CONFIG apt-get install --yes --download-only"
        f" -o Dir::Cache::archives={out}/debs -o Dir::State::status=/dev/null"
        " apparmor iproute2 iptables kmod nftables",
        '--customize-hook=chroot "$1" useradd --create-home --shell /bin/bash user',
        '--customize-hook=rm "$1/etc/apt/apt.conf.d/99mmdebstrap"',
    )


def build_tools(out: Path) -> None:
    # Installing docker-registry on the host would start it as a service.
    extract("bookworm", out / "registry", "docker-registry")
    extract("bookworm", out / "iptables", "iptables")
    for arch in (ARCH, FOREIGN_ARCH):
        extract("bookworm", out / f"busybox-{arch}", "busybox-static", arch)


def build_runtime(out: Path) -> None:
    """Sid's containerd, which is recent enough for the cluster and runs on bookworm, and runc."""
    extract("sid", out / "sid", "containerd")
    # Newer builds of runc need a newer libc or libseccomp than a machine has.
    extract("bookworm", out / "bookworm", "runc")
    for program in ("containerd", "containerd-shim-runc-v2", "ctr"):
        copy(out / "sid/usr/bin" / program, out / "bin" / program)
    copy(out / "sid/usr/lib/systemd/system/containerd.service", out / "containerd.service")
    copy(out / "bookworm/usr/sbin/runc", out / "runc")
    run("rm", "-rf", "--one-file-system", out / "sid", out / "bookworm")
