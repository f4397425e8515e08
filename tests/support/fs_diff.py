"""A survey of a whole machine, and the reasons for which two of them may differ."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from lab.machine import Machine
from support.driver import differences
from support.uninstall import mount_points

Reasons = Mapping[str, tuple[str, ...]]
"""Why a path may differ, with the globs of such paths. A glob covers what is below it too."""

TREES = "/ /var /run -xdev -ignore_readdir_race"
# eth0's link-local address gets its route some time after the boot.
SETTINGS = """
for family in 4 6; do
    ip -$family rule | sed "s/^/rule$family /"
    ip -$family route show table all | sed "/^local fe80.* dev eth0/d; s/^/route$family /"
done
ip -brief link | sed 's/[@ ].*//; s/^/link /'
ip netns list | sed 's/^/namespace /'
sysctl net.ipv4.ip_forward vm.overcommit_memory vm.panic_on_oom kernel.panic kernel.panic_on_oops
"""


def tree(machine: Machine) -> dict[str, str]:
    """Type, mode, owner, and content or target by path."""
    listing = machine.sh(rf"find {TREES} -printf '%p\t%M %u:%g %l\0'")
    entries = dict(each.rsplit("\t", 1) for each in listing.split("\0")[:-1])
    # A file of the journal or of systemd may be gone before it is read.
    sums = machine.sh(f"find {TREES} -type f -exec cksum --zero {{}} + || true")
    for line in sums.split("\0")[:-1]:
        digest, _, path = line.split(" ", 2)
        entries[path] = entries.get(path, "") + digest
    return entries


def firewall(machine: Machine) -> list[str]:
    """In order. An empty built-in chain that accepts is the same as none."""
    lines = []
    table = ""
    for binary in ("iptables-save", "ip6tables-save"):
        for line in machine.sh(f"! command -v {binary} >/dev/null || {binary}").splitlines():
            if line.startswith("*"):
                table = line[1:]
            elif not re.match(r"#|COMMIT|:\w+ ACCEPT", line):
                lines.append(f"{binary} {table} {re.sub(r' \[\d+:\d+]$', '', line)}")
    tables = machine.sh("! command -v nft >/dev/null || nft list tables").splitlines()
    lines += [f"nft {each}" for each in tables if "nodegraft" in each]
    return sorted(lines, key=lambda line: line.split()[:2])


@dataclass(frozen=True)
class Snapshot:
    files: dict[str, str]
    packages: set[str]
    settings: list[str]
    """Firewall rules, routes, routing rules, links, sysctls and mounts."""


def snapshot(machine: Machine) -> Snapshot:
    settings = firewall(machine) + machine.sh(SETTINGS).splitlines()
    settings += [f"mount {each}" for each in sorted(mount_points(machine))]
    packages = set(machine.sh(r"dpkg-query --show --showformat='${Package}\n'").split())
    return Snapshot(tree(machine), packages, settings)


def files_of(machine: Machine, packages: set[str]) -> set[str]:
    listing = machine.run("dpkg-query", "--listfiles", *packages).stdout if packages else ""
    paths = {each for each in listing.splitlines() if each.startswith("/")}
    # /sbin and /lib are links into /usr.
    return paths | {f"/usr{each}" for each in paths}


def unexplained(machine: Machine, before: Snapshot, after: Snapshot, reasons: Reasons) -> list[str]:
    """The paths that differ for none of the reasons, and belong to no package that was added."""
    paths = differences(before.files, after.files)
    paths -= files_of(machine, after.packages - before.packages)
    for reason, globs in reasons.items():
        covered = {
            path
            for path in paths
            if any(fnmatchcase(path, glob) or fnmatchcase(path, f"{glob}/*") for glob in globs)
        }
        print(f"{len(covered):5} paths: {reason}")
        paths -= covered
    return [
        f"{path}: {before.files.get(path)} -> {after.files.get(path)}" for path in sorted(paths)
    ]
