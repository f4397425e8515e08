"""Processes that outlive the command that started them, and the namespaces that they hold."""

import os
import signal
import socket
import subprocess
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lab.host import ENVIRONMENT, LabError, run, wait_for, write

DETACH = 'log=$1; shift; setsid "$@" </dev/null >>"$log" 2>&1 & echo $!'


def identity(pid: int) -> str | None:
    """Text that no other process will ever share, or None if this one has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    state, threads, started = fields[0], fields[17], fields[19]
    if state in "ZX" and int(threads) <= 1:
        return None
    return f"{pid} {started} {Path('/proc/sys/kernel/random/boot_id').read_text()}"


def socket_in(namespace: str | Path, family: int, kind: int, protocol: int = 0) -> socket.socket:
    """A socket of the network namespace at that path. Only a passing thread ever enters it."""

    def make() -> socket.socket:
        with open(namespace, "rb") as handle:
            os.setns(handle, os.CLONE_NEWNET)
        return socket.socket(family, kind, protocol)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(make).result()


@dataclass(frozen=True)
class Daemon:
    """A process known by a file, so that any later command can find it and no other."""

    record: Path

    @property
    def log(self) -> Path:
        return self.record.with_suffix(".log")

    def find(self) -> int | None:
        try:
            recorded = self.record.read_text()
        except FileNotFoundError:
            return None
        pid = int(recorded.split()[0])
        return pid if identity(pid) == recorded else None

    @property
    def pid(self) -> int:
        if pid := self.find():
            return pid
        raise self._not_running()

    def last_output(self) -> str:
        return self.log.read_text(errors="replace")[-3000:] if self.log.exists() else ""

    def _not_running(self) -> LabError:
        name = f"{self.record.parent.name}/{self.record.stem}"
        return LabError(f"{name} is not running\n{self.last_output()}".strip())

    def adopt(self, pid: int) -> None:
        if not (found := identity(pid)):
            raise self._not_running()
        write(self.record, found)

    def start(self, *command: str | Path, environment: Mapping[str, str] = ENVIRONMENT) -> None:
        """Does nothing if it is running."""
        if not self.find():
            self.record.parent.mkdir(parents=True, exist_ok=True)
            shell = ["sh", "-c", DETACH, "sh", self.log, *command]
            self.adopt(int(subprocess.check_output(shell, env=environment, cwd="/")))

    def wait_until(self, what: str, probe: Callable[[], object], timeout: float = 120) -> None:
        """Wait for a sign of life, but fail at once, with the log, if the process ends."""
        wait_for(what, lambda: self.pid and probe(), timeout)

    def kill(self, meanwhile: Callable[[], None] = lambda: None) -> None:
        def ended() -> bool:
            meanwhile()
            return not self.find()

        if pid := self.find():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            wait_for(f"process {pid} ({self.record}) to end", ended)
        self.record.unlink(missing_ok=True)


@dataclass(frozen=True)
class Namespace:
    """Kept alive by an idle process, which leaves nothing in the host's mount table."""

    holder: Daemon
    kind: Literal["net", "mount"] = "net"

    @property
    def path(self) -> str:
        return f"/proc/{self.holder.pid}/ns/{'mnt' if self.kind == 'mount' else self.kind}"

    def create(self) -> None:
        self.holder.start("unshare", f"--{self.kind}", "--propagation=slave", "sleep", "infinity")
        comm = Path(f"/proc/{self.holder.pid}/comm")
        self.holder.wait_until("a new namespace", lambda: comm.read_text() == "sleep\n")

    def command(self, *command: str | Path) -> list[str]:
        return ["nsenter", f"--{self.kind}={self.path}", "--", *map(str, command)]

    def run(self, *command: str | Path, stdin: str = "") -> str:
        return run(*self.command(*command), stdin=stdin)

    def ip(self, *lines: str) -> None:
        self.run("ip", "-batch", "-", stdin="\n".join(lines) + "\n")

    def nft(self, rules: str) -> None:
        self.run("nft", "--file", "-", stdin=rules)

    def wait_for_listener(self, daemon: Daemon, address: str) -> None:
        query = ("ss", "--no-header", "--listening", "--tcp", "--numeric", "src", address)
        daemon.wait_until(f"a listener at {address}", lambda: self.run(*query))
