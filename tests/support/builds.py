"""A later release of nodegraft, as a download and as a package, made from the lab's own binary."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from lab import addresses as at
from lab.assets.cache import sha256
from lab.assets.repositories import index
from lab.host import TESTS, locked, run, write
from lab.instance import Lab
from lab.machine import Machine
from support.workstation import BINARY

PACKAGING = TESTS.parent / "packaging"
REPOSITORY = f"https://{at.APT_HOST}/nodegraft"


@dataclass(frozen=True)
class Build:
    url: str
    sha256: str
    version: str
    file: Path
    """On the host."""


@dataclass(frozen=True)
class Packages:
    older: str
    newer: str

    def install(self, machine: Machine, version: str) -> None:
        """Add the repository, and put that package in the place of the lab's binary."""
        key = "/etc/apt/keyrings/nodegraft.asc"
        source = f"deb [signed-by={key}] {REPOSITORY} bookworm main\n"
        machine.write("/etc/apt/sources.list.d/nodegraft.list", source)
        machine.sh(f"curl -fsS -o {key} {REPOSITORY}/key.asc; apt-get -qq update --error-on=any")
        machine.sh(f"rm -f {BINARY}; apt-get -qqy --allow-downgrades install nodegraft={version}")


def version_of(binary: Path) -> str:
    return run(binary, "--version").split()[1]


def with_next_version(binary: Path) -> bytes:
    """The same program, in which the patch number is one higher wherever it names its version."""
    old = version_of(binary)
    line, _, patch = old.rpartition(".")
    new = f"{line}.{int(patch) + 1}"
    assert len(new) == len(old), f"{new} does not fit in the place of {old}"
    # Not the end of a dependency's folder, nor part of an address.
    own = re.escape(old)
    return re.sub(
        rf"{own}(?<![-\d]{own})(?<!\d\.{own})".encode(), new.encode(), binary.read_bytes()
    )


def publish_build(lab: Lab) -> Build:
    """Every machine can download it. It is made once for the lab."""
    file = lab.published / "nodegraft-next"
    with locked(file.with_suffix(".lock")):
        if not file.exists():
            write(file, with_next_version(lab.product), 0o755)
    return Build(f"https://{at.APT_HOST}/{file.name}", sha256(file), version_of(file), file)


def publish_packages(lab: Lab) -> Packages:
    """The lab's binary and `publish_build`'s, in a signed apt repository."""
    newer = publish_build(lab)
    root = lab.published / "nodegraft"
    with locked(root.with_suffix(".lock")), tempfile.TemporaryDirectory() as work:
        if not (root / "key.asc").exists():
            for binary in (lab.product, newer.file):
                run("env", "LEVEL=0", PACKAGING / "build", binary, work)
            (root / "pool").mkdir(parents=True, exist_ok=True)
            run("mv", *Path(work).glob("*.deb"), root / "pool")
            write(root / "key.asc", index(root, "pool", "main", "nodegraft"))
    return Packages(version_of(lab.product), newer.version)
