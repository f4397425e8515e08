"""The guides that start from a cluster of their own, typed as they are written."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from lab import addresses as at
from lab import gpu
from lab.host import ARCH, run
from lab.hub import HubSettings
from lab.instance import Lab
from lab.machine import Machine, install
from lab.product import product_binary
from support import nodeadm
from support.aws_tools import AUTHENTICATOR, NODEADM, SIGNING_HELPER, needs
from support.builds import PACKAGING
from support.manual import follow_guide, install_kubectl
from support.overlay_cluster import private_lab
from support.workstation import BINARY

pytestmark = pytest.mark.full
shows_amd64 = pytest.mark.skipif(ARCH != "amd64", reason="the guide's commands are for amd64")


@contextmanager
def laptop_beside(lab: Lab, name: str) -> Iterator[tuple[Machine, Machine]]:
    """An administrator's laptop, and a bare machine of that name."""
    site = f"rack-{secrets.token_hex(3)}"
    with ExitStack() as cleanup:
        for each in ("laptop", name):
            cleanup.callback(lab.remove_machine, each)
        laptop = lab.new_machine("laptop", site=site, workstation=True)
        install_kubectl(laptop)
        yield laptop, lab.new_machine(name, site=site)


def test_any_kubernetes(lab: Lab) -> None:
    with laptop_beside(lab, "rack-1") as (laptop, _):
        follow_guide(laptop, "docs/kubernetes.md")


@shows_amd64
def test_a_package(lab: Lab, machine: Machine, tmp_path: Path) -> None:
    run("env", "LEVEL=0", PACKAGING / "build", product_binary(), tmp_path)
    [package] = tmp_path.glob("*.deb")
    shutil.copy(package, machine.root / "root")
    install(machine, "sudo")
    machine.write("/root/node.yaml", lab.config(machine, "ssm", overlay=True).text)
    machine.run("rm", BINARY)
    follow_guide(machine, "docs/provisioning.md#From a package")


@needs(NODEADM, AUTHENTICATOR, SIGNING_HELPER)
def test_from_nodeadm(lab: Lab, machine: Machine) -> None:
    node = nodeadm.join(lab, machine, "iam-ra")
    install(machine, "sudo")
    machine.write("/root/nodeConfig.yaml", node.config.text)
    follow_guide(machine, "docs/migration.md")


@shows_amd64
def test_a_bundle(lab: Lab) -> None:
    with laptop_beside(lab, "line-1") as (laptop, closed):
        for host in (*at.WEB_HOSTS, at.KUBERNETES_REGISTRY_HOST):
            closed.traffic.break_name(host, "nxdomain")
        follow_guide(laptop, "docs/closed-networks.md")


def test_gpus(lab: Lab) -> None:
    with laptop_beside(lab, "gpu-1") as (laptop, server):
        gpu.fit(server, [gpu.L4] * 2)
        follow_guide(laptop, "docs/gpus.md")
        laptop.sh("kubectl delete --force -f gpu-check.yaml")


def test_another_cni() -> None:
    with (
        private_lab("guide", HubSettings(pod_network="external")) as lab,
        laptop_beside(lab, "rack-1") as (laptop, _),
    ):
        follow_guide(laptop, "docs/cni.md#Joining a node")
