"""Runs nodegraft on this host, which only commands that change nothing may do."""

import subprocess
from collections.abc import Sequence

from lab.host import ENVIRONMENT
from lab.product import product_binary

HARMLESS = ("cloud-init", "config")
NOBODY = 65534


def run_locally(
    *arguments: str, stdin: str = "", limits: Sequence[str] = ()
) -> subprocess.CompletedProcess[str]:
    """As a user with no privileges, and with no network. `limits` are prlimit's options."""
    assert arguments[0] in HARMLESS, f"run `{arguments[0]}` on a lab machine"
    isolate = ("unshare", "--net", "prlimit", *limits)
    become = ("setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups")
    # That user may have no right to the directories that lead to the binary.
    with product_binary().open("rb") as binary:
        return subprocess.run(
            [*isolate, *become, f"/proc/self/fd/{binary.fileno()}", *arguments],
            input=stdin,
            env=ENVIRONMENT,
            cwd="/",
            pass_fds=[binary.fileno()],
            capture_output=True,
            text=True,
            timeout=120,
        )
