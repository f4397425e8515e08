"""Pulls through a mirror that has a private CA, by `containerd.registries`."""

import subprocess
from collections.abc import Iterator
from dataclasses import dataclass

import pytest

from lab import addresses as at
from lab.instance import Lab
from lab.machine import Machine
from lab.process import Daemon
from lab.registry import start_registry
from support.driver import differences, init, invocations, refusal
from support.joined import JoinedNode, join
from support.preexisting import DEBIANS_CONTAINERD
from support.uninstall import SKIP_CHECKS, uninstall
from support.upgrade import status_of

HOSTS = "/etc/containerd/certs.d"
MIRROR = f"{at.REGISTRY_HOST}:5443"
ECR = at.PAUSE_IMAGE.partition("/")[0]
OWNERS = f'[host."https://{at.REGISTRY_HOST}"]\n'


@dataclass(frozen=True)
class Mirror:
    server: Daemon
    ca: str

    def served(self, machine: Machine, text: str) -> bool:
        lines = self.server.log.read_text().splitlines()
        ours = (line for line in lines if line.startswith(f"{machine.source_address} "))
        return any(text in line and '" 200 ' in line for line in ours)


@pytest.fixture(scope="module")
def mirror(lab: Lab) -> Iterator[Mirror]:
    """It has busybox and the pause image, and asks for no login."""
    pair = lab.key_pair("untrusted")
    tls = {"certificate": pair.certificate, "key": pair.key}
    server = Daemon(lab.directory / "registries/mirror.pid")
    start_registry(
        server, lab.cloud, lab.assets, "ecr", {"addr": f"{at.REGISTRY}:5443", "tls": tls}
    )
    yield Mirror(server, lab.key_pair("untrusted-ca").certificate.read_text())
    server.kill()


def configure(node: JoinedNode, registries: dict[str, object]) -> None:
    node.edit(containerd={"registries": registries})
    init(node.machine)


def pull(machine: Machine, image: str) -> subprocess.CompletedProcess[str]:
    return machine.run("ctr", "images", "pull", f"--hosts-dir={HOSTS}", image, check=False)


@pytest.mark.preinstalled
def test_images_come_through_the_mirror_until_its_entry_goes(
    lab: Lab, machine: Machine, mirror: Mirror
) -> None:
    owners = f"{HOSTS}/docker.io/hosts.toml"
    machine.write(owners, OWNERS)
    entry = {"mirrors": [MIRROR], "ca": mirror.ca}
    node = join(lab, machine, containerd={"registries": {"docker.io": entry, ECR: entry}})
    assert mirror.served(machine, "/v2/eks/pause/manifests/3.5")
    units = invocations(machine)

    machine.write("/root/ca.pem", mirror.ca)
    alone = {"mirrors": [MIRROR], "fallback": False, "caFile": "/root/ca.pem"}
    configure(node, {"docker.io": entry, "shop.test:5000": alone})
    lab.cluster.run_pod(node.name, image="shop.test:5000/busybox")
    assert mirror.served(machine, "/v2/busybox/manifests/latest?ns=shop.test")
    lab.cluster.run_pod(node.name, image="eks/pause:3.5")
    assert mirror.served(machine, "/v2/eks/pause/manifests/3.5?ns=docker.io")
    machine.sh("mv /root/ca.pem /root/moved.pem")
    assert "caFile /root/ca.pem" in str(status_of(machine)["problems"])
    machine.sh("mv /root/moved.pem /root/ca.pem")

    node.edit(containerd={"registries": {"quay.io": alone | {"caFile": "/root/none.pem"}}})
    assert "/root/none.pem" in refusal(machine, "init", "-c", node.config.path)
    assert not machine.exists(f"{HOSTS}/quay.io/hosts.toml")

    configure(node, {"quay.io": {"mirrors": [MIRROR], "fallback": False}})
    assert "unknown authority" in pull(machine, "quay.io/busybox:latest").stderr
    assert machine.read(owners) == OWNERS
    assert machine.sh(f"cd {HOSTS}; ls -d * docker.io/*").split() == [
        "docker.io",
        "docker.io/hosts.toml",
        "quay.io",
    ]
    assert differences(units, invocations(machine)) == set()


@pytest.mark.full
def test_containerd_1_reads_each_form_and_an_uninstall_takes_them_away(
    lab: Lab, machine: Machine, mirror: Mirror
) -> None:
    machine.sh(DEBIANS_CONTAINERD)
    registries = {
        MIRROR: {"ca": mirror.ca},
        "alone.test": {"mirrors": [MIRROR], "fallback": False, "ca": mirror.ca},
        "prefix.test": {"mirrors": [f"{MIRROR}/v2/eks"], "ca": mirror.ca},
        "_default": {"mirrors": [f"{at.REGISTRY_HOST}:1", MIRROR], "ca": mirror.ca},
    }
    node = join(lab, machine, containerd={"source": "none", "registries": registries})
    assert " 1." in machine.sh("containerd --version")
    for image in (f"{MIRROR}/busybox", "alone.test/busybox", "prefix.test/pause:3.5"):
        lab.cluster.run_pod(node.name, image=image)
    assert mirror.served(machine, f"/v2/eks/pause/manifests/3.5?ns={ECR}")
    lab.cluster.run_pod(node.name)
    assert "failed to decode" not in machine.journal("containerd")

    uninstall(machine, SKIP_CHECKS)
    assert not machine.exists(HOSTS)
