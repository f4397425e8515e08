"""tests/bin/lab, on an instance of its own beside the other tests' lab."""

import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml
from cryptography import x509

from lab import addresses as at
from lab.cgroups import memberships
from lab.host import TESTS
from lab.instance import Lab
from lab.process import Daemon, identity


@dataclass(frozen=True)
class Shell:
    lab: Lab

    def attempt(self, *words: str, stdin: str = "") -> subprocess.CompletedProcess[str]:
        variables = os.environ | {"LAB": self.lab.name, "NODEGRAFT_BIN": "/bin/true"}
        command = [f"{TESTS}/bin/lab", *words]
        return subprocess.run(command, input=stdin, env=variables, capture_output=True, text=True)

    def __call__(self, *words: str) -> str:
        result = self.attempt(*words)
        assert result.returncode == 0, result.stderr
        return result.stdout


@pytest.fixture(scope="module")
def instance() -> Iterator[Shell]:
    shell = Shell(Lab(f"pytest-{os.getpid()}-commands"))
    yield shell
    shell("down")


@pytest.fixture
def cli(instance: Shell) -> Shell:
    instance("up")
    instance("machine", "one")
    return instance


def test_exec_passes_input_output_and_status(cli: Shell) -> None:
    script = 'cat; echo "$@" >&2; exit 9'
    result = cli.attempt("exec", "one", "--", "sh", "-c", script, "sh", "--", "-h", stdin="in")
    assert (result.returncode, result.stdout, result.stderr) == (9, "in", "-- -h\n")
    cli("exec", "one", "--", "touch", "/run/lost", "/root/kept")
    cli("reboot", "one")
    assert (
        cli.attempt("exec", "one", "--", "ls", "/run/lost", "/root/kept").stdout == "/root/kept\n"
    )


def test_mistakes_are_named(cli: Shell) -> None:
    mistakes = {
        ("exec", "two", "--", "true"): "no machine named two",
        ("machine", "Two"): "name is up to",
        ("machine", "hub"): "kept for a hub",
        ("config", "one", "--provider", "ssm", "--overlay"): "has no hub",
        ("up", "--vpc", "--bare"): "is up with no VPC",
        ("machine", "two", "--site", "default", "--nat", "hard"): "already has --nat none",
    }
    for words, message in mistakes.items():
        result = cli.attempt(*words)
        assert result.returncode == 1
        assert message in result.stderr


def test_config_can_be_appended_to_and_renews_certificates(cli: Shell) -> None:
    keys = {"ssm": "ssm", "token": "bootstrapToken", "iam-ra": "iamRolesAnywhere"}
    for provider, key in keys.items():
        cli("config", "one", "--provider", provider)
        text = cli("exec", "one", "--", "cat", "/root/node.yaml")
        spec = yaml.safe_load(text + "  node: {zone: a}\n")["spec"]
        assert (list(spec), list(spec["hybrid"])) == (["cluster", "hybrid", "node"], [key])

    def certificate() -> x509.Certificate:
        pem = cli("exec", "one", "--", "cat", "/etc/iam/pki/server.pem")
        return x509.load_pem_x509_certificate(pem.encode())

    first = certificate()
    cli("config", "one", "--provider", "iam-ra", "--session", "20")
    assert cli("exec", "one", "--", "cat", "/root/node.yaml") == text
    assert certificate().serial_number != first.serial_number
    assert "CN=one" in first.subject.rfc4514_string()


def test_outages_end_with_nothing_lost(cli: Shell) -> None:
    activation = cli.lab.config(cli.lab.machine("one"), "ssm").activation
    assert activation
    cli("kubectl", "create", "configmap", "kept")
    for service, host in (("aws", f"sts.{at.REGION}.amazonaws.com"), ("api", at.API_HOST)):
        connect = ("exec", "one", "--", "nc", "-vz", host, "443")
        cli("stop", service)
        assert "Connection refused" in cli.attempt(*connect).stderr
        cli("start", service)
        cli(*connect)
    assert cli.lab.aws.activation(activation.id) == activation
    assert cli("kubectl", "get", "configmap", "kept", "-o", "name") == "configmap/kept\n"


@pytest.mark.full
def test_a_site_with_no_wan_keeps_its_lan_and_hears_nothing_else(cli: Shell) -> None:
    cli("machine", "two")

    def ping(address: str) -> subprocess.CompletedProcess[str]:
        return cli.attempt("exec", "one", "--", "ping", "-c1", "-W1", address)

    for state in ("on", "off", "off"):
        cli("wan", "default", state)
    lost = ping(str(at.CONTROL_PLANE))
    assert lost.returncode == 1
    assert "error" not in lost.stdout
    assert ping(cli.lab.machine("two").address).returncode == 0
    cli("wan", "default", "on")
    assert ping(str(at.CONTROL_PLANE)).returncode == 0
    assert "no site named nowhere" in cli.attempt("wan", "nowhere", "off").stderr


def test_down_leaves_nothing_on_the_host(cli: Shell) -> None:
    lab = cli.lab
    depths = ("*.pid", "*/*.pid", "*/*/*.pid")
    processes = [file.read_text() for depth in depths for file in lab.directory.glob(depth)]

    def alive() -> list[str]:
        return [each for each in processes if identity(int(each.split()[0])) == each]

    groups = list(memberships(Daemon(lab.machine("one").directory / "init.pid").pid).values())
    assert alive()
    assert lab.name not in Path("/proc/self/mountinfo").read_text()

    cli("down")

    assert alive() == []
    assert [each for each in groups if each.exists()] == []
    assert not lab.directory.exists()
    assert "is not up" in cli.attempt("kubectl", "version").stderr
