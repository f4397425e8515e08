"""A CNI other than nodegraft's, made of the reference plugins and real VXLAN."""

import json
from ipaddress import IPv4Network

from lab import addresses as at
from lab.network import subnet
from support.overlay_cluster import OverlayNode

LABEL = "nodegraft.io/pod-network"
OURS, THEIRS = "/etc/cni/net.d/05-nodegraft.conflist", "/etc/cni/net.d/05-cilium.conflist"
TUNNEL_MTU, POD_MTU = 1420, 1370

# What such a CNI sets up, down to a mark with a rule and a table of its own.
VXLAN = """
ip link add vxlan0 address {mac} mtu {mtu} up type vxlan id 1 local {address} dstport 8472
ip address add {pods.network_address}/32 dev vxlan0
bridge fdb add {their_mac} dev vxlan0 dst {their_address}
ip neighbour add {their_pods.network_address} lladdr {their_mac} dev vxlan0
ip route add {their_pods} via {their_pods.network_address} dev vxlan0 onlink
iptables -w -t nat -A POSTROUTING -s {pods} ! -d {all_pods} -j MASQUERADE
iptables -w -t nat -A POSTROUTING -o vxlan0 -m addrtype --src-type LOCAL -j MASQUERADE
iptables -w -t mangle -A OUTPUT -p udp --dport 8472 -j MARK --set-mark 0x400
ip rule add priority 9 fwmark 0x200/0xf00 lookup 2004
ip route add local default dev lo table 2004
"""


def conflist(pods: IPv4Network) -> str:
    ipam = {"type": "host-local", "ranges": [[{"subnet": str(pods)}]]}
    bridge = {"type": "bridge", "isDefaultGateway": True, "mtu": POD_MTU, "ipam": ipam}
    return json.dumps({"cniVersion": "1.0.0", "name": "other", "plugins": [bridge]})


def install_vxlan(nodes: list[OverlayNode]) -> None:
    ends = [
        {
            "address": node.address,
            "mac": f"02:cc:00:00:00:0{n}",
            "pods": subnet(at.OVERLAY_PODS, 24, n),
        }
        for n, node in enumerate(nodes, 1)
    ]
    for n, (node, own, other) in enumerate(zip(nodes, ends, ends[::-1], strict=True), 1):
        theirs = {f"their_{key}": value for key, value in other.items()}
        node.machine.sh(VXLAN.format(mtu=POD_MTU, all_pods=at.OVERLAY_PODS, **own, **theirs))
        node.machine.write(THEIRS, conflist(subnet(at.OVERLAY_PODS, 24, n)))


def labels(node: OverlayNode) -> dict[str, str]:
    return dict(node.lab.cluster.find("node", node.name)["metadata"]["labels"])
