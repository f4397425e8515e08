"""All that a cluster does with a node behind a hard NAT, by each kind of API endpoint."""

import json
from collections.abc import Iterator

import pytest

from lab import addresses as at
from lab.assets.addons import COREDNS
from lab.host import CLUSTER_VERSION, wait_for
from lab.vpc.instance import VpcLab
from support.addons import GUARDED, cluster_dns, webhook
from support.gateway import (
    TIMEOUT,
    api_answers,
    balancer,
    cloud_node,
    endpoint_access,
    own_fleet,
    ready_since,
    roles,
    start_pods,
    through_service,
    timed,
    wait_for_heartbeat,
)
from support.node import dropping, outage, report_of
from support.overlay_cluster import INTERFACE, OverlayNode, join_overlay
from support.streams import NetEndpoint, on_lan, seen_as, transfer

STRICT = "net.ipv4.conf.all.rp_filter = 1\nnet.ipv4.conf.default.rp_filter = 1\n"


@pytest.fixture(scope="module")
def cloud(vpc: VpcLab) -> Iterator[OverlayNode]:
    with cloud_node(vpc) as node:
        yield node


@pytest.fixture(
    scope="module",
    params=[
        *(pytest.param(each, marks=pytest.mark.full) for each in ("public", "both")),
        "private",
    ],
)
def node(vpc: VpcLab, cloud: OverlayNode, request: pytest.FixtureRequest) -> Iterator[OverlayNode]:
    """It filters reverse paths strictly."""
    with endpoint_access(vpc, request.param), own_fleet(vpc) as mesh:
        machine = mesh.fleet(nat="hard", preinstalled=CLUSTER_VERSION)
        machine.write("/etc/sysctl.d/50-strict.conf", STRICT)
        machine.sh("sysctl --load /etc/sysctl.d/50-strict.conf")
        member = mesh.adopt("hard", join_overlay(vpc, machine, "ssm"))
        start_pods(member, cloud)
        roles(vpc, member)
        vpc.cluster.wait_until_serving(member.name)
        yield member


def test_the_api_server_calls_a_webhook_in_a_pod(vpc: VpcLab, node: OverlayNode) -> None:
    with webhook(node) as name:
        metadata = {"generateName": "guarded-", "labels": {GUARDED: name}}
        guarded = json.dumps({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})

        def denial() -> str | None:
            create = ("create", "--dry-run=server", "--validate=false", "-f", "-")
            answer = vpc.kubectl(*create, stdin=guarded, check=False).stderr
            print(answer, end="")
            return answer if "denied the request" in answer else None

        answer = wait_for("the webhook's denial", denial, TIMEOUT)
    assert f"{name} was called by {vpc.control_plane_address}" in answer


def test_the_api_server_reads_the_kubelets_metrics(vpc: VpcLab, node: OverlayNode) -> None:
    page = vpc.kubectl("get", f"--raw=/api/v1/nodes/{node.name}/proxy/metrics").stdout
    assert f'kubelet_node_name{{node="{node.name}"}} 1' in page


def test_pods_and_services_work_both_ways_with_the_cloud_node(
    node: OverlayNode, cloud: OverlayNode
) -> None:
    for near, far in ((node, cloud), (cloud, node)):
        assert seen_as(near.pod, far.pod) == near.pod.address
        assert seen_as(near.pod, far.host) == near.pod.address
        assert through_service(near.pod, far) == near.pod.address
        assert through_service(near.host, far) == near.address


@pytest.mark.skipif(not COREDNS.exists(), reason="conda-forge has no CoreDNS for this processor")
@pytest.mark.parametrize("served_by", ["the node", "the cloud"])
def test_cluster_dns_answers_across_the_gateway(
    vpc: VpcLab, node: OverlayNode, cloud: OverlayNode, served_by: str
) -> None:
    server, client = (node, cloud) if served_by == "the node" else (cloud, node)
    query = ("nslookup", "-type=a", "-timeout=1", "kubernetes.default.svc.cluster.local.")

    def answered() -> bool:
        answer = vpc.kubectl("exec", client.pod_name, "--", *query, check=False).stdout
        return f"Address: {at.SERVICES[1]}" in answer.splitlines()

    with cluster_dns(server):
        wait_for("an answer from CoreDNS", answered, TIMEOUT)


@pytest.mark.full
@pytest.mark.skipif(not COREDNS.exists(), reason="conda-forge has no CoreDNS for this processor")
def test_debug_names_the_security_group_that_keeps_the_node_from_the_clusters_dns(
    node: OverlayNode, cloud: OverlayNode
) -> None:
    def check() -> dict[str, str]:
        report = node.machine.run("nodegraft", "debug", "-o", "json", check=False).stdout
        return next(each for each in json.loads(report)["checks"] if each["name"] == "cluster-dns")

    with cluster_dns(cloud):
        wait_for("an answer from CoreDNS", lambda: check()["result"] == "pass", TIMEOUT)
        with dropping(node.machine, f"ip saddr {node.address} udp dport 53"):
            # The check is skipped for as long as kube-proxy is new.
            wait_for("a verdict", lambda: check()["result"] != "skip", TIMEOUT)
            assert "security group" in check()["fix"]


def test_a_load_balancer_reaches_a_pod_by_its_address(vpc: VpcLab, node: OverlayNode) -> None:
    assert seen_as(balancer(vpc), node.pod) == balancer(vpc).address
    transfer(balancer(vpc), node.pod, 5)


def test_only_a_private_endpoint_takes_the_nodes_own_connections_into_the_tunnel(
    vpc: VpcLab, node: OverlayNode
) -> None:
    def sources(process: str) -> set[str]:
        lines = node.machine.sh("ss -Htnp state established dport = :443").splitlines()
        local = (each.split()[2] for each in lines if f'"{process}"' in each)
        return {each.rpartition(":")[0] for each in local}

    private = vpc.endpoint.access == "private"
    for process in ("kubelet", "kube-proxy"):
        assert sources(process) == {node.address if private else node.machine.address}
    for address in (at.DNS, at.AWS, *(hub.machine.source_address for hub in vpc.hubs)):
        assert "dev eth0" in node.machine.sh(f"ip route get {address}")
    filters = node.machine.sh(f"cat /proc/sys/net/ipv4/conf/{{all,eth0,{INTERFACE}}}/rp_filter")
    assert max(filters.split()[:2]) == "1", filters


def test_a_host_of_the_site_in_the_service_cidr_is_reached_as_before(node: OverlayNode) -> None:
    mirror = NetEndpoint(node.site.router.path, str(at.SERVICES[-2]))
    node.site.router.ip(f"address replace {mirror.address}/32 dev lo")
    assert seen_as(on_lan(node.machine), mirror) == node.machine.address


def test_status_and_debug_find_nothing_wrong(node: OverlayNode) -> None:
    wait_for("a healthy status", lambda: report_of(node.machine, "status")["healthy"], TIMEOUT)
    report = node.machine.run("nodegraft", "debug", "-o", "json", check=False).stdout
    assert [each for each in json.loads(report)["checks"] if each["result"] == "fail"] == []


def wait_for_api(vpc: VpcLab, node: OverlayNode, when: str) -> None:
    timed(
        f"host and pod to reach the API's Service {when}",
        lambda: api_answers(vpc, node.host) and api_answers(vpc, node.pod),
    )


def test_host_and_pods_reach_the_api_service_also_after_all_hubs_were_away(
    vpc: VpcLab, node: OverlayNode
) -> None:
    wait_for_api(vpc, node, "at first")
    with outage(vpc, "hub"):
        wait_for("no hub", lambda: not any(each["connected"] for each in node.status()["hubs"]))
        assert not api_answers(vpc, node.pod)
        if vpc.endpoint.access != "private":
            wait_for_heartbeat(node)
    wait_for_api(vpc, node, "once the hubs are back")
    vpc.cluster.wait_until_serving(node.name)


@pytest.mark.full
def test_a_node_that_boots_while_no_hub_has_power_comes_back(
    vpc: VpcLab, node: OverlayNode
) -> None:
    try:
        for hub in vpc.hubs:
            hub.machine.power_off()
        node.machine.reboot()
        if vpc.endpoint.access == "private":
            wait_for("the node to be missed", lambda: not ready_since(node), TIMEOUT)
    finally:
        for hub in vpc.hubs:
            hub.machine.boot()
    timed("the API's Service once the hubs have power", lambda: api_answers(vpc, node.host))
    timed("the node to be Ready", lambda: ready_since(node))
    roles(vpc, node)
    vpc.cluster.wait_until_serving(node.name)
