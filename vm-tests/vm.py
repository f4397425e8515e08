"""A machine of the lab that has its own kernel, disk and clock, under QEMU."""

import json
import os
import shlex
import socket
import subprocess
import time
import uuid
from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from lab.host import LabError, run, wait_for
from lab.machine import Machine
from lab.process import Daemon

TIMEOUT = 1200
"""Seconds for any one step. An emulated processor on a busy host is very slow."""
DISK_SIZE = 16 << 30


class Shell:
    """The host's end of inside/shell.sh, for one boot."""

    def __init__(self) -> None:
        self._connection: socket.socket | None = None
        self._received = b""
        self._greeted = False

    def connect(self, path: Path) -> bool:
        connection = socket.socket(socket.AF_UNIX)
        if connection.connect_ex(str(path)):
            connection.close()
            return False
        self._connection = connection
        return True

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None
        self._received = b""
        self._greeted = False

    def _line(self, connection: socket.socket) -> bytes:
        while b"\n" not in self._received:
            if not (more := connection.recv(1 << 16)):
                raise ConnectionError("QEMU has ended")
            self._received += more
        line, _, self._received = self._received.partition(b"\n")
        return line

    def ask(self, script: str, timeout: float) -> tuple[int, str, str]:
        if not (connection := self._connection):
            raise LabError("the VM is off, or has failed to answer before")
        connection.settimeout(timeout)
        try:
            # The guest's kernel discards what arrives before the port is open.
            self._greeted = self._greeted or bool(self._line(connection))
            connection.sendall(b64encode(script.encode()) + b"\n")
            code, *streams = self._line(connection).split(b",")
        except OSError as error:
            self.close()
            raise LabError(f"the VM did not answer `{script[:200]}`: {error}") from None
        stdout, stderr = (b64decode(each).decode(errors="replace") for each in streams)
        return int(code), stdout, stderr


def processor() -> list[str]:
    # A /dev/kvm without the processor's support runs only guests that were built for it.
    assisted = {"vmx", "svm"} & set(Path("/proc/cpuinfo").read_text().split())
    if assisted and os.access("/dev/kvm", os.R_OK | os.W_OK):
        return ["-accel", "kvm", "-cpu", "host", "-smp", "2"]
    # Rocky 10 needs AVX2, which only `max` has. What is taken away is slow to emulate.
    return ["-accel", "tcg", "-cpu", "max,la57=off,erms=off,fsrm=off", "-smp", "1"]


@dataclass(frozen=True)
class Vm(Machine):
    """It has `run` and what is built on that, but nothing that looks into a container."""

    shell: Shell
    clock_error: timedelta = timedelta()

    @property
    def serial_number(self) -> str:
        return str(uuid.uuid5(uuid.NAMESPACE_DNS, self.name))

    @property
    def qemu(self) -> Daemon:
        """Its log is the serial console."""
        return Daemon(self.directory / "qemu.pid")

    @property
    def seed(self) -> Path:
        return self.directory / "seed.iso"

    def create_disks(self, image: Path) -> None:
        """The image itself is never written to."""
        self.directory.mkdir(parents=True)
        about = json.loads(run("qemu-img", "info", "--output=json", image))
        run(
            *("qemu-img", "create", "-f", "qcow2", "-b", image.resolve(), "-F", about["format"]),
            *(self.directory / "disk.qcow2", str(max(about["virtual-size"], DISK_SIZE))),
        )
        run("truncate", "--size=34M", self.directory / "spare.raw")
        run("sfdisk", self.directory / "spare.raw", stdin="type=swap\n")

    def power_off(self) -> None:
        """Whatever the guest's kernel has not yet sent to the disk is lost."""
        self.qemu.kill()
        self.shell.close()
        self.link.disconnect()

    def boot(self) -> None:
        """Cut the power if it is on, and switch it on. The first command waits for the boot."""
        self.power_off()
        link = self.link
        files = self.directory
        link.site.router.ip(
            f"tuntap add {link.port} mode tap", f"link set {link.port} master lan up"
        )
        link.site.route_pods(link.pod_network, link.address)
        clock = datetime.now(UTC) + self.clock_error
        # `unsafe` only spares the host's own fsync: what the guest flushes outlives QEMU.
        command = link.site.router.command(
            *("qemu-system-x86_64", "-nodefaults", "-machine", "q35,sata=off,smm=off,i8042=off"),
            *("-m", "2560", *processor()),
            *("-display", "none", "-serial", "stdio", "-no-reboot", "-device", "virtio-rng"),
            *("-uuid", self.serial_number, "-rtc", f"base={clock:%Y-%m-%dT%H:%M:%S}"),
            # This keeps cloud-init from trying any other data source.
            *("-smbios", "type=1,serial=ds=nocloud"),
            *("-drive", f"if=none,id=root,file={files}/disk.qcow2,format=qcow2,cache=unsafe"),
            *("-drive", f"if=none,id=spare,file={files}/spare.raw,format=raw,cache=unsafe"),
            *("-drive", f"if=none,id=seed,file={self.seed},format=raw,readonly=on"),
            *("-device", "virtio-blk,drive=root,bootindex=0"),
            *("-device", "virtio-blk,drive=spare,serial=spare", "-device", "virtio-blk,drive=seed"),
            *("-netdev", f"tap,id=lan,ifname={link.port},script=no,downscript=no"),
            *("-device", f"virtio-net,netdev=lan,mac={link.mac},romfile="),
            *("-chardev", f"socket,id=shell,path={files}/shell,server=on,wait=on"),
            *("-device", "virtio-serial", "-device", "virtserialport,chardev=shell,name=lab"),
        )
        self.qemu.start(*command)
        self.qemu.wait_until("QEMU to start", lambda: self.shell.connect(files / "shell"))

    def reboot(self) -> None:
        """An orderly one."""
        self.run("systemd-run", "--on-active=1", "--timer-property=AccuracySec=1", "reboot")
        self.reset()

    def reset(self) -> None:
        """Wait for the reboot that the guest has begun, at which QEMU ends, and boot it again."""
        wait_for(f"{self.name} to shut down", lambda: not self.qemu.find(), TIMEOUT)
        if "reboot: Restarting system" not in self.qemu.last_output():
            raise LabError(f"{self.name} went off without asking for a reboot")
        self.boot()

    def run(
        self,
        *command: str,
        stdin: str = "",
        check: bool = True,
        user: str = "root",
        env: Mapping[str, str] | None = None,
        timeout: float = TIMEOUT,
    ) -> subprocess.CompletedProcess[str]:
        if user != "root":
            raise LabError("a VM runs commands only as root")
        variables = [f"{key}={value}" for key, value in (env or {}).items()]
        words = shlex.join(["env", *variables, *command] if variables else command)
        script = f"printf %s {shlex.quote(stdin)} | {words}" if stdin else words
        return self._outcome(command, *self.shell.ask(script, timeout), check=check)

    def sh(self, script: str, *, timeout: float = TIMEOUT) -> str:
        return super().sh(script, timeout=timeout)

    def wait_for[T](self, what: str, probe: Callable[[], T | None], pause: float = 2) -> T:
        """It fails at once if QEMU ends, and asks seldom, to leave the guest the processor."""

        def seldom() -> T | None:
            if not self.qemu.find():
                raise LabError(f"{self.name} went off before {what}")
            if not (value := probe()):
                time.sleep(pause)
            return value

        return wait_for(f"{what} on {self.name}", seldom, TIMEOUT)
