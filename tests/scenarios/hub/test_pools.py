"""Pools, in a lab whose hubs have subnets with zones and tags."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from ipaddress import ip_address, ip_network
from typing import Any

import pytest

from lab import addresses as at
from lab.host import TESTS
from lab.hub import HubSettings
from lab.instance import Lab
from lab.machine import Machine
from support.assertions import harmless_refusal
from support.driver import init, init_command, refusal
from support.enrolment import CsrClient, answer_to
from support.overlay_cluster import private_lab

CNI, INTERNAL = {"kubernetes.io/role/cni": "1"}, {"kubernetes.io/role/internal-elb": "1"}
SUBNETS: dict[str, dict[str, Any]] = {
    "servers": {"cidr": "10.127.9.0/24", "use": "node", "tags": INTERNAL},
    "far": {"cidr": "10.161.0.0/16", "use": "pod", "zone": "rack-b", "tags": CNI},
    "near": {"cidr": "10.162.0.0/16", "use": "pod", "zone": "rack-a", "tags": CNI},
    "web": {"cidr": "10.163.0.0/16", "use": "pod"},
    "tiny": {"cidr": "10.164.0.0/24", "use": "pod"},
    "guarded": {"cidr": "10.165.0.0/16", "use": "pod"},
}
EXAMPLE = "---" + (TESTS.parent / "examples/pool.yaml").read_text().split("---", 1)[1]
ZONE = "--zone=rack-a"


@pytest.fixture(scope="module")
def lab() -> Iterator[Lab]:
    pools = [
        {"name": "ruled", "limits": {"cpu": 2}, "subnets": ["guarded"]},
        {"name": "closed", "allow": ["arn:aws:iam::111122223333:role/path/hybrid-node"]},
    ]
    subnets = [{"id": key, **each} for key, each in SUBNETS.items()]
    settings = HubSettings("10.127.0.0/24", pods="10.160.0.0/16", more_subnets=subnets, pools=pools)
    groups = [{"name": "pods", "tags": {"Name": "eks-pod-sg"}, "allow": [{"from": "10.0.0.0/8"}]}]
    settings = replace(settings, security_groups=groups)
    with private_lab("pools", settings) as made:
        yield made


def is_in(address: str, subnet: str) -> bool:
    return ip_address(address.partition("/")[0]) in ip_network(SUBNETS[subnet]["cidr"])


def csr_client(pool: str, cpus: int = 2, **more: Any) -> CsrClient:
    capacity = {"cpuMillis": cpus * 1000, "memoryBytes": 1 << 30}
    return CsrClient(allocation={"capacity": capacity, "pool": {"name": pool, **more}})


def deploy(lab: Lab, pool: str) -> Any:
    """The Ready pod of a Deployment that asks for the pool."""
    container = {"name": "main", "image": at.BUSYBOX_IMAGE, "command": ["sleep", "infinity"]}
    spec = {"nodeSelector": {"karpenter.sh/nodepool": pool}, "containers": [container]}
    template = {"metadata": {"labels": {"app": pool}}, "spec": spec}
    kind = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": pool}}
    selector = {"matchLabels": {"app": pool}}
    lab.cluster.apply({**kind, "spec": {"selector": selector, "template": template}})
    lab.kubectl("rollout", "status", f"deployment/{pool}", "--timeout=120s")
    (pod,) = lab.cluster.find("pods", f"--selector=app={pool}")["items"]
    return pod


@pytest.mark.full
def test_a_pools_pods_get_the_tagged_subnet_of_the_nodes_zone(lab: Lab, machine: Machine) -> None:
    config = lab.config(machine, "iam-ra", overlay=True, extra=EXAMPLE)
    assert "the node has rack-c" in harmless_refusal(machine, "--zone=rack-c")
    log = machine.run(*init_command(ZONE)).stderr
    assert log.count("not applied") == 1

    pod = deploy(lab, "batch")
    assert pod["spec"]["nodeName"] == machine.name
    assert is_in(pod["status"]["podIP"], "near")
    assert is_in(pod["status"]["hostIP"], "servers")
    node = lab.cluster.find("node", machine.name)
    assert node["metadata"]["labels"]["team"] == "data"
    assert "batch" in [each["key"] for each in node["spec"]["taints"]]
    assert init(machine, "--dry-run", config=None) == {"changes": []}

    machine.write(config.path, config.text.replace("name: batch", "name: other"))
    assert "another pool" in harmless_refusal(machine, ZONE)


@pytest.mark.full
def test_a_second_pool_gets_another_subnet(lab: Lab, machine: Machine) -> None:
    # The hub opens this pool to the lab's role alone.
    text = EXAMPLE.replace("name: batch", "name: closed")
    selector = 'tags: {kubernetes.io/role/cni: "1"}'
    config = lab.config(machine, "iam-ra", overlay=True, extra=text.replace(selector, "id: wbe"))
    message = refusal(machine, "init", "-c", config.path, ZONE)
    assert "no pod subnet matches" in message
    assert "10.162.0.0/16 (near, in rack-a, kubernetes.io/role/cni=1)" in message

    # This one is given, and the join then fails, since the machine has an address in it.
    machine.write(config.path, config.text.replace("id: wbe", "id: near"))
    machine.sh("ip address add 10.162.0.1/16 dev eth0")
    assert "10.162.0.0/16" in refusal(machine, "init", "-c", config.path, ZONE)
    machine.sh("ip address delete 10.162.0.1/16 dev eth0")

    machine.write(config.path, config.text.replace("id: wbe", "id: web"))
    init(machine, ZONE)
    assert is_in(deploy(lab, "closed")["status"]["podIP"], "web")


@pytest.mark.full
def test_a_pools_limit_holds_when_twenty_enrol_at_once_on_two_hubs(lab: Lab) -> None:
    lab.add_hub()
    limits = {"cpuMillis": 15000}
    clients = [csr_client("small", limits=limits) for _ in range(20)]
    with ThreadPoolExecutor(len(clients)) as threads:
        requests = list(threads.map(lambda each: each.file(lab), clients))
    answers = [answer_to(lab, each) for each in requests]
    taken = [each for each, answer in zip(clients, answers, strict=True) if answer.chain]
    assert len(taken) == 7
    assert all("its limit is 15 CPUs" in each.denial for each in answers if not each.chain)
    assert sum(each["pool"] == "small" for each in lab.hub.peers().values()) == 7

    assert taken[0].enrol(lab).chain, "a member may renew"
    larger = replace(csr_client("small", 64, limits=limits), name=taken[0].name)
    assert "is full" in larger.enrol(lab).denial
    lab.hub.run("revoke", taken[0].name)
    assert csr_client("small", limits=limits).enrol(lab).chain
    tight = {"memoryBytes": 7 << 30}
    assert "7 GiB of memory" in csr_client("small", 1, limits=tight).enrol(lab).denial


@pytest.mark.full
def test_the_hubs_pools_beat_the_nodes_file(lab: Lab) -> None:
    claims: dict[str, Any] = {"limits": {"cpuMillis": 99000}, "podSubnets": [{"id": "web"}]}
    first = csr_client("ruled", **claims)
    assert first.enrol(lab).chain
    assert is_in(lab.hub.peers()[first.name]["pod_range"], "guarded")
    assert "its limit is 2 CPUs" in csr_client("ruled", **claims).enrol(lab).denial
    outsider = csr_client("other", podSubnets=[{"id": "guarded"}])
    assert "no pod subnet matches" in outsider.enrol(lab).denial
    assert "not open to" in csr_client("closed").enrol(lab).denial


@pytest.mark.full
def test_a_pools_full_subnet_is_named(lab: Lab) -> None:
    first, second = (csr_client("cramped", podSubnets=[{"id": "tiny"}]) for _ in range(2))
    assert first.enrol(lab).chain
    assert "10.164.0.0/24 (tiny) is full" in second.enrol(lab).denial
