"""The VPC's side of the overlay: which hub is the gateway, and who calls through it."""

import secrets
import ssl
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from lab import addresses as at
from lab.fleet import Fleet
from lab.host import wait_for
from lab.hub import Hub, HubSettings
from lab.instance import Lab
from lab.machine import Machine
from lab.vpc import plan
from lab.vpc.endpoint import Access
from lab.vpc.instance import VpcLab
from support.overlay_cluster import OverlayCluster, OverlayNode
from support.streams import POD_PORT, NetEndpoint, served_as

TIMEOUT = 120
NODES, PODS = RANGES = str(at.OVERLAY_NODES), str(at.OVERLAY_PODS)
WRITES = ("CreateRoute", "ReplaceRoute", "DeleteRoute")


def timed[T](what: str, probe: Callable[[], T | None], timeout: float = TIMEOUT) -> T:
    began = time.monotonic()
    value = wait_for(what, probe, timeout)
    print(f"{time.monotonic() - began:.1f} s for {what}")
    return value


def interface_of(vpc: VpcLab, hub: Hub) -> str:
    return vpc.attachment(hub.machine.name).interface.id


def targets(vpc: VpcLab) -> set[str | None]:
    """Where the tables lead the overlay's ranges."""
    return {routes.get(each) for routes in map(vpc.aws.routes, plan.TABLES) for each in RANGES}


def route_writes(vpc: VpcLab, since: float, hub: Hub | None = None) -> list[str]:
    calls = vpc.aws.calls(client=hub.machine.source_address if hub else None, since=since)
    return [each.operation for each in calls if each.operation in WRITES and not each.error]


def lease_holder(vpc: VpcLab) -> str | None:
    lease = vpc.cluster.find("--namespace=nodegraft-system", "lease", "nodegraft-gateway")
    return lease["spec"].get("holderIdentity") if lease else None


def wait_for_routes(vpc: VpcLab, hub: Hub) -> None:
    wait_for(f"routes to {hub.name}", lambda: targets(vpc) == {interface_of(vpc, hub)}, TIMEOUT)


def roles(vpc: VpcLab, *nodes: OverlayNode) -> tuple[Hub, Hub]:
    """The leader and the standby, once the Lease, the routes, the hubs and these nodes agree."""

    def agreed() -> tuple[Hub, Hub] | None:
        holder = lease_holder(vpc)
        for leader, standby in (vpc.hubs, vpc.hubs[::-1]):
            if (
                holder == leader.name
                and targets(vpc) == {interface_of(vpc, leader)}
                and (leader.status()["gateway"], standby.status()["gateway"]) == (True, False)
                and all(follows(node.status(), leader) for node in nodes)
            ):
                return leader, standby
        return None

    return wait_for("one gateway, which every node follows", agreed, TIMEOUT)


def follows(status: Any, leader: Hub) -> bool:
    return status["gateway"] == leader.name and all(each["connected"] for each in status["hubs"])


def restart_hubs(vpc: VpcLab, settings: HubSettings) -> None:
    vpc.stop("hub")
    for hub in vpc.hubs:
        hub.configure(settings)
    vpc.start("hub")
    roles(vpc)


@contextmanager
def hubs_with(vpc: VpcLab, **changes: Any) -> Iterator[None]:
    before = vpc.hub.settings
    try:
        restart_hubs(vpc, replace(before, **changes))
        yield
    finally:
        restart_hubs(vpc, before)


@contextmanager
def endpoint_access(vpc: VpcLab, access: Access) -> Iterator[None]:
    vpc.endpoint.set_access(access)
    try:
        yield
    finally:
        vpc.endpoint.set_access("both")


@contextmanager
def own_fleet(vpc: VpcLab) -> Iterator[OverlayCluster]:
    """For nodes that must be gone before the hubs or the endpoint change back."""
    with ExitStack() as cleanup:
        mesh = OverlayCluster(Fleet(vpc, cleanup))
        try:
            yield mesh
        except Exception:
            for title, text in mesh.report().items():
                print(f"--- {title}\n{text[-8000:]}")
            raise


def plain_node(lab: Lab, machine: Machine) -> OverlayNode:
    """One with no overlay, for its pods and its host network."""
    node = OverlayNode(lab, machine, machine.name)
    node.address = machine.address
    return node


@contextmanager
def cloud_node(vpc: VpcLab) -> Iterator[OverlayNode]:
    node = plain_node(vpc, vpc.cloud_node)
    try:
        yield node
    finally:
        vpc.kubectl("delete", "pods", f"--field-selector=spec.nodeName={node.name}", "--wait=false")


def balancer(vpc: VpcLab) -> NetEndpoint:
    return NetEndpoint(vpc.balancer.path, vpc.attachment("balancer").address)


def api_answers(lab: Lab, source: NetEndpoint, address: str = str(at.SERVICES[1])) -> bool:
    """Eight times, so that kube-proxy is all but sure to pick each address behind the Service."""
    tls = ssl.create_default_context(cafile=lab.cluster.trusted)

    def once() -> bool:
        with suppress(OSError):
            if plain := source.dial(address, 443, 2):
                with tls.wrap_socket(plain, server_hostname="kubernetes") as connection:
                    connection.sendall(b"GET /version HTTP/1.0\r\n\r\n")
                    return b" 200 " in connection.recv(100)
        return False

    return all(once() for _ in range(8))


def through_service(source: NetEndpoint, node: OverlayNode) -> str:
    """Call a new Service of the node's pod, and return who the pod takes the caller for."""
    lab = node.lab
    name = f"service-{secrets.token_hex(4)}"
    lab.kubectl("expose", "pod", node.pod_name, f"--name={name}", f"--port={POD_PORT}")
    try:
        address = lab.cluster.find("service", name)["spec"]["clusterIP"]
        return served_as(source, address, POD_PORT, node.pod)
    finally:
        lab.kubectl("delete", "service", name)


def start_pods(*nodes: OverlayNode) -> None:
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda node: node.pod, nodes))


def ready_since(node: OverlayNode) -> str | None:
    conditions = node.lab.cluster.find("node", node.name)["status"]["conditions"]
    (ready,) = (each for each in conditions if each["type"] == "Ready")
    return ready["lastTransitionTime"] if ready["status"] == "True" else None


def wait_for_heartbeat(node: OverlayNode) -> None:
    """Wait until kubelet has reached the API server again."""

    def renewed() -> object:
        lease = node.lab.cluster.find("--namespace=kube-node-lease", "lease", node.name)
        return lease and lease["spec"]["renewTime"]

    last = renewed()
    timed(f"a heartbeat of {node.name}", lambda: renewed() != last, 2 * TIMEOUT)
