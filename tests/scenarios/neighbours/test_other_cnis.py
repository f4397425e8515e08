"""flannel and Calico, from their own manifests, over a hub whose pod network is `external`."""

import json
from pathlib import Path

import pytest

from lab import addresses as at
from lab.assets.neighbours import ImageOf
from lab.host import wait_for
from lab.hub import HubSettings
from lab.network import subnet
from support.aws_tools import needs
from support.neighbours import (
    lab_with,
    manifest,
    nodes_without_cni,
    only,
    peer,
    reaches,
    use_lab_images,
    wait_for_pods,
)
from support.node import report_of
from support.other_cni import POD_MTU
from support.overlay_cluster import INTERFACE, OverlayNode
from support.streams import seen_as, transfer

pytestmark = pytest.mark.full

EXTERNAL = HubSettings(pod_network="external")


def check_pod_network(nodes: list[OverlayNode]) -> None:
    for near, far in (nodes, nodes[::-1]):
        assert seen_as(near.pod, far.pod) == near.pod.address
        transfer(near.pod, far.pod, 2)
        near.machine.run("ping", "-c1", "-W30", "-Mdo", f"-s{POD_MTU - 28}", far.pod.address)
        assert reaches(near.pod, at.WEB, 443)
        assert reaches(near.pod, str(at.SERVICES[1]), 443)
        assert report_of(near.machine, "repair")["repaired"] == []
    wait_for("healthy nodes", lambda: all(report_of(n.machine, "status")["healthy"] for n in nodes))


@needs("flanneld", "flannel", "kube-flannel.yml")
def test_flannel() -> None:
    files = {"/opt/bin/flanneld": peer("flanneld"), "/flannel": peer("flannel")}
    objects = manifest("kube-flannel.yml")
    pod = use_lab_images(only(objects, "DaemonSet"), "flannel")
    pod["initContainers"][1]["command"] = ["cp"]
    pod["containers"][0]["args"].append(f"--iface={INTERFACE}")
    network = {"Network": str(at.OVERLAY_PODS), "Backend": {"Type": "vxlan"}}
    only(objects, "ConfigMap")["data"]["net-conf.json"] = json.dumps(network)

    with (
        lab_with("flannel", {"flannel:latest": ImageOf(files)}, EXTERNAL) as lab,
        nodes_without_cni(lab) as nodes,
    ):
        for number, node in enumerate(nodes, 1):
            cidr = {"spec": {"podCIDR": str(subnet(at.OVERLAY_PODS, 24, number))}}
            lab.kubectl("patch", "node", node.name, f"--patch={json.dumps(cidr)}")
        lab.cluster.apply(*objects)
        wait_for_pods(lab, "kube-flannel", "app=flannel", len(nodes))
        # flannel has appended a rule to FORWARD, and our jump moves behind it, once.
        for node in nodes:
            assert reaches(node.pod, at.WEB, 443)
            repaired = report_of(node.machine, "repair")["repaired"]
            assert {each["kind"] for each in repaired} <= {"firewall-policy"}
        check_pod_network(nodes)


@needs("calico-node", "calico", "calico-install", "calico-vxlan.yaml")
def test_calico() -> None:
    files: dict[str, Path] = {
        "/bin/calico-node": peer("calico-node"),
        "/opt/cni/bin/calico": peer("calico"),
        "/opt/cni/bin/calico-ipam": peer("calico"),
        "/opt/cni/bin/install": peer("calico-install"),
    }
    # Its controllers only clear up after pods and nodes that are gone.
    objects = [each for each in manifest("calico-vxlan.yaml") if each["kind"] != "Deployment"]
    only(objects, "ConfigMap")["data"]["veth_mtu"] = str(POD_MTU)
    pod = use_lab_images(only(objects, "DaemonSet"), "calico")
    pod["initContainers"] = [
        each for each in pod["initContainers"] if each["name"] == "install-cni"
    ]
    (container,) = pod["containers"]
    steps = ("-startup", "-allocate-tunnel-addrs -allocate-tunnel-addrs-run-once", "-felix")
    container["command"] = ["sh", "-ec", "; ".join(f"calico-node {step}" for step in steps)]
    settings = {
        "CALICO_IPV4POOL_CIDR": str(at.OVERLAY_PODS),
        "CALICO_IPV4POOL_VXLAN": "Always",
        "IP_AUTODETECTION_METHOD": "kubernetes-internal-ip",
        "FELIX_FELIXHOSTNAME": "$(NODENAME)",
        "FELIX_DATASTORETYPE": "kubernetes",
        "FELIX_USAGEREPORTINGENABLED": "false",
    }
    container["env"] = [each for each in container["env"] if each["name"] not in settings]
    container["env"] += [{"name": name, "value": value} for name, value in settings.items()]

    with (
        lab_with("calico", {"calico:latest": ImageOf(files)}, EXTERNAL) as lab,
        nodes_without_cni(lab) as nodes,
    ):
        lab.cluster.apply(*objects)
        wait_for_pods(lab, "kube-system", "k8s-app=calico-node", len(nodes))
        check_pod_network(nodes)
