"""The lab's VPC behaves as EC2's does, so a fault in the other scenarios is the hub's."""

import json
import socket
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

import pytest

from fake_aws.network import Rule
from lab import addresses as at
from lab.host import ENVIRONMENT, TESTS
from lab.machine import Machine
from lab.vpc import plan
from lab.vpc.endpoint import Access
from lab.vpc.instance import VpcLab
from support.gateway import api_answers, balancer, cloud_node, endpoint_access
from support.overlay_cluster import OverlayCluster
from support.streams import NetEndpoint, control_plane, on_lan, seen_as

BEYOND = "10.250.0.1"


@pytest.fixture(scope="module")
def outsider(sites: OverlayCluster) -> Machine:
    return sites.fleet(nat="hard")


def ec2(vpc: VpcLab, command: str) -> None:
    words = [f"{TESTS}/bin/lab", "aws", "ec2", *command.split()]
    subprocess.run(words, env=ENVIRONMENT | {"LAB": vpc.name}, check=True)


def arrives(source: NetEndpoint, target: NetEndpoint, port: int = 0) -> bool:
    """One way. The kernel has taken a datagram across all namespaces long before the timeout."""
    with (
        target.listen(port, socket.SOCK_DGRAM) as listener,
        source.listen(kind=socket.SOCK_DGRAM) as sender,
    ):
        sender.sendto(b"?", listener.getsockname())
        listener.settimeout(0.5)
        try:
            return listener.recv(1) == b"?"
        except TimeoutError:
            return False


@pytest.fixture
def open_groups(vpc: VpcLab) -> Iterator[None]:
    """So that only routes and checks can stop a packet."""
    with ExitStack() as undo:
        for group in vpc.aws.network().security_groups:
            undo.enter_context(vpc.admitting(group.id, Rule(cidr="0.0.0.0/0")))
        yield


@pytest.fixture
def beyond(vpc: VpcLab) -> Iterator[NetEndpoint]:
    """An address outside the VPC, which the cloud node answers for as a hub would."""
    network = vpc.cloud_node.network
    with ExitStack() as undo:
        network.ip(f"address add {BEYOND}/32 dev lo")
        undo.callback(network.ip, f"address delete {BEYOND}/32 dev lo")
        undo.callback(vpc.aws.set_source_dest_check, vpc.attachment("cloud").interface.id, True)
        for table in plan.TABLES:
            undo.callback(vpc.aws.set_route, table, f"{BEYOND}/32", None)
        yield NetEndpoint(network.path, BEYOND)


@pytest.mark.usefixtures("open_groups")
def test_the_router_obeys_each_table_and_the_check(vpc: VpcLab, beyond: NetEndpoint) -> None:
    def passes() -> list[bool]:
        plane = control_plane(vpc)
        return [arrives(plane, beyond), arrives(balancer(vpc), beyond), arrives(beyond, plane)]

    interface = f"--network-interface-id={vpc.attachment('cloud').interface.id}"
    route = f"--destination-cidr-block={BEYOND}/32 --route-table-id"
    ec2(vpc, f"create-route {interface} {route}={plan.MAIN_TABLE}")
    assert passes() == [False, False, False]
    ec2(vpc, f"modify-network-interface-attribute {interface} --no-source-dest-check")
    assert passes() == [True, False, True]
    ec2(vpc, f"create-route {interface} {route}={plan.BALANCER_TABLE}")
    ec2(vpc, f"delete-route {route}={plan.MAIN_TABLE}")
    assert passes() == [False, True, True]


@pytest.mark.usefixtures("open_groups")
def test_only_a_routed_site_reaches_private_addresses(
    vpc: VpcLab, sites: OverlayCluster, outsider: Machine
) -> None:
    for target in (control_plane(vpc), on_lan(vpc.hub.machine), balancer(vpc)):
        assert not arrives(on_lan(outsider), target)
    outsider.run("nc", "-z", "-w30", vpc.hub.host, "443")
    routed = on_lan(sites.fleet())
    assert seen_as(routed, control_plane(vpc)) == routed.address


@pytest.mark.parametrize(
    ("access", "private_outside", "private_inside"),
    [("public", False, False), ("both", False, True), ("private", True, True)],
)
def test_the_endpoint_resolves_and_answers_by_its_access(
    vpc: VpcLab, outsider: Machine, access: Access, private_outside: bool, private_inside: bool
) -> None:
    endpoint = vpc.endpoint
    with endpoint_access(vpc, access):
        for machine, private in ((outsider, private_outside), (vpc.cloud_node, private_inside)):
            answers = machine.sh(f"getent hosts {at.API_HOST} | cut -d' ' -f1").split()
            assert answers == (endpoint.private_addresses if private else [endpoint.public_address])
        assert api_answers(vpc, on_lan(outsider), endpoint.public_address) == (access != "private")
        for address in endpoint.private_addresses:
            assert api_answers(vpc, on_lan(vpc.cloud_node), address)


def test_the_public_address_answers_only_its_access_cidrs(vpc: VpcLab, outsider: Machine) -> None:
    callers = (outsider, vpc.cloud_node)
    address = vpc.endpoint.public_address
    try:
        for admitted in callers:
            vpc.endpoint.set_public_access_cidrs(f"{admitted.source_address}/32")
            assert [each for each in callers if api_answers(vpc, on_lan(each), address)] == [
                admitted
            ]
    finally:
        vpc.endpoint.set_public_access_cidrs("0.0.0.0/0")


def test_a_group_admits_by_protocol_port_and_source(vpc: VpcLab) -> None:
    source, target = balancer(vpc), on_lan(vpc.cloud_node)

    def open_ports(rule: Rule) -> list[int]:
        with vpc.admitting(plan.CLOUD_NODE_GROUP, rule):
            return [port for port in (5000, 5001, 5002) if arrives(source, target, port)]

    assert open_ports(Rule("udp", 5001, 5002, f"{source.address}/32")) == [5001, 5002]
    assert open_ports(Rule("udp", 5000, 5000, group=plan.BALANCER_GROUP)) == [5000]
    assert open_ports(Rule("tcp", 5000, 5002, "0.0.0.0/0")) == []
    assert open_ports(Rule(cidr=str(plan.MAIN_SUBNET))) == []
    assert open_ports(Rule(group=plan.HUB_GROUP)) == []


def test_a_group_lets_answers_through_both_ways(vpc: VpcLab) -> None:
    """The cloud node admits nothing from the balancer, which here may start nothing either."""
    cloud = on_lan(vpc.cloud_node)
    (group,) = (
        each for each in vpc.aws.network().security_groups if each.id == plan.BALANCER_GROUP
    )
    try:
        vpc.aws.put_security_group(replace(group, egress=[]))
        assert seen_as(cloud, balancer(vpc)) == cloud.address
        assert not arrives(balancer(vpc), on_lan(vpc.hub.machine))
    finally:
        vpc.aws.put_security_group(group)
    assert arrives(balancer(vpc), on_lan(vpc.hub.machine))
    assert not arrives(balancer(vpc), cloud)


def test_groups_judge_forwarded_traffic_by_its_own_addresses(
    vpc: VpcLab, beyond: NetEndpoint
) -> None:
    """The cloud node and the control plane are in one group, which admits its own members."""
    plane, interface = control_plane(vpc), vpc.attachment("cloud").interface.id
    vpc.aws.set_source_dest_check(interface, False)
    vpc.aws.set_route(plan.BALANCER_TABLE, f"{BEYOND}/32", interface)
    assert arrives(on_lan(vpc.cloud_node), plane)
    assert (arrives(beyond, plane), arrives(balancer(vpc), beyond)) == (False, False)
    rules = (Rule(cidr=f"{BEYOND}/32"), Rule(group=plan.BALANCER_GROUP))
    with vpc.admitting(plan.CLUSTER_GROUP, *rules):
        assert (arrives(beyond, plane), arrives(balancer(vpc), beyond)) == (True, True)


def test_a_hub_has_metadata_behind_a_token(vpc: VpcLab) -> None:
    hub = vpc.hubs[1].machine
    root = f"http://{at.METADATA}/latest"
    assert hub.sh(f"curl -s -w '%{{http_code}}' {root}/meta-data/mac") == "401"
    token = hub.sh(f"curl -fsX PUT -H X-aws-ec2-metadata-token-ttl-seconds:60 {root}/api/token")

    def get(path: str) -> str:
        return hub.sh(f"curl -fs -H X-aws-ec2-metadata-token:{token} {root}/meta-data/{path}")

    assert get("mac") in hub.sh("ip link show eth0")
    interface = get(f"network/interfaces/macs/{get('mac')}/interface-id")
    assert interface == vpc.attachment(hub.name).interface.id
    keys = json.loads(get(f"iam/security-credentials/{get('iam/security-credentials/')}"))
    assert keys["SecretAccessKey"] in vpc.aws.issued_secrets("")["secret key"]


def test_the_cloud_node_runs_pods_in_the_vpc_without_nodegraft(vpc: VpcLab) -> None:
    with cloud_node(vpc) as cloud:
        assert cloud.machine.run("sh", "-c", "command -v nodegraft", check=False).returncode
        assert seen_as(cloud.pod, balancer(vpc)) == cloud.pod.address
        assert vpc.kubectl("exec", cloud.pod_name, "--", "echo", "yes").stdout == "yes\n"
