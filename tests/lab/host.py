"""Where things are on the host, and how its programs are run."""

import fcntl
import os
import platform
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

TESTS = Path(__file__).resolve().parent.parent
CACHE = Path("/var/cache/nodegraft-lab")
TOOLS = CACHE / "env/python/bin"
ARCH, FOREIGN_ARCH = ("arm64", "amd64") if platform.machine() == "aarch64" else ("amd64", "arm64")

CLUSTER_VERSION = "1.34.3"
KUBERNETES_VERSIONS = ("1.33.4", CLUSTER_VERSION)

ENVIRONMENT = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "LANG": "C.UTF-8",
    "AWS_EC2_METADATA_DISABLED": "true",
}
"""For everything that runs in the lab: none of the host's proxies, CAs or credentials."""

PYTHON_ENVIRONMENT = ENVIRONMENT | {"PYTHONPATH": str(TESTS), "PYTHONDONTWRITEBYTECODE": "1"}


class LabError(Exception):
    """The lab could not do what was asked."""


def kubernetes(version: str = CLUSTER_VERSION) -> Path:
    """The prefix where tests/bin/setup installed a Kubernetes release."""
    return CACHE / "env" / f"kubernetes-{version}"


def run(*command: str | Path, stdin: str = "", cwd: Path | None = None) -> str:
    result = subprocess.run(command, input=stdin, cwd=cwd, capture_output=True, text=True)
    if result.returncode != 0:
        words = " ".join(map(str, command))
        raise LabError(f"`{words}` exited with {result.returncode}:\n{result.stderr[-4000:]}")
    return result.stdout


def write(path: Path, content: str | bytes, mode: int = 0o644) -> Path:
    """Replace a file in one step, making its directory if need be."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.new")
    draft.write_bytes(content.encode() if isinstance(content, str) else content)
    draft.chmod(mode)
    return draft.replace(path)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Exclude other processes and other threads. The file exists only while it is held."""
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with path.open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if os.fstat(lock.fileno()).st_nlink == 0:
                continue
            try:
                yield
            finally:
                path.unlink()
            return


def wait_for[T](what: str, probe: Callable[[], T | None], timeout: float = 60) -> T:
    """Return the first true value that `probe` gives."""
    start = time.monotonic()
    pause = 0.01
    while True:
        began = time.monotonic()
        if value := probe():
            return value
        ended = time.monotonic()
        waited = ended - start
        if waited > timeout:
            raise LabError(f"waited {timeout:g} s for {what}")
        # A costly probe is run less often, and so is any in a long wait, to leave the processor to
        # what it waits for.
        slack = min(waited / 20, 0.3)
        time.sleep(max(pause, slack, min(3 * (ended - began), 0.4 + 3 * slack)))
        pause = min(pause * 1.3, 0.1)
