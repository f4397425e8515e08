"""An operator's workstation, and machines that it reaches over a real sshd."""

import json
import os
import select
import subprocess
from dataclasses import dataclass
from typing import Any

from lab.instance import Lab
from lab.machine import USER, Machine, install
from lab.nodeconfig import NodeConfig, install_cni
from lab.workstation import HOST_KEY, generate_key, start_sshd

BINARY = "/usr/local/bin/nodegraft"
KEY = f"/home/{USER}/key"
CONFIG = f"/home/{USER}/node.yaml"
KNOWN_HOSTS = f"/home/{USER}/.ssh/known_hosts"
SUDOER = "deploy"


@dataclass(frozen=True)
class Workstation:
    """Its user has no privileges, and a key that ssh does not try by itself."""

    lab: Lab
    machine: Machine

    def set_up(self) -> None:
        generate_key(self.machine, KEY, USER)

    def write(self, path: str, text: str) -> None:
        self.machine.write(path, text, 0o600)
        self.machine.run("chown", USER, path)

    def admit(self, server: Machine) -> Machine:
        """Lets the key in as root, as a sudoer and as a plain user. The server has no nodegraft."""
        install(server, "openssh-server", "sudo")
        start_sshd(server)
        server.sh(f"rm {BINARY}; useradd -m {SUDOER}")
        server.write("/etc/sudoers.d/deploy", f"{SUDOER} ALL=(ALL) NOPASSWD: ALL\n", 0o440)
        for home in ("/root", f"/home/{SUDOER}", f"/home/{USER}"):
            server.write(f"{home}/.ssh/authorized_keys", self.machine.read(f"{KEY}.pub"))
        known = f"{server.address} {server.read(HOST_KEY)}"
        self.machine.run("tee", "--append", KNOWN_HOSTS, stdin=known, user=USER)
        install_cni(server)
        return server

    def trust(self, *servers: Machine) -> None:
        """Makes these the only hosts that ssh knows."""
        self.write(
            KNOWN_HOSTS, "".join(f"{each.address} {each.read(HOST_KEY)}" for each in servers)
        )

    def forget_host_keys(self) -> None:
        self.trust()

    def knows(self, server: Machine) -> bool:
        return server.read(HOST_KEY).split()[1] in self.machine.read(KNOWN_HOSTS)

    def on_terminal(self, script: str) -> "Terminal":
        return on_terminal(self.machine, script, USER)

    def config(self, extra: str = "") -> NodeConfig:
        config = self.lab.config(self.machine, "ssm", cni=False, extra=extra)
        self.write(CONFIG, config.text)
        return config

    def start(self, *arguments: str) -> subprocess.Popen[str]:
        return self.machine.spawn("nodegraft", *arguments, "-o", "json", user=USER)

    def run(self, *arguments: str) -> tuple[list[Any], str]:
        return self.outcome(self.start(*arguments))

    @staticmethod
    def outcome(command: subprocess.Popen[str]) -> tuple[list[Any], str]:
        """The rows and the log. The exit code must say whether a host has failed."""
        with command:
            printed, log = command.communicate(timeout=400)
        assert printed, log
        rows = json.loads(printed)["hosts"]
        assert command.returncode == any(row["result"] == "failed" for row in rows), log
        return rows, log


class Terminal:
    """A command with a terminal of its own, and the person who sits at it."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.process = process
        self.unread = b""

    def read_until(self, text: str) -> str:
        """What the screen has got since the last call, up to and including `text`."""
        assert self.process.stdout
        while text.encode() not in self.unread:
            assert select.select([self.process.stdout], [], [], 120)[0], self.unread
            more = os.read(self.process.stdout.fileno(), 65536)
            assert more, self.unread
            self.unread += more
        before, _, self.unread = self.unread.partition(text.encode())
        return before.decode() + text

    def type(self, line: str) -> None:
        assert self.process.stdin
        self.process.stdin.write(f"{line}\n")
        self.process.stdin.flush()

    def finish(self) -> tuple[int, str]:
        """The exit code, and the rest of the screen."""
        with self.process:
            rest, _ = self.process.communicate(timeout=120)
        return self.process.returncode, self.unread.decode() + rest


def on_terminal(machine: Machine, script: str, user: str = "root") -> Terminal:
    command = ("script", "--quiet", "--return", "--command", script, "/dev/null")
    return Terminal(machine.spawn(*command, user=user, env={"TERM": "xterm"}))


def fingerprint(server: Machine) -> str:
    return server.sh(f"ssh-keygen -lf {HOST_KEY}").split()[1]


def hosts(*machines: Machine) -> list[str]:
    return [f"--ssh-key={KEY}", *(f"--host={each.address}" for each in machines)]


def start_as_admin(laptop: Machine, *arguments: str) -> subprocess.Popen[str]:
    """A command for hosts, as root on one of the lab's own workstations."""
    return laptop.spawn("nodegraft", *arguments, "--verbose", "-o", "json")


def as_admin(laptop: Machine, *arguments: str) -> tuple[list[Any], str]:
    return Workstation.outcome(start_as_admin(laptop, *arguments))
