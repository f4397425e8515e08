"""The nodegraft binary that goes onto machines."""

import functools
import os
import subprocess
import sys
from pathlib import Path

from lab.host import CACHE, TESTS, LabError, locked


@functools.cache
def build() -> Path:
    # Under sudo, build as the user who owns the checkout and the toolchain.
    user, group = (int(os.environ.get(name, 0)) for name in ("SUDO_UID", "SUDO_GID"))
    with locked(CACHE / ".product.lock"):
        made = subprocess.run(
            ["make", "-s", "binary"],
            cwd=TESTS.parent,
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            user=user,
            group=group,
        )
    if made.returncode != 0:
        raise LabError("`make binary` failed")
    return TESTS.parent / "target/lab/nodegraft"


def product_binary() -> Path:
    if not (given := os.environ.get("NODEGRAFT_BIN")):
        return build()
    if not Path(given).is_file():
        raise LabError(f"NODEGRAFT_BIN names {given}, which is not a file")
    return Path(given)


def previous_binary() -> Path:
    """The last release, which `make test` builds unless `PREVIOUS_BIN` names it."""
    given = Path(os.environ.get("PREVIOUS_BIN", ""))
    if not given.is_file():
        raise LabError(
            "PREVIOUS_BIN names no file: set it to what tests/bin/previous-release prints"
        )
    return given
