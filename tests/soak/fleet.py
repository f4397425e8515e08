"""The soak's nodes. Each has a pod with a volume, and files of its owner's among nodegraft's."""

import secrets
from dataclasses import dataclass

from lab import addresses as at
from lab.fleet import Fleet
from lab.network import Nat
from lab.nodeconfig import Provider
from support.driver import init
from support.overlay_cluster import OverlayNode
from support.upgrade import OLD_LINE

KINDS: tuple[tuple[Nat, Provider], ...] = (
    ("easy", "ssm"),
    ("easy", "iam-ra"),
    ("hard", "ssm"),
    ("no-udp", "iam-ra"),
)
SESSION = 300
VOLUME = "/var/volume"
PLANTED = tuple(
    f"{folder}/planted"
    for folder in (VOLUME, "/etc/kubernetes", "/opt/cni/bin", "/usr/local/bin", "/var/lib/kubelet")
)


@dataclass
class Node(OverlayNode):
    first_address: str
    planted: str
    """The text of each planted file, and of the one that its pod keeps in an emptyDir."""


def start_pod(node: Node) -> None:
    """A DaemonSet's, so that it comes back after a power cut and stays through a drain."""
    labels = {"soak": node.name}
    script = f"[ -e /scratch/planted ] || printf {node.planted} > /scratch/planted; sleep infinity"
    mounts = [
        {"name": "host", "subPath": VOLUME.removeprefix("/var/"), "mountPath": "/volume"},
        {"name": "scratch", "mountPath": "/scratch"},
    ]
    container = {"name": "main", "image": at.BUSYBOX_IMAGE, "volumeMounts": mounts}
    pod = {
        "nodeSelector": {"kubernetes.io/hostname": node.name},
        "containers": [container | {"command": ["sh", "-c", script]}],
        "volumes": [{"name": "host", "hostPath": {"path": "/var"}}, {"name": "scratch"}],
        "terminationGracePeriodSeconds": 0,
    }
    spec = {
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pod},
    }
    kind = {"apiVersion": "apps/v1", "kind": "DaemonSet"}
    node.lab.cluster.apply(kind | {"metadata": {"name": node.name}, "spec": spec})


def join_fleet(fleet: Fleet) -> list[Node]:
    nodes = []
    for nat, provider in KINDS:
        machine = fleet(nat=nat)
        text = secrets.token_hex(16)
        for path in PLANTED:
            machine.write(path, text)
        machine.run("nodegraft", "install", OLD_LINE)
        fleet.lab.config(machine, provider, overlay=True, session=SESSION)
        member = OverlayNode(fleet.lab, machine, init(machine)["name"])
        nodes.append(Node(fleet.lab, machine, member.name, member.address, text))
        start_pod(nodes[-1])
    return nodes
