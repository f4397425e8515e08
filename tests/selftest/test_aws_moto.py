"""The same calls to moto and to the fake, on loopback, get the same answers."""

import json
import re
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import pytest

from fake_aws.control import Bucket
from fake_aws.network import RouteTable, SecurityGroup, Subnet, Vpc
from fake_aws.testing import sample
from fake_aws.testing.clients import client, client_at, refusal
from fake_aws.testing.loopback import LOOPBACK, running
from lab.host import CACHE, ENVIRONMENT, TESTS, wait_for

MOTO = CACHE / "env/moto/bin/moto_server"
SNAPSHOTS = TESTS.parent / "agent/fleet/src/setup/snapshots"
NAME, BUCKET, CIDR, ZONE = "compared", "compared", "10.0.0.0/20", "us-west-2a"
DEFAULT_ROUTE = "0.0.0.0/0"
MOTO_DEMANDS = {
    '"IpProtocol": "-1"': '"FromPort": -1, "ToPort": -1',
    '"Encrypted": true': '"VolumeSize": 8',
}
"""Properties that AWS's schemas leave optional, by the one that they go beside."""

pytestmark = pytest.mark.skipif(not MOTO.exists(), reason="`tests/bin/setup --full` installs moto")


@dataclass(frozen=True)
class Account:
    """Both have the same VPC, under the IDs that moto chose."""

    api: Callable[[str], Any]
    vpc: str
    subnet: str
    table: str
    gateway: str
    group: str
    image: str

    @property
    def of_vpc(self) -> list[dict[str, object]]:
        return [{"Name": "vpc-id", "Values": [self.vpc]}]


@pytest.fixture(scope="module")
def moto(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Account]:
    log = tmp_path_factory.mktemp("moto") / "log"
    command = [str(MOTO), f"--host={LOOPBACK}", "--port=0"]
    environment = ENVIRONMENT | {"MOTO_IAM_LOAD_MANAGED_POLICIES": "true"}
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=environment, stderr=output) as server,
    ):
        try:
            found = wait_for(
                "moto", lambda: re.search(r"Running on .*:(\d+)", log.read_text()), 120
            )
            yield populated(cache(partial(client_at, int(found[1]))))
        finally:
            server.kill()


def populated(api: Callable[[str], Any]) -> Account:
    ec2 = api("ec2")
    vpc = ec2.create_vpc(CidrBlock=sample.NETWORK)["Vpc"]["VpcId"]
    subnet = ec2.create_subnet(VpcId=vpc, CidrBlock=CIDR, AvailabilityZone=ZONE)["Subnet"][
        "SubnetId"
    ]
    [main] = ec2.describe_route_tables(Filters=[{"Name": "vpc-id", "Values": [vpc]}])["RouteTables"]
    table = main["RouteTableId"]
    gateway = ec2.create_internet_gateway()["InternetGateway"]["InternetGatewayId"]
    ec2.attach_internet_gateway(InternetGatewayId=gateway, VpcId=vpc)
    ec2.create_route(RouteTableId=table, DestinationCidrBlock=DEFAULT_ROUTE, GatewayId=gateway)
    ec2.associate_route_table(RouteTableId=table, SubnetId=subnet)
    group = ec2.create_security_group(GroupName="cluster", Description="-", VpcId=vpc)["GroupId"]
    api("s3").create_bucket(
        Bucket=BUCKET, CreateBucketConfiguration={"LocationConstraint": "us-west-2"}
    )
    image = ec2.describe_images(Owners=["amazon"])["Images"][0]["ImageId"]
    return Account(api, vpc, subnet, table, gateway, group, image)


@pytest.fixture(scope="module")
def fake(moto: Account) -> Iterator[Account]:
    with running() as fake:
        aws = fake.control
        sample.seed(aws)
        aws.put_vpc(Vpc(moto.vpc, [sample.NETWORK]))
        aws.put_subnet(Subnet(moto.subnet, moto.vpc, CIDR, ZONE))
        routes = {sample.NETWORK: "local", DEFAULT_ROUTE: moto.gateway}
        aws.put_route_table(RouteTable(moto.table, moto.vpc, routes, [moto.subnet], main=True))
        aws.put_security_group(SecurityGroup(moto.group, moto.vpc, "cluster"))
        aws.put_bucket(Bucket(BUCKET))
        yield replace(moto, api=cache(partial(client, fake)), image=aws.publish_image("x86_64"))


def pick(items: list[dict[str, Any]], members: str) -> list[str]:
    """Some members of each item, in no order."""
    return sorted(json.dumps({name: each.get(name) for name in members.split()}) for each in items)


def code(call: Callable[..., object], **members: object) -> str:
    return refusal(call, **members).partition(":")[0]


def rules_of(account: Account, group: str) -> list[str]:
    of_group = [{"Name": "group-id", "Values": [group]}]
    rules = account.api("ec2").describe_security_group_rules(Filters=of_group)["SecurityGroupRules"]
    return pick(rules, "IsEgress IpProtocol FromPort ToPort CidrIpv4")


def describing(account: Account) -> Iterator[object]:
    ec2 = account.api("ec2")
    [vpc] = ec2.describe_vpcs(VpcIds=[account.vpc])["Vpcs"]
    yield pick(vpc["CidrBlockAssociationSet"], "CidrBlock CidrBlockState")
    subnets = ec2.describe_subnets(Filters=account.of_vpc)["Subnets"]
    yield pick(subnets, "SubnetId VpcId CidrBlock AvailabilityZone AvailableIpAddressCount State")
    [table] = ec2.describe_route_tables(Filters=account.of_vpc)["RouteTables"]
    yield pick(table["Associations"], "Main SubnetId RouteTableId AssociationState")
    yield pick(table["Routes"], "DestinationCidrBlock GatewayId Origin State")
    yield code(ec2.describe_vpcs, VpcIds=["vpc-0000000000000000f"])
    yield code(ec2.describe_subnets, SubnetIds=["subnet-0000000000000000f"])
    yield code(ec2.describe_route_tables, RouteTableIds=["rtb-0000000000000000f"])


def changing_routes(account: Account) -> Iterator[object]:
    ec2 = account.api("ec2")
    route = {"RouteTableId": account.table, "DestinationCidrBlock": "10.9.0.0/16"}
    yield code(ec2.replace_route, **route, GatewayId=account.gateway)
    yield code(ec2.create_route, **route, NetworkInterfaceId="eni-0000000000000000f")
    yield ec2.create_route(**route, GatewayId=account.gateway)["Return"]
    yield code(ec2.delete_route, **route)
    yield code(ec2.delete_route, **route)


def changing_rules(account: Account) -> Iterator[object]:
    ec2 = account.api("ec2")
    rule = {
        "IpProtocol": "udp",
        "FromPort": 53,
        "ToPort": 53,
        "IpRanges": [{"CidrIp": "10.8.0.0/16"}],
    }
    for call in (ec2.authorize_security_group_ingress, ec2.revoke_security_group_ingress):
        for _ in range(2):
            yield code(call, GroupId=account.group, IpPermissions=[rule])
            yield rules_of(account, account.group)


def storing(account: Account) -> Iterator[object]:
    s3 = account.api("s3")
    for key in ("b/two", "b/one", "c"):
        s3.put_object(Bucket=BUCKET, Key=key, Body=key.encode())
    listing = s3.get_paginator("list_objects_v2")
    for page in listing.paginate(Bucket=BUCKET, Prefix="b/", PaginationConfig={"PageSize": 1}):
        yield page["IsTruncated"], page["KeyCount"], pick(page["Contents"], "Key Size")
    for _ in range(2):
        yield s3.delete_object(Bucket=BUCKET, Key="c")["ResponseMetadata"]["HTTPStatusCode"]
    yield code(s3.get_object, Bucket=BUCKET, Key="c")
    yield code(s3.list_objects_v2, Bucket="absent")


def asking_for_the_absent(account: Account) -> Iterator[object]:
    yield code(account.api("iam").get_role, RoleName="absent")
    yield code(account.api("ssm").get_parameter, Name="/absent")
    yield refusal(account.api("eks").describe_cluster, name="absent")
    yield refusal(account.api("cloudformation").describe_stacks, StackName="absent")


def template_of_setup(account: Account) -> Any:
    """The one that the unit tests of `nodegraft setup` keep, moved to this account's VPC."""
    [snapshot] = SNAPSHOTS.glob("*template.snap")
    text = snapshot.read_text().partition("\n---\n")[2].replace('"prod"', f'"{sample.CLUSTER}"')
    for each in (account.vpc, account.subnet, account.group, account.image):
        text = re.sub(f"{each.partition('-')[0]}-[0-9a-f]{{17}}", each, text)
    for member, additions in MOTO_DEMANDS.items():
        text = text.replace(member, f"{member}, {additions}")
    return json.loads(text)


def running_a_stack(account: Account) -> Iterator[object]:
    stacks, ec2 = account.api("cloudformation"), account.api("ec2")
    body = template_of_setup(account)
    body["Outputs"]["HubGroup"] = {"Value": {"Ref": "HubGroup"}}
    request = sample.members(NAME, body)
    stack_id = stacks.create_stack(**request)["StackId"]

    def settled() -> Any:
        [stack] = stacks.describe_stacks(StackName=stack_id)["Stacks"]
        return None if stack["StackStatus"].endswith("IN_PROGRESS") else stack

    stack = wait_for("the stack", settled)
    outputs = {each["OutputKey"]: each["OutputValue"] for each in stack["Outputs"]}
    yield stack["StackStatus"], sorted(outputs)
    yield stacks.get_template(StackName=NAME)["TemplateBody"] == body
    yield code(stacks.create_stack, **request)
    yield pick(
        [account.api("iam").get_role(RoleName=outputs["NodeRole"])["Role"]],
        "Path AssumeRolePolicyDocument",
    )
    yield rules_of(account, account.group)
    yield rules_of(account, outputs["HubGroup"])
    yield account.api("s3").list_objects_v2(Bucket=outputs["Bucket"])["KeyCount"]
    yield pick(
        ec2.describe_network_interfaces(Filters=account.of_vpc)["NetworkInterfaces"],
        "SubnetId VpcId",
    )

    stacks.delete_stack(StackName=NAME)
    yield wait_for("the stack", settled)["StackStatus"]
    yield code(stacks.describe_stacks, StackName=NAME)
    yield code(account.api("iam").get_role, RoleName=outputs["NodeRole"])
    yield code(account.api("s3").list_objects_v2, Bucket=outputs["Bucket"])


@pytest.mark.parametrize(
    "calls",
    [describing, changing_routes, changing_rules, storing, asking_for_the_absent, running_a_stack],
)
def test_moto_answers_alike(
    moto: Account, fake: Account, calls: Callable[[Account], Iterator[object]]
) -> None:
    assert list(calls(fake)) == list(calls(moto))
