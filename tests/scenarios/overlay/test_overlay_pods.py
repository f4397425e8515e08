"""The built-in pod network, with the real kube-proxy, between nodes behind different NATs."""

import json
import secrets
from collections.abc import Iterator
from ipaddress import ip_address, ip_network

import pytest

from lab import addresses as at
from lab.host import wait_for
from support.overlay_cluster import OverlayCluster, OverlayNode
from support.streams import POD_PORT, NetEndpoint, control_plane, seen_as, served_as, transfer

HOST_PORT = 7100


@pytest.fixture(scope="module")
def nodes(mesh: OverlayCluster) -> list[OverlayNode]:
    return mesh("easy", "easy/2")


@pytest.fixture(scope="module")
def server(mesh: OverlayCluster, nodes: list[OverlayNode]) -> Iterator[str]:
    """The name of a pod on the second node that has a host port, and of its NodePort Service."""
    lab, name = mesh.lab, f"server-{secrets.token_hex(4)}"
    container = {
        "name": name,
        "image": at.BUSYBOX_IMAGE,
        "command": ["sleep", "infinity"],
        "ports": [{"containerPort": POD_PORT, "hostPort": HOST_PORT}],
    }
    pod = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": {"app": name}},
        "spec": {"nodeName": nodes[1].name, "containers": [container]},
    }
    lab.kubectl("create", "-f", "-", stdin=json.dumps(pod))
    lab.kubectl("expose", "pod", name, "--type=NodePort")
    lab.cluster.wait_until_ready("pod", name)
    yield name
    lab.kubectl("delete", "service", name)


def test_each_node_has_a_pod_cidr_that_only_the_hub_records(
    mesh: OverlayCluster, nodes: list[OverlayNode]
) -> None:
    peers = mesh.lab.hub.peers()
    assert len({peers[node.name]["pod_range"] for node in nodes}) == len(nodes)
    for node in nodes:
        pod_range = ip_network(peers[node.name]["pod_range"])
        assert (pod_range.prefixlen, pod_range[0] in at.OVERLAY_PODS) == (24, True)
        assert ip_address(node.pod.address) in pod_range
        assert "podCIDR" not in mesh.lab.cluster.find("node", node.name)["spec"]


def test_pods_and_nodes_see_each_others_own_addresses(
    mesh: OverlayCluster, nodes: list[OverlayNode]
) -> None:
    first, second = nodes
    neighbour = first.inside(mesh.lab.cluster.run_pod(first.name))
    for source, target in (
        (first.pod, second.pod),
        (first.pod, neighbour),
        (first.pod, second.host),
        (first.host, second.pod),
        (first.host, second.host),
    ):
        assert seen_as(source, target) == source.address


def test_the_control_plane_reaches_a_pod_as_it_would_a_webhook(
    mesh: OverlayCluster, nodes: list[OverlayNode]
) -> None:
    assert seen_as(control_plane(mesh.lab), nodes[0].pod) == at.CONTROL_PLANE
    transfer(control_plane(mesh.lab), nodes[0].pod, 5)


def test_pods_reach_the_outside_by_masquerade(
    mesh: OverlayCluster, nodes: list[OverlayNode]
) -> None:
    node = nodes[0]
    router = NetEndpoint(node.site.router.path, str(node.site.lan[1]))
    assert seen_as(node.pod, router) == node.machine.address
    assert (
        seen_as(node.pod, NetEndpoint(mesh.lab.cloud.path, at.WEB)) == node.machine.source_address
    )
    api = wait_for("the API's Service", lambda: node.pod.dial(str(at.SERVICES[1]), 443, 2))
    api.close()


def test_a_service_answers_from_everywhere(
    mesh: OverlayCluster, nodes: list[OverlayNode], server: str
) -> None:
    far, near = nodes
    pod, service = near.inside(server), mesh.lab.cluster.find("service", server)["spec"]
    for client in (far.pod, near.pod):
        assert served_as(client, service["clusterIP"], POD_PORT, pod) == client.address
    for client in (far.host, near.host, pod):
        served_as(client, service["clusterIP"], POD_PORT, pod)


def test_a_node_port_answers_on_a_node_without_the_pod(
    mesh: OverlayCluster, nodes: list[OverlayNode], server: str
) -> None:
    far, near = nodes
    pod, service = near.inside(server), mesh.lab.cluster.find("service", server)["spec"]
    port = service["ports"][0]["nodePort"]
    router = NetEndpoint(far.site.router.path, str(far.site.lan[1]))
    served_as(router, far.machine.address, port, pod)
    served_as(control_plane(mesh.lab), far.address, port, pod)
    served_as(near.pod, far.address, port, pod)


def test_a_host_port_answers_on_the_overlay_and_on_the_lan(
    nodes: list[OverlayNode], server: str
) -> None:
    far, near = nodes
    pod = near.inside(server)
    router = NetEndpoint(near.site.router.path, str(near.site.lan[1]))
    assert served_as(far.pod, near.address, HOST_PORT, pod) == far.pod.address
    assert served_as(router, near.machine.address, HOST_PORT, pod) == router.address
    served_as(near.host, near.address, HOST_PORT, pod)
