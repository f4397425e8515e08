"""The Terraform module `aws`, against the real provider's schema and with that provider mocked."""

import base64
import gzip
import json
from collections.abc import Iterator
from typing import Any

import pytest
import yaml

from lab.host import CACHE, run
from lab.instance import Lab
from lab.machine import USER, Machine
from lab.vpc import plan
from support.assertions import booted_machine
from support.terraform import HOME, MODULES, binary, bring, equip, tofu

PROVIDER = CACHE / "env/terraform-provider-aws"
THERE = f"-chdir={MODULES}/aws"

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(not PROVIDER.exists(), reason="`tests/bin/setup --full` installs it"),
]

RANGES = {"node_cidr": "10.200.0.0/20", "pod_cidr": "10.208.0.0/12"}
VPC = {
    "vpc_id": "vpc-1",
    "cluster_security_group_id": "sg-1",
    "endpoint_private_access": True,
    "endpoint_public_access": True,
    "public_access_cidrs": ["198.51.100.0/24"],
    "subnet_ids": ["subnet-a", "subnet-b"],
    "security_group_ids": [],
}
ACCESS = {"authentication_mode": "API", "bootstrap_cluster_creator_admin_permissions": False}
NETWORK = {
    "ip_family": "ipv4",
    "service_ipv4_cidr": "172.20.0.0/16",
    "service_ipv6_cidr": "",
    "elastic_load_balancing": [],
}
CLUSTER = {
    "arn": "arn:aws:eks:us-west-2:111122223333:cluster/prod",
    "vpc_config": [VPC],
    "access_config": [ACCESS],
    "kubernetes_network_config": [NETWORK],
    "remote_network_config": [
        {"remote_node_networks": [{"cidrs": [RANGES["node_cidr"]]}], "remote_pod_networks": []}
    ],
}
MOCKED = """
mock_provider "aws" {
  mock_data "aws_eks_cluster" { defaults = CLUSTER }
  mock_data "aws_route_tables" { defaults = { ids = TABLES } }
  mock_data "aws_vpc" {
    defaults = {
      main_route_table_id     = "rtb-0000000000000000a"
      cidr_block_associations = [{ association_id = "a", cidr_block = "10.0.0.0/16", state = "" }]
    }
  }
  mock_resource "aws_iam_role" { defaults = { arn = "arn:aws:iam::111122223333:role/a" } }
  mock_resource "aws_eip" { defaults = { public_ip = "192.0.2.1" } }
}
"""


@pytest.fixture(scope="module")
def desk(lab: Lab) -> Iterator[Machine]:
    (plugin,) = (
        each
        for each in PROVIDER.rglob("terraform-provider-aws*")
        if each.stat().st_size > 1e8 and not each.is_symlink()
    )
    architecture = run("dpkg", "--print-architecture").strip()
    mirror = f"/var/providers/registry.opentofu.org/hashicorp/aws/6.10.0/linux_{architecture}"
    with booted_machine(lab) as machine:
        equip(machine).run("mkdir", "-p", mirror)
        bring(machine, plugin, f"{mirror}/terraform-provider-aws_v6.10.0")
        tofu(machine, THERE, "init", "-plugin-dir=/var/providers")
        yield machine


def hubs(**changes: object) -> dict[str, object]:
    subnets = ["subnet-1", "subnet-2"]
    return {"binary": binary(), "ami": "ami-1", "subnet_ids": subnets, **RANGES, **changes}


def apply_each(
    desk: Machine, *variables: dict[str, object], tables: tuple[str, ...] = (), **cluster: object
) -> list[Any]:
    """Apply one set of variables after the other to one state. Gives OpenTofu's events."""
    text = MOCKED.replace("CLUSTER", json.dumps(CLUSTER | cluster))
    text = text.replace("TABLES", json.dumps(tables))
    for number, given in enumerate(variables):
        values = ({"cluster_name": "prod"} | given).items()
        lines = "".join(f"{key} = {json.dumps(value)}\n" for key, value in values)
        text += f'run "apply_{number}" {{\nvariables {{\n{lines}}}\n}}\n'
    desk.write(f"{HOME}/{MODULES}/aws/mocked.tftest.hcl", text)
    result = desk.run("tofu", THERE, "test", "-json", "-verbose", user=USER, check=False)
    return [json.loads(line) for line in result.stdout.splitlines()]


def complaints(events: list[Any]) -> str:
    return "\n".join(json.dumps(each["diagnostic"]) for each in events if "diagnostic" in each)


def resources(events: list[Any]) -> dict[str, Any]:
    """As the last apply has left them."""
    assert not complaints(events)
    *_, state = (each["test_state"] for each in events if "test_state" in each)
    return {each["address"]: each["values"] for each in state["values"]["root_module"]["resources"]}


def hub_config(made: dict[str, Any], number: int = 0) -> str:
    first = yaml.safe_load(made[f"aws_instance.hub[{number}]"]["user_data"])["write_files"][0]
    return gzip.decompress(base64.b64decode(first["content"])).decode()


def rules_for_cidrs(made: dict[str, Any]) -> set[tuple[str, int, str]]:
    rules = [each for address, each in made.items() if "ingress_rule" in address]
    return {
        (each["ip_protocol"], each["from_port"], each["cidr_ipv4"])
        for each in rules
        if each["cidr_ipv4"]
    }


def test_a_ca_takes_the_place_of_the_activation(desk: Machine) -> None:
    made = resources(apply_each(desk, {"ca_certificate": "a CA"}))
    assert made["aws_rolesanywhere_profile.nodes[0]"]["accept_role_session_name"]
    assert "x509Subject/CN" in made["aws_iam_role.node"]["assume_role_policy"]
    assert not [each for each in made if "hub" in each or "activation" in each]


def test_it_configures_two_hubs_and_leaves_port_443_to_eks(desk: Machine) -> None:
    made = resources(apply_each(desk, {"hubs": hubs(route_table_ids=list(plan.TABLES))}))
    assert "aws_ssm_activation.nodes[0]" in made
    statements = json.loads(made["aws_iam_role_policy.hub[0]"]["policy"])["Statement"]
    assert {action for each in statements for action in each["Action"]} == set(plan.HUB_ACTIONS)
    for number in (0, 1):
        assert made[f"aws_network_interface.hub[{number}]"]["subnet_id"] == f"subnet-{number + 1}"
        text = hub_config(made, number)
        assert "hub's" in desk.run("nodegraft", "config", "check", "-c", "-", stdin=text).stdout
        assert yaml.safe_load(text)["spec"]["gateway"]["routeTableIds"] == list(plan.TABLES)
    assert rules_for_cidrs(made) == {
        (protocol, 53, cidr) for protocol in ("udp", "tcp") for cidr in RANGES.values()
    }


@pytest.mark.parametrize(
    ("associated", "expected"), [((), "rtb-0000000000000000a"), (("rtb-b",), "rtb-b")]
)
def test_a_subnet_has_its_own_route_table_or_else_the_main_one(
    desk: Machine, associated: tuple[str, ...], expected: str
) -> None:
    made = resources(apply_each(desk, {"hubs": hubs(open_dns=False)}, tables=associated))
    assert yaml.safe_load(hub_config(made))["spec"]["gateway"]["routeTableIds"] == [expected]
    assert f"route-table/{expected}" in made["aws_iam_role_policy.hub[0]"]["policy"]
    assert not rules_for_cidrs(made)


def test_each_cluster_gets_its_own_role(desk: Machine) -> None:
    def role(cluster: str) -> str:
        made = resources(apply_each(desk, {"cluster_name": cluster}))
        return str(made["aws_iam_role.node"]["name"])

    assert role("prod") == "nodegraft-us-west-2-prod-node"
    long = {role("c" * 99 + last) for last in "ab"}
    assert [len(each) for each in long] == [64, 64]


def test_what_exists_keeps_its_name(desk: Machine) -> None:
    made = resources(apply_each(desk, {"name": "nodegraft", "hubs": hubs()}, {"hubs": hubs()}))
    assert made["aws_instance.hub[0]"]["tags"]["Name"] == "nodegraft-us-west-2-prod-hub-1"
    assert made["aws_iam_role.node"]["name"] == "nodegraft-node"
    for kind in ("iam_role", "iam_instance_profile", "security_group"):
        assert made[f"aws_{kind}.hub[0]"]["name"] == "nodegraft-hub"


@pytest.mark.parametrize(
    ("cluster", "words"),
    [
        ({"access_config": [ACCESS | {"authentication_mode": "CONFIG_MAP"}]}, "access entries"),
        ({"kubernetes_network_config": [NETWORK | {"ip_family": "ipv6"}]}, "IPv4"),
        ({"remote_network_config": []}, "--remote-network-config"),
        ({"vpc_config": [VPC | {"endpoint_private_access": False}]}, "publicAccessCidrs"),
    ],
)
def test_a_cluster_that_would_not_work_is_named(
    desk: Machine, cluster: dict[str, Any], words: str
) -> None:
    assert words in complaints(apply_each(desk, {"hubs": hubs()}, **cluster))
