"""A node whose firewall is as the product sets it by default, and the networks round it."""

from lab.instance import Lab
from lab.machine import Machine
from lab.nodeconfig import NodeConfig
from support.driver import init
from support.overlay_cluster import OverlayCluster, OverlayNode
from support.streams import NetEndpoint, control_plane, on_lan, transfer

SSH_PORT = 2222


def closed_config(lab: Lab, machine: Machine, extra: str = "") -> NodeConfig:
    return lab.config(machine, "iam-ra", overlay=True, open_host=False, extra=extra)


def join_closed(mesh: OverlayCluster, machine: Machine, extra: str = "") -> OverlayNode:
    closed_config(mesh.lab, machine, extra)
    return mesh.adopt(machine.name, OverlayNode(mesh.lab, machine, init(machine)["name"]))


def configure_sshd(machine: Machine) -> None:
    """A test's own socket then stands for the server."""
    machine.write("/etc/ssh/sshd_config", f"Port {SSH_PORT}\n")


def private_network(machine: Machine, name: str, number: int, *, bridged: bool) -> NetEndpoint:
    """A host in 192.168.NUMBER.0/24, behind an interface or a bridge of that name."""
    prefix, port = f"192.168.{number}", f"{name}-port" if bridged else name
    bridge = f"ip link add {name} up type bridge; ip link set {port} master {name}"
    machine.sh(f"""
        ip netns add {name}
        ip link add {port} up type veth peer name eth0 netns {name}
        {bridge if bridged else ""}
        ip address add {prefix}.1/24 dev {name}
        ip -n {name} address add {prefix}.2/24 dev eth0
        ip -n {name} link set eth0 up
        ip -n {name} route add default via {prefix}.1
    """)
    return NetEndpoint(str(machine.root / "run/netns" / name), f"{prefix}.2")


def neighbour_of(mesh: OverlayCluster, machine: Machine, *routed: str) -> NetEndpoint:
    """A machine on the same LAN, which takes `machine` for its router to those networks."""
    neighbour = mesh.fleet(site=machine.link.site.directory.name, systemd=False)
    for network in routed:
        neighbour.network.run("ip", "route", "add", network, "via", machine.address)
    return on_lan(neighbour)


def assert_works(node: OverlayNode) -> None:
    """Its pod talks to the VPC both ways, and kubelet answers the API server."""
    transfer(control_plane(node.lab), node.pod)
    transfer(node.pod, control_plane(node.lab))
    node.lab.cluster.wait_until_serving(node.name)
