"""One Debian machine: its power, and the commands run on it."""

import hashlib
import json
import os
import pickle
import shlex
import signal
import subprocess
import sys
import uuid
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from lab import cgroups
from lab.assets.enter import enter_binary
from lab.disk import Disk
from lab.host import ENVIRONMENT, PYTHON_ENVIRONMENT, LabError, locked, wait_for, write
from lab.network import Link
from lab.process import Daemon, Namespace
from lab.traffic import Traffic

USER = "user"
"""An account with no privileges."""

SYSTEMD = ("/lib/systemd/systemd",)
POWER_OFF = signal.SIGRTMIN + 4
IDLE = ("/usr/bin/env", "--ignore-signal=CHLD", "/bin/sleep", "infinity")
WRITE = 'mkdir -p "${1%/*}/" && install -m "$2" /dev/stdin "$1.lab" && mv -T "$1.lab" "$1"'
BOOT = (sys.executable, "-SP", "-m", "lab.container.boot")
AWAIT_RESET = 'read -r _ <"$1" && exec "$2" -m lab.reset "$3"'


def power_switch(directory: Path) -> AbstractContextManager[None]:
    """Keeps a machine that reboots itself from coming back while a test cuts its power."""
    return locked(directory / "power.lock") if directory.exists() else nullcontext()


def power_off(directory: Path) -> None:
    """End every process of the machine kept in `directory`, with no warning."""
    with power_switch(directory):
        end_processes(directory)


def end_processes(directory: Path) -> None:
    Daemon(directory / "reset.pid").kill()
    record = directory / "cgroups.json"
    groups = [Path(each) for each in json.loads(record.read_text())] if record.exists() else []
    Daemon(directory / "init.pid").kill(meanwhile=lambda: cgroups.thaw(groups))
    if groups:
        cgroups.remove(groups)
        record.unlink()


@dataclass(frozen=True)
class Machine:
    name: str
    lab_name: str
    directory: Path
    link: Link
    traffic: Traffic
    """What the servers saw of this machine, and the faults that they show it."""

    @property
    def address(self) -> str:
        return self.link.address

    @property
    def source_address(self) -> str:
        """The address that servers see: the router's, behind a NAT."""
        return self.link.source_address

    @property
    def disk(self) -> Disk:
        return Disk(self.directory)

    @property
    def identifier(self) -> str:
        """Its /etc/machine-id, which is empty until the first boot."""
        record = self.directory / "changes/etc/machine-id"
        return record.read_text().strip() if record.exists() else ""

    @property
    def serial_number(self) -> str:
        """Its firmware's, which stays with the machine whatever is on the disk."""
        return hashlib.sha256(f"{self.directory} {self.address}".encode()).hexdigest()[:16]

    @property
    def root(self) -> Path:
        """Where the host sees its files, while it runs."""
        return Path(f"/proc/{self._init.pid}/root")

    @property
    def _init(self) -> Daemon:
        return Daemon(self.directory / "init.pid")

    @property
    def is_on(self) -> bool:
        return self._init.find() is not None

    @property
    def network(self) -> Namespace:
        return Namespace(Daemon(self.directory / "network.pid"))

    @property
    def _resetter(self) -> Daemon:
        """Waits for the machine to ask for a reboot, and then calls `reset`."""
        return Daemon(self.directory / "reset.pid")

    @property
    def reboots(self) -> int:
        """How often it has rebooted itself. Each counts once commands can run again."""
        record = self.directory / "reboots"
        return int(record.read_text()) if record.exists() else 0

    def power_off(self) -> None:
        with power_switch(self.directory):
            self._power_off()

    def _power_off(self) -> None:
        # The cable goes first: a machine that loses power closes no connection.
        self.link.disconnect()
        end_processes(self.directory)
        self.network.holder.kill()

    def _watch_reset_line(self) -> Path:
        """Returns the pipe that the machine writes to as the last step of a reboot."""
        line = self.directory / "reset"
        if not line.exists():
            os.mkfifo(line)
        saved = write(self.directory / "machine.pickle", pickle.dumps(self))
        command = ("sh", "-c", AWAIT_RESET, "sh", line, sys.executable, saved)
        self._resetter.start(*command, environment=PYTHON_ENVIRONMENT)
        return line

    def _power_on(self, init: tuple[str, ...], reboots: int) -> None:
        self._power_off()
        self.network.create()
        self.link.connect(self.network)
        groups = cgroups.plan(f"nodegraft-lab.{self.lab_name}.{self.name}")
        write(self.directory / "cgroups.json", json.dumps(list(groups.values()), default=str))
        cgroups.create(groups)
        description = {
            "name": self.name,
            "serial_number": self.serial_number,
            "boot_id": uuid.uuid5(uuid.NAMESPACE_OID, f"{self.serial_number} {reboots}"),
            "reset": self._watch_reset_line(),
            "root": self.disk.root,
            "console": self._init.log,
            "cgroups": groups,
            "namespaces": [self.network.path, self.disk.mounts.path],
            "init": init,
        }
        started = subprocess.run(
            BOOT,
            input=json.dumps(description, default=str),
            env=PYTHON_ENVIRONMENT,
            capture_output=True,
            text=True,
        )
        if not started.stdout:
            raise LabError(f"{self.name} did not start:\n{started.stderr}")
        self._init.adopt(int(started.stdout))

    def start_without_systemd(self) -> None:
        """Let commands run on the disk with no service manager, as an image build does."""
        with power_switch(self.directory):
            self._power_on(IDLE, self.reboots)

    def _start_systemd(self, reboots: int) -> None:
        self._power_on(SYSTEMD, reboots)
        control = self.root / "run/systemd/private"
        self._init.wait_until(f"{self.name} to start", control.exists)

    def power_on(self) -> None:
        """Cut the power if it is on, start systemd, and wait only until that takes orders."""
        with power_switch(self.directory):
            self._start_systemd(self.reboots)

    def reset(self) -> None:
        """What the hardware does when the machine's own shutdown ends in a reboot."""
        wait_for(f"{self.name} to shut down", lambda: not self.is_on, 120)
        with power_switch(self.directory):
            # That is this process, which the power cut would otherwise end.
            self._resetter.record.unlink()
            reboots = self.reboots + 1
            self._start_systemd(reboots)
            write(self.directory / "reboots", str(reboots))

    def wait_for_reboots(self, count: int, timeout: float = 240) -> None:
        """Until it has rebooted itself that often in all, and has finished starting."""
        try:
            wait_for(f"{self.name} to reboot itself", lambda: self.reboots >= count, timeout)
        except LabError as error:
            error.add_note(self._resetter.last_output())
            raise
        self._wait_for_services()

    def shut_down(self) -> None:
        """Let systemd stop every service, as the power button does."""
        if self.is_on:
            os.kill(self._init.pid, POWER_OFF)
            wait_for(f"{self.name} to shut down", lambda: not self.is_on, 120)
        self.power_off()

    def boot(self) -> None:
        """Power it on, and wait for systemd to finish starting."""
        self.power_on()
        self._wait_for_services()

    def _wait_for_services(self) -> None:
        bus = self.root / "run/dbus/system_bus_socket"
        self._init.wait_until(f"{self.name} to boot", bus.exists)
        # A service that waits for something, in an outage say, does not make the boot a failure.
        self.run("timeout", "30", "systemctl", "is-system-running", "--wait", check=False)
        self.run("systemctl", "is-active", "basic.target")

    reboot = boot

    def command(
        self, *command: str, user: str = "root", env: Mapping[str, str] | None = None
    ) -> list[str]:
        """The host's command line that runs `command` here."""
        pid = self._init.pid
        home = "/root" if user == "root" else f"/home/{user}"
        variables = {"PATH": ENVIRONMENT["PATH"], "LANG": "C.UTF-8", "HOME": home, "USER": user}
        assignments = [f"{key}={value}" for key, value in {**variables, **(env or {})}.items()]
        become = [f"--reuid={user}", f"--regid={user}", "--init-groups", "--pdeathsig=keep"]
        return [
            str(enter_binary()),
            str(pid),
            *map(str, cgroups.memberships(pid).values()),
            "--",
            *([] if user == "root" else ["/usr/bin/setpriv", *become]),
            *("/usr/bin/env", f"--chdir={home}", *assignments, *command),
        ]

    def run(
        self,
        *command: str,
        stdin: str = "",
        check: bool = True,
        user: str = "root",
        env: Mapping[str, str] | None = None,
        timeout: float = 300,
    ) -> subprocess.CompletedProcess[str]:
        """Run a command to its end. With `check`, a failure raises LabError with its output."""
        with self.spawn(*command, user=user, env=env) as process:
            try:
                stdout, stderr = process.communicate(stdin, timeout)
            except subprocess.TimeoutExpired as late:
                output = (late.stderr or b"").decode(errors="replace")
                problem = f"`{' '.join(command)}` on {self.name} took over {timeout:g} s"
                raise LabError(f"{problem}:\n{output}") from None
            finally:
                process.kill()
        return self._outcome(command, process.returncode, stdout, stderr, check=check)

    def _outcome(
        self, command: tuple[str, ...], code: int, stdout: str, stderr: str, *, check: bool
    ) -> subprocess.CompletedProcess[str]:
        if check and code != 0:
            problem = f"`{' '.join(command)}` on {self.name} exited with {code}"
            raise LabError(f"{problem}:\n{stdout[-4000:]}{stderr[-8000:]}")
        return subprocess.CompletedProcess(command, code, stdout, stderr)

    def spawn(
        self, *command: str, user: str = "root", env: Mapping[str, str] | None = None
    ) -> subprocess.Popen[str]:
        """Start a command with three pipes. `terminate` and `kill` reach it."""
        return subprocess.Popen(
            self.command(*command, user=user, env=env),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="surrogateescape",
        )

    def sh(self, script: str, *, timeout: float = 300) -> str:
        """Run a bash script that stops at its first failure, and return its trimmed output."""
        return self.run("bash", "-eo", "pipefail", "-c", script, timeout=timeout).stdout.strip()

    def read(self, path: str) -> str:
        return self.run("cat", path).stdout

    def write(self, path: str, content: str | bytes, mode: int = 0o644) -> None:
        """Replace a file in one step, making its directory if need be. `path` is absolute."""
        data = content.encode(errors="surrogateescape") if isinstance(content, str) else content
        command = self.command("sh", "-c", WRITE, "sh", path, f"{mode:o}")
        result = subprocess.run(command, input=data, capture_output=True, timeout=300)
        if result.returncode != 0:
            raise LabError(f"cannot write {path} on {self.name}: {result.stderr!r}")

    def exists(self, path: str) -> bool:
        return self.sh(f"if [ -e {shlex.quote(path)} ]; then echo yes; fi") == "yes"

    def journal(self, *units: str) -> str:
        """The messages of every boot, from these units or from all."""
        selection = [f"--unit={unit}" for unit in units]
        return self.run("journalctl", "--no-pager", "--output=short-precise", *selection).stdout


def install(machine: Machine, *packages: str) -> None:
    quiet = "DEBIAN_FRONTEND=noninteractive apt-get -qq -y --no-install-recommends"
    machine.sh(f"apt-get -qq update; {quiet} install {' '.join(packages)}")
