"""The guards of docs/security.md that no other file tests."""

import gzip
import hashlib
import io
import tarfile
from collections.abc import Callable

import pytest

from lab.machine import USER, Machine
from support.driver import refusal
from support.fake_peer import FakePeer
from support.overlay_cluster import OverlayCluster

OURS = "/etc/nodegraft /var/lib/nodegraft* /run/nodegraft*"
RUN_BY_ROOT = "/usr/bin /usr/local /opt /etc/systemd /etc/kubernetes /etc/eks /etc/containerd"


def test_a_local_user_can_read_no_state_and_write_nothing_that_root_runs(
    mesh: OverlayCluster,
) -> None:
    (node,) = mesh("easy")

    def found(locations: str, test: str) -> str:
        script = f"find {locations} ! -type l {test} 2>/dev/null"
        return node.machine.run("sh", "-c", script, user=USER, check=False).stdout

    assert found("/etc/kubernetes", "-type f -readable")
    assert found(OURS, "-type f -readable") == ""
    assert found(f"{OURS} {RUN_BY_ROOT}", "-writable") == ""


def test_a_local_user_gets_no_credentials_and_runs_no_command(mesh: OverlayCluster) -> None:
    (node,) = mesh("easy")
    for command in ("token", "credentials", "repair", "uninstall", "overlay status"):
        assert "root" in refusal(node.machine, *command.split(), user=USER)


def test_a_stolen_nodes_credentials_reach_no_other_node_and_no_secret_of_the_hub(
    mesh: OverlayCluster, new_fake_peer: Callable[[], FakePeer]
) -> None:
    (stolen,), other = mesh("easy"), new_fake_peer()
    mesh.lab.cluster.api.call("POST", "/api/v1/nodes", {"metadata": {"name": other.name}})

    def kubectl(*arguments: str) -> str:
        flag = "--kubeconfig=/var/lib/kubelet/kubeconfig"
        return stolen.machine.run("kubectl", flag, *arguments, check=False).stderr

    order = "nodegraft.io/example=1"
    assert kubectl("annotate", "node", stolen.name, order) == ""
    for attempt in (
        ("annotate", "node", other.name, order),
        ("get", "secret", "--namespace=nodegraft-system", "nodegraft-overlay-ca"),
        ("delete", "overlaypeer", other.name),
    ):
        assert "Forbidden" in kubectl(*attempt)


@pytest.mark.full
def test_a_mirrors_archive_puts_nothing_outside_its_folder(machine: Machine) -> None:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        link = tarfile.TarInfo("out")
        link.type = tarfile.SYMTYPE
        link.linkname = "/etc"
        archive.addfile(link)
        for name in ("bridge", "out/planted", "../planted", "/etc/planted"):
            entry = tarfile.TarInfo(name)
            entry.mode = 0o6777
            archive.addfile(entry)
    content = gzip.compress(packed.getvalue())
    checksum = f"{hashlib.sha256(content).hexdigest()}  cni-plugins.tgz\n".encode()
    with (
        machine.traffic.replace("cni-plugins.tgz", content),
        machine.traffic.replace("cni-plugins.tgz.sha256", checksum),
    ):
        machine.run("nodegraft", "install", "1.34")
    assert machine.sh("find /etc /opt -name planted") == ""
    assert machine.sh("stat --format='%n %a' /opt/cni/bin/*") == "/opt/cni/bin/bridge 755"
