"""The soak's nodes. Each has a pod with a volume, and files of its owner's among nodegraft's."""

import secrets
from dataclasses import dataclass

from lab import addresses as at
from lab.fleet import Fleet
from lab.miniupnpd import MappingRouter
from lab.network import Nat
from lab.nodeconfig import Provider
from support.driver import init
from support.groups import Group
from support.joined import spec
from support.overlay_cluster import OverlayNode
from support.upgrade import OLD_LINE


@dataclass(frozen=True)
class Kind:
    nat: Nat
    provider: Provider
    has_autonomy: bool = False
    maps_ports: bool = False


KINDS = (
    Kind("easy", "ssm"),
    Kind("easy", "iam-ra", has_autonomy=True),
    Kind("hard", "ssm", has_autonomy=True, maps_ports=True),
    Kind("no-udp", "iam-ra"),
)
GROUP = "soak"
WORKER, INTRUDER = "worker", "intruder"
"""The label `app` of each node's two pods."""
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
    router: MappingRouter | None


def start_pod(node: Node, app: str) -> None:
    """A DaemonSet's, so that it comes back after a power cut and stays through a drain."""
    labels = {"soak": node.name, "app": app}
    plant = f"[ -e /scratch/planted ] || printf {node.planted} > /scratch/planted"
    script = f"{plant}; sleep infinity" if app == WORKER else "sleep infinity"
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
    daemon_set = {
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pod},
    }
    kind = {"apiVersion": "apps/v1", "kind": "DaemonSet"}
    node.lab.cluster.apply(kind | {"metadata": {"name": f"{app}-{node.name}"}, "spec": daemon_set})


def join_node(fleet: Fleet, site: str, kind: Kind) -> Node:
    lab, router = fleet.lab, None
    if kind.maps_ports:
        router = MappingRouter(lab.site(site, kind.nat))
        router.give_ordinary_address()
        router.start("PCP")
        fleet.cleanup.callback(router.daemon.kill)
    machine = fleet(site=site, nat=kind.nat)
    text = secrets.token_hex(16)
    for path in PLANTED:
        machine.write(path, text)
    machine.run("nodegraft", "install", OLD_LINE)
    extra = spec(node={"zone": site}, autonomy={"enabled": kind.has_autonomy})
    lab.config(machine, kind.provider, overlay=True, session=SESSION, extra=extra)
    member = OverlayNode(lab, machine, init(machine)["name"])
    if kind.maps_ports:
        member.configure("portMapping: true")
    node = Node(lab, machine, member.name, member.address, text, router)
    for app in (WORKER, INTRUDER):
        start_pod(node, app)
    return node


def join_fleet(fleet: Fleet) -> list[Node]:
    """With two hubs, and in one NodeGroup."""
    lab = fleet.lab
    lab.add_hub()
    lab.hub.apply(lab.hub.run("manifest", "--hold-pods"))
    nodes = [join_node(fleet, f"site-{number}", kind) for number, kind in enumerate(KINDS)]
    Group(lab.cluster, GROUP).apply(nodeSelector={})
    return nodes
