"""Debian machines dressed as other systems, with real dnf on local repositories."""

import functools
import os
import platform
from pathlib import Path

from lab import addresses as at
from lab.assets import build_assets, debian, rpms
from lab.assets.cache import cached
from lab.machine import Machine, install

SYSTEMS = {
    "ubuntu-22.04": ("ubuntu", "22.04", "Ubuntu 22.04.5 LTS"),
    "ubuntu-24.04": ("ubuntu", "24.04", "Ubuntu 24.04.3 LTS"),
    "rhel-8": ("rhel", "8.10", "Red Hat Enterprise Linux 8.10 (Ootpa)"),
    "rocky-9": ("rocky", "9.6", "Rocky Linux 9.6 (Blue Onyx)"),
    "alma-10": ("almalinux", "10.0", "AlmaLinux 10.0 (Purple Lion)"),
    "amzn-2023": ("amzn", "2023", "Amazon Linux 2023.9"),
}
REPOSITORY = f"""[base]
name=base
baseurl=https://{at.APT_HOST}/rpm
gpgcheck=1
gpgkey=https://{at.APT_HOST}/rpm/gpg
"""


def link(path: Path, target: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.resolve() != target.resolve():
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        draft.symlink_to(target)
        draft.rename(path)


@functools.cache
def serve_rpms() -> None:
    """Few tests need them, so they are added to the lab's sites on first use."""
    sites = build_assets().sites
    inputs = (cached(debian.build_base), cached(debian.build_runtime))
    built = cached(rpms.build_rpm_repositories, *inputs)
    link(sites[at.APT_HOST] / "rpm", built / "distribution")
    for family in ("rhel", "centos"):
        folder = sites[at.DOCKER_HOST] / "linux" / family
        link(folder / "gpg", built / "gpg")
        for release in rpms.RELEASES:
            link(folder / release / platform.machine() / "stable", built / "stable")


def dress(machine: Machine, system: str) -> None:
    name, version, pretty = SYSTEMS[system]
    if name != "ubuntu":
        serve_rpms()
        install(machine, "dnf", "rpm")
        machine.write("/etc/yum.repos.d/base.repo", REPOSITORY)
        machine.write("/etc/dnf/vars/releasever", version.split(".")[0])
        # Debian's rpm keeps its database in the user's home, and services have none.
        machine.write("/etc/rpm/macros", "%_dbpath /var/lib/rpm\n")
        machine.sh("rm /usr/bin/apt-get /usr/bin/apt-cache /usr/bin/dpkg-query")
    text = f'NAME="{pretty}"\nID="{name}"\nVERSION_ID="{version}"\nPRETTY_NAME="{pretty}"\n'
    machine.write("/etc/os-release", text)
