"""The AWS CLI against the fake's EC2, and against the EKS calls that cure a hub's faults."""

import json
from collections.abc import Iterator
from importlib import import_module
from typing import Any
from xml.etree import ElementTree

import pytest

from fake_aws.control import Credentials
from fake_aws.network import Interface, PrefixList, RouteTable, Subnet
from fake_aws.testing import sample
from fake_aws.testing.clients import client, refusal
from fake_aws.testing.loopback import Answer, Loopback, running
from fake_aws.testing.signers import Draft

TABLE, ONE, OTHER, RANGE = "rtb-01", "eni-01", "eni-02", "10.9.0.0/16"
ROUTES = {"10.0.0.0/16": "local", "10.1.0.0/16": "tgw-01", "pl-01": "vpce-01", "10.2.0.0/16": ONE}
ROUTE = f"--route-table-id={TABLE} --destination-cidr-block={RANGE}"


@pytest.fixture(scope="module")
def started() -> Iterator[Loopback]:
    with running() as fake:
        yield fake


@pytest.fixture
def fake(started: Loopback) -> Loopback:
    started.control.put_route_table(RouteTable(TABLE, "vpc-01", ROUTES))
    for name in (ONE, OTHER):
        interface = Interface(
            name, "vpc-01", "i-01", "02:00:00:00:00:01", "10.0.0.5", ["10.0.1.0/28"]
        )
        started.control.put_interface(interface)
    return started


def aws(fake: Loopback, command: str) -> Any:
    result = fake.aws(fake.control.admin_credentials(), *command.split())
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout or "null")


def post(fake: Loopback, form: str, keys: Credentials | None = None) -> Answer:
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    body = f"Version=2016-11-15&Action={form}".encode()
    draft = Draft("POST", "https://ec2.us-west-2.amazonaws.com/", headers, body)
    return draft.sign(keys or fake.control.admin_credentials(), "ec2").send(fake)


def test_a_route_is_created_replaced_and_deleted(fake: Loopback) -> None:
    assert aws(fake, f"ec2 create-route {ROUTE} --network-interface-id={ONE}")["Return"] is True
    assert fake.control.routes(TABLE)[RANGE] == ONE
    aws(fake, f"ec2 replace-route {ROUTE} --network-interface-id={OTHER}")
    [table] = aws(fake, f"ec2 describe-route-tables --route-table-ids {TABLE}")["RouteTables"]
    local, transit, listed, _, ours = table["Routes"]
    assert (local["GatewayId"], transit["TransitGatewayId"]) == ("local", "tgw-01")
    assert listed["DestinationPrefixListId"] == "pl-01"
    assert (ours["DestinationCidrBlock"], ours["NetworkInterfaceId"]) == (RANGE, OTHER)
    aws(fake, f"ec2 delete-route {ROUTE}")
    assert fake.control.routes(TABLE) == ROUTES


def test_the_source_destination_check_is_switched_off(fake: Loopback) -> None:
    modify = f"ec2 modify-network-interface-attribute --network-interface-id={ONE}"
    aws(fake, f"{modify} --no-source-dest-check")
    found = aws(fake, f"ec2 describe-network-interfaces --network-interface-ids {ONE} {OTHER}")
    assert [each["SourceDestCheck"] for each in found["NetworkInterfaces"]] == [False, True]


@pytest.mark.parametrize(
    ("action", "code"),
    [("ec2:CreateRoute", "DryRunOperation"), ("ec2:ReplaceRoute", "UnauthorizedOperation")],
)
def test_a_dry_run_tells_the_permission(fake: Loopback, action: str, code: str) -> None:
    keys = fake.control.role_credentials(fake.control.put_role("hub", [action]), "i-01")
    command = f"ec2 create-route {ROUTE} --network-interface-id={ONE} --dry-run"
    assert f"({code})" in fake.aws(keys, *command.split()).stderr
    assert fake.control.routes(TABLE) == ROUTES


def test_mistakes_get_ec2s_codes_and_change_nothing(fake: Loopback) -> None:
    to = f"RouteTableId={TABLE}&NetworkInterfaceId={ONE}&DestinationCidrBlock="
    mistakes = {
        f"CreateRoute&{to}10.1.0.0/16": "RouteAlreadyExists",
        f"CreateRoute&{to}10.0.1.0/24": "InvalidParameterValue",
        f"CreateRoute&{to}10.9.0.0": "InvalidParameterValue",
        f"CreateRoute&{to}{RANGE}&GatewayId=igw-01": "InvalidParameterCombination",
        f"CreateRoute&{to}{RANGE}&NetworkInterfaceId=eni-09": "InvalidNetworkInterfaceID.NotFound",
        f"ReplaceRoute&{to}{RANGE}": "InvalidParameterValue",
        f"DeleteRoute&RouteTableId={TABLE}&DestinationCidrBlock={RANGE}": "InvalidRoute.NotFound",
        "DeleteRoute": "MissingParameter",
        "DescribeRouteTables&RouteTableId.1=rtb-09": "InvalidRouteTableID.NotFound",
        f"DescribeRouteTables&RouteTableId={TABLE}": "UnknownParameter",
        "RunInstances": "InvalidAction",
    }
    for form, code in mistakes.items():
        assert post(fake, form).refusal == (400, code), form
    unknown = Credentials("AKIAUNKNOWN", "secret", None)
    assert post(fake, "DescribeRouteTables", unknown).refusal == (401, "AuthFailure")
    assert fake.control.routes(TABLE) == ROUTES


def check_against(shape: Any, element: ElementTree.Element) -> None:
    """The CLI passes over elements that it does not know, so a misspelt one would not show."""
    if shape.type_name in ("list", "structure"):
        members = shape.members.values() if shape.type_name == "structure" else [shape.member]
        known = {each.serialization.get("name"): each for each in members}
        for child in element:
            if (name := child.tag.partition("}")[2]) != "requestId":
                check_against(known[name], child)
    elif shape.type_name == "boolean":
        assert element.text in ("true", "false")
    elif getattr(shape, "enum", None):
        assert element.text in shape.enum


def test_every_element_of_a_description_is_in_botocores_model(fake: Loopback) -> None:
    model = import_module("botocore.session").Session().get_service_model("ec2")
    for operation in ("DescribeRouteTables", "DescribeNetworkInterfaces"):
        root = ElementTree.fromstring(post(fake, operation).body)
        assert root.tag == f"{{{model.metadata['xmlNamespace']}/}}{operation}Response"
        check_against(model.operation_model(operation).output_shape, root)


def test_eks_takes_access_entries_and_remote_networks(fake: Loopback) -> None:
    fake.control.put_cluster(
        "edge", endpoint="https://e.example", ca_pem="", version="1.34", remote_pod_cidrs=[RANGE]
    )
    entry = f"access-entry --cluster-name=edge --principal-arn={fake.control.put_role('hub')}"
    assert aws(fake, f"eks create-{entry}")["accessEntry"]["type"] == "STANDARD"
    changed = aws(fake, f"eks update-{entry} --kubernetes-groups hubs")["accessEntry"]
    assert changed["kubernetesGroups"] == ["hubs"]

    nodes = {"remoteNodeNetworks": [{"cidrs": ["10.8.0.0/16"]}]}
    setting = json.dumps(nodes).replace(" ", "")
    aws(fake, f"eks update-cluster-config --name=edge --remote-network-config={setting}")
    cluster = aws(fake, "eks describe-cluster --name=edge")["cluster"]
    assert cluster["remoteNetworkConfig"] == nodes | {"remotePodNetworks": [{"cidrs": [RANGE]}]}


def test_a_vpc_is_described_through_filters_and_pages(fake: Loopback) -> None:
    sample.seed(fake.control)
    fake.control.put_subnet(Subnet("subnet-02", sample.VPC, "10.0.16.0/20", "us-west-2b"))
    fake.control.put_subnet(Subnet("subnet-03", "vpc-01", "10.0.0.0/20", "us-west-2a"))
    fake.control.put_prefix_list(PrefixList("pl-01", [RANGE]))
    ec2 = client(fake, "ec2")
    ours = [{"Name": "vpc-id", "Values": [sample.VPC]}]
    fake.control.set_page_size(1)
    pages = list(ec2.get_paginator("describe_subnets").paginate(Filters=ours))
    fake.control.set_page_size(None)
    assert [[each["SubnetId"] for each in page["Subnets"]] for page in pages] == [
        [sample.SUBNET],
        ["subnet-02"],
    ]

    [table] = ec2.describe_route_tables(Filters=ours)["RouteTables"]
    associated = [(each.get("SubnetId"), each["Main"]) for each in table["Associations"]]
    assert associated == [(sample.SUBNET, False), (None, True)]
    assert ec2.get_managed_prefix_list_entries(PrefixListId="pl-01")["Entries"] == [{"Cidr": RANGE}]
    assert "filter 'vpc' is invalid" in refusal(
        ec2.describe_subnets, Filters=[ours[0] | {"Name": "vpc"}]
    )
