"""The fake's CloudFormation: what a stack makes, in which order, and how it fails."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import pytest

from fake_aws.control import Delays, Stack
from fake_aws.network import Ec2Instance, Rule, Snapshot
from fake_aws.testing import sample
from fake_aws.testing.clients import client, refusal
from fake_aws.testing.loopback import Loopback, running
from fake_aws.testing.sample import CLUSTER, CLUSTER_GROUP, PUBLIC, TABLE, members, template
from lab.host import wait_for

NAME = "Sample"


@dataclass
class Stacks:
    fake: Loopback
    api: Any
    image: str
    id: str = ""

    def settled(self) -> Stack:
        wait_for("the stack", lambda: not self.now().status.endswith("IN_PROGRESS"), 60)
        newest = self.api.describe_stack_events(StackName=self.id)["StackEvents"][0]
        assert newest["ResourceStatus"] == self.now().status
        return self.now()

    def now(self) -> Stack:
        stack = self.fake.control.stack(self.id)
        assert stack
        return stack

    def create(self, body: dict[str, Any]) -> Stack:
        self.id = self.api.create_stack(**members(NAME, body))["StackId"]
        return self.settled()

    def update(self, body: dict[str, Any]) -> Stack:
        self.api.update_stack(**members(NAME, body))
        return self.settled()

    def delete(self) -> Stack:
        self.api.delete_stack(StackName=NAME)
        return self.settled()

    @property
    def network(self) -> Snapshot:
        return self.fake.control.network()

    @property
    def instance(self) -> Ec2Instance:
        [instance] = self.network.instances
        return instance


def failures(stack: Stack) -> dict[str, str]:
    failed = [each for each in stack.events if each.status.endswith("FAILED")]
    return {each.name: each.reason or "" for each in failed if each.name != NAME}


def properties(body: dict[str, Any], name: str) -> dict[str, Any]:
    found: dict[str, Any] = body["Resources"][name]["Properties"]
    return found


@pytest.fixture(scope="module")
def fake() -> Iterator[Loopback]:
    with running() as fake:
        sample.seed(fake.control)
        yield fake


@pytest.fixture
def stacks(fake: Loopback) -> Iterator[Stacks]:
    """Whatever a test's stack went through, deleting it must leave the account as it was."""

    def account() -> list[object]:
        aws = fake.control
        return [aws.network(), aws.roles(), aws.buckets(), aws.addresses(), aws.cluster(CLUSTER)]

    before = account()
    stacks = Stacks(fake, client(fake, "cloudformation"), fake.control.publish_image("x86_64"))
    yield stacks
    fake.control.set_delays(Delays())
    fake.control.set_page_size(None)
    if stacks.id:
        assert (
            replace(stacks, api=client(fake, "cloudformation")).delete().status == "DELETE_COMPLETE"
        )
    assert account() == before


def test_a_stack_makes_what_its_template_declares(stacks: Stacks) -> None:
    made = stacks.create(template(stacks.image)).resources
    [described] = stacks.api.describe_stacks(StackName=NAME)["Stacks"]
    outputs = {each["OutputKey"]: each["OutputValue"] for each in described["Outputs"]}
    assert described["StackStatus"] == "CREATE_COMPLETE"
    assert outputs == {"Hub": f"{PUBLIC[0]}:443", "Bucket": made["Bucket"]}
    assert stacks.api.get_template(StackName=NAME)["TemplateBody"] == template(stacks.image)

    [interface] = stacks.network.interfaces
    assert (interface.address, interface.public_address) == ("10.0.4.0", PUBLIC[0])
    assert (interface.groups, interface.source_dest_check) == ([made["Group"]], False)
    assert (stacks.instance.interface, stacks.instance.role) == (interface.id, made["Role"])
    assert stacks.instance.user_data == f"fetch {made['Bucket']} to ${{HOME}} in us-west-2"
    cluster, hubs = stacks.network.security_groups
    assert cluster.ingress == [Rule(group=CLUSTER_GROUP), Rule("tcp", 443, 443, group=hubs.id)]
    assert hubs.ingress == [Rule("tcp", 443, 443, "0.0.0.0/0")]

    s3 = client(stacks.fake, "s3", stacks.fake.control.role_credentials(made["Role"], "i-01"))
    assert refusal(s3.put_object, Bucket=made["Bucket"], Key="x").startswith("AccessDenied")


def test_events_come_newest_first_in_pages(stacks: Stacks) -> None:
    stacks.create(template())
    stacks.fake.control.set_page_size(7)
    pages = list(stacks.api.get_paginator("describe_stack_events").paginate(StackName=NAME))
    seen = [
        (each["LogicalResourceId"], each["ResourceStatus"])
        for page in pages
        for each in page["StackEvents"]
    ]
    assert (len(pages), len(seen)) == (3, 20)
    assert (seen[0], seen[-1]) == ((NAME, "CREATE_COMPLETE"), (NAME, "CREATE_IN_PROGRESS"))
    assert seen.index(("Profile", "CREATE_IN_PROGRESS")) < seen.index(("Role", "CREATE_COMPLETE"))


def test_a_deleted_stack_is_found_by_its_id_alone(stacks: Stacks) -> None:
    stacks.create(template())
    stacks.delete()
    describe = stacks.api.describe_stacks
    assert (
        refusal(describe, StackName=NAME) == f"ValidationError: Stack with id {NAME} does not exist"
    )
    assert describe(StackName=stacks.id)["Stacks"][0]["StackStatus"] == "DELETE_COMPLETE"


def test_a_malformed_template_is_refused_at_once(stacks: Stacks) -> None:
    def bucket(**keys: object) -> dict[str, Any]:
        return {"Resources": {"One": {"Type": "AWS::S3::Bucket", **keys}}}

    for words, body in {
        "Unrecognized resource types: [AWS::SSM::Activation]": bucket(Type="AWS::SSM::Activation"),
        "Unresolved resource dependencies [Other]": bucket(DependsOn="Other"),
        "Unresolved resource dependencies [HOME]": bucket(Metadata={"a": {"Fn::Sub": "${HOME}"}}),
        "Circular dependency": bucket(Metadata={"a": {"Ref": "One"}}),
        "attribute type Name": bucket(Metadata={"a": {"Fn::GetAtt": ["One", "Name"]}}),
        "'null' values": bucket(Metadata={"a": None}),
        "less than or equal to 51200": bucket(Metadata={"a": "x" * 51200}),
    }.items():
        assert words in refusal(stacks.api.create_stack, **members(NAME, body))
    incapable = members(NAME, template()) | {"Capabilities": ["CAPABILITY_AUTO_EXPAND"]}
    assert refusal(stacks.api.create_stack, **incapable).startswith("InsufficientCapabilities")
    assert stacks.fake.control.stack(NAME) is None


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("Bucket", {"Versioning": True}, "extraneous key [Versioning]"),
        ("Group", {"GroupDescription": "The hubs' group"}, "Invalid security group description"),
        ("Ingress", {"IpProtocol": "-1", "SourceSecurityGroupId": CLUSTER_GROUP}, "already exists"),
        (
            "Role",
            {"AssumeRolePolicyDocument": sample.document({"Action": "sts:AssumeRole"})},
            "Principal",
        ),
        ("Entry", {"KubernetesGroups": ["system:masters"]}, "system:"),
        ("Instance", {"InstanceType": "t4g.small"}, "does not match the architecture"),
        ("Instance", {"UserData": {"Fn::Base64": "x" * 16385}}, "16384 bytes"),
    ],
)
def test_a_failed_creation_is_rolled_back_for_good(
    stacks: Stacks, name: str, change: dict[str, Any], words: str
) -> None:
    body = template(stacks.image)
    properties(body, name).update(change)
    stack = stacks.create(body)
    assert (stack.status, stack.resources) == ("ROLLBACK_COMPLETE", {})
    reasons = failures(stack)
    assert words in reasons.pop(name)
    assert set(reasons.values()) <= {"Resource creation cancelled"}
    update = refusal(stacks.api.update_stack, **members(NAME, template()))
    assert "is in ROLLBACK_COMPLETE state and can not be updated" in update
    assert refusal(stacks.api.create_stack, **members(NAME, template())).startswith("AlreadyExists")


def test_only_a_change_of_a_resource_or_an_output_is_an_update(stacks: Stacks) -> None:
    body = template()
    made = stacks.create(body).resources
    body["Description"] = "Not a change"
    unchanged = refusal(stacks.api.update_stack, **members(NAME, body))
    assert unchanged == "ValidationError: No updates are to be performed."
    body["Resources"]["Bucket"]["Metadata"] = {"saved": "settings"}
    stack = stacks.update(body)
    assert (stack.status, stack.resources) == ("UPDATE_COMPLETE", made)


def test_a_replacement_cannot_take_the_interface_of_the_old_instance(stacks: Stacks) -> None:
    stacks.create(template(stacks.image))
    old, newer = stacks.instance, stacks.fake.control.publish_image("x86_64")
    stack = stacks.update(template(newer))
    assert (stack.status, stacks.instance) == ("UPDATE_ROLLBACK_COMPLETE", old)
    assert "in use" in failures(stack)["Instance"]
    assert stacks.image in stack.template

    last = [(each.name, each.status) for each in stacks.update(template()).events[-4:]]
    assert last[:2] == [
        (NAME, "UPDATE_COMPLETE_CLEANUP_IN_PROGRESS"),
        ("Instance", "DELETE_IN_PROGRESS"),
    ]
    stacks.update(template(newer))
    assert (stacks.instance.image, stacks.instance.interface) == (newer, old.interface)


def test_a_rollback_returns_to_the_resources_that_were_replaced(stacks: Stacks) -> None:
    body = template()
    made = stacks.create(body).resources
    before = stacks.network
    properties(body, "Group")["GroupDescription"] = "Another"
    stacks.fake.control.fail_resource("Interface")
    stack = stacks.update(body)
    assert (stack.status, stack.resources) == ("UPDATE_ROLLBACK_COMPLETE", made)
    assert stacks.network == before

    group = stacks.update(body).resources["Group"]
    assert [each.id for each in stacks.network.security_groups] == [CLUSTER_GROUP, group]
    assert stacks.network.interfaces[0].groups == [group] != [made["Group"]]


def test_new_user_data_keeps_the_instance(stacks: Stacks) -> None:
    body = template(stacks.image)
    stacks.create(body)
    old = stacks.instance
    properties(body, "Instance")["UserData"] = {"Fn::Base64": "new"}
    stacks.update(body)
    assert stacks.instance == replace(old, user_data="new")


def test_an_instance_has_defaults_that_spoil_a_gateway(stacks: Stacks) -> None:
    body = template(stacks.image)
    del properties(body, "Instance")["SourceDestCheck"]
    properties(body, "Role")["AssumeRolePolicyDocument"] = sample.trust("ssm")
    stacks.create(body)
    assert (stacks.network.interfaces[0].source_dest_check, stacks.instance.role) == (True, None)


def test_a_full_bucket_stays_and_a_route_becomes_a_black_hole(stacks: Stacks) -> None:
    made = stacks.create(template(stacks.image)).resources
    ec2, s3 = client(stacks.fake, "ec2"), client(stacks.fake, "s3")
    route = {"RouteTableId": TABLE, "DestinationCidrBlock": "10.9.0.0/16"}
    ec2.create_route(**route, NetworkInterfaceId=made["Interface"])
    s3.put_object(Bucket=made["Bucket"], Key="binary", Body=b"text")
    assert ec2.describe_route_tables()["RouteTables"][0]["Routes"][-1]["State"] == "active"
    assert refusal(ec2.delete_security_group, GroupId=made["Group"]).startswith(
        "DependencyViolation"
    )

    stack = stacks.delete()
    assert (stack.status, list(stack.resources)) == ("DELETE_FAILED", ["Bucket"])
    assert "is not empty" in failures(stack)["Bucket"]
    assert ec2.describe_route_tables()["RouteTables"][0]["Routes"][-1]["State"] == "blackhole"
    ec2.delete_route(**route)
    s3.delete_object(Bucket=made["Bucket"], Key="binary")


@pytest.mark.parametrize(
    ("action", "name"),
    [("iam:PassRole", "Profile"), ("eks:TagResource", "Entry"), ("ec2:RunInstances", "Instance")],
)
def test_resources_are_made_with_the_callers_permissions(
    stacks: Stacks, action: str, name: str
) -> None:
    through_a_stack = {
        "ForAnyValue:StringEquals": {"aws:CalledVia": "cloudformation.amazonaws.com"}
    }
    policy = sample.document(
        {"Action": "cloudformation:*", "Resource": f"arn:aws:cloudformation:*:*:stack/{NAME}/*"},
        {"NotAction": action, "Resource": "*", "Condition": through_a_stack},
    )
    stacks.fake.control.put_user("limited", [policy])
    stacks.api = client(
        stacks.fake, "cloudformation", stacks.fake.control.user_credentials("limited")
    )
    stack = stacks.create(template(stacks.image))
    assert stack.status == "ROLLBACK_COMPLETE"
    assert f"not authorized to perform: {action}" in failures(stack)[name]


def test_a_stack_works_in_the_background_through_a_restart(stacks: Stacks) -> None:
    aws = stacks.fake.control
    aws.set_delays(Delays(resource=600))
    request = members(NAME, template(stacks.image)) | {"ClientRequestToken": "first"}
    stacks.id = stacks.api.create_stack(**request)["StackId"]
    assert stacks.api.create_stack(**request)["StackId"] == stacks.id
    assert "CREATE_IN_PROGRESS state" in refusal(
        stacks.api.update_stack, **members(NAME, template())
    )
    assert (stacks.now().resources, stacks.now().outputs) == ({}, {})

    aws.set_delays(Delays(role=0.5))
    stacks.fake.stop()
    stacks.fake.start()
    stack = stacks.settled()
    assert stack.status == "CREATE_COMPLETE"
    done = {each.name: each.time for each in stack.events}
    begun = {each.name: each.time for each in reversed(stack.events)}
    assert done["Profile"] - begun["Role"] >= 0.5
