"""The fake's policies: what they decide, for a simulation and for a real call alike."""

from collections.abc import Iterator
from typing import Any

import pytest

from fake_aws.iam import policy
from fake_aws.names import ACCOUNT
from fake_aws.testing.clients import client, refusal
from fake_aws.testing.loopback import Loopback, running
from fake_aws.testing.sample import document, trust

EVERYTHING = {"Action": "*", "Resource": "*"}
OBJECT = "arn:aws:s3:::bucket/key"


@pytest.fixture(scope="module")
def fake() -> Iterator[Loopback]:
    with running() as fake:
        yield fake


def when(operator: str, key: str, value: object) -> dict[str, Any]:
    return EVERYTHING | {"Condition": {operator: {key: value}}}


@pytest.mark.parametrize(
    ("statements", "decision"),
    [
        ([{"Action": "S3:get*", "Resource": "arn:aws:s3:::buck?t/*"}], "allowed"),
        ([{"Action": "s3:Get*", "Resource": "arn:aws:s3:::bucket"}], "implicitDeny"),
        ([{"Action": "s3:Get*", "Resource": "arn:aws:s3:::Bucket/*"}], "implicitDeny"),
        ([{"NotAction": "s3:Get*", "Resource": "*"}], "implicitDeny"),
        ([{"Action": "*", "NotResource": "arn:aws:s3:::other/*"}], "allowed"),
        ([EVERYTHING, EVERYTHING | {"Effect": "Deny"}], "explicitDeny"),
        ([when("StringEquals", "AWS:requesttag/team", ["a", "blue"])], "allowed"),
        ([when("StringEquals", "aws:RequestTag/team", "b*")], "implicitDeny"),
        ([when("StringLike", "aws:RequestTag/team", "b*")], "allowed"),
        ([when("StringEquals", "absent", "x")], "implicitDeny"),
        ([when("StringEqualsIfExists", "absent", "x")], "allowed"),
        ([when("StringNotEquals", "absent", "x")], "allowed"),
        ([when("Null", "absent", False)], "implicitDeny"),
        ([when("ForAllValues:StringEquals", "aws:TagKeys", "team")], "implicitDeny"),
        ([when("ForAnyValue:StringEquals", "aws:TagKeys", "team")], "allowed"),
    ],
)
def test_a_policy_decides(statements: list[dict[str, Any]], decision: str) -> None:
    context: policy.Context = {"aws:RequestTag/team": "blue", "aws:TagKeys": ["team", "cost"]}
    policy.check(document(*statements))
    assert policy.decide([document(*statements)], "s3:GetObject", OBJECT, context) == decision


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ({"Action": "s3:GetObject", "Resource": []}, "must contain resources"),
        ({"Action": "GetObject", "Resource": "*"}, "prefaced by a vendor"),
        ({"Action": "*", "Resource": "bucket"}, "ARN format"),
        (EVERYTHING | {"Principal": "*"}, "prohibited field Principal"),
        (when("IpAddress", "aws:SourceIp", "10.0.0.0/8"), "no condition operator"),
    ],
)
def test_a_malformed_policy_is_refused(statement: dict[str, Any], words: str) -> None:
    with pytest.raises(ValueError, match=words):
        policy.check(document(statement))


def test_a_simulation_gives_the_strictest_decision_for_each_action(fake: Loopback) -> None:
    passing = when("StringEquals", "iam:PassedToService", "ssm.amazonaws.com") | {
        "Action": "iam:PassRole"
    }
    granted = document({"Action": "s3:GetObject", "Resource": OBJECT}, passing)
    arn = fake.control.put_role("team/builder", policies=[granted])
    iam = client(fake, "iam")
    role = iam.get_role(RoleName="builder")["Role"]
    assert (role["Arn"], role["Path"]) == (arn, "/team/")

    def simulate(**members: object) -> list[tuple[str, list[str]]]:
        pages = iam.get_paginator("simulate_principal_policy").paginate(
            PolicySourceArn=arn,
            ActionNames=["s3:GetObject", "iam:PassRole"],
            PaginationConfig={"PageSize": 1},
            **members,
        )
        results = [each for page in pages for each in page["EvaluationResults"]]
        return [(each["EvalDecision"], each["MissingContextValues"]) for each in results]

    assert simulate(ResourceArns=[OBJECT]) == [
        ("allowed", []),
        ("implicitDeny", ["iam:PassedToService"]),
    ]
    key = {
        "ContextKeyName": "iam:PassedToService",
        "ContextKeyType": "string",
        "ContextKeyValues": ["ssm.amazonaws.com"],
    }
    both = simulate(ResourceArns=[OBJECT, f"{OBJECT}2"], ContextEntries=[key])
    assert both == [("implicitDeny", []), ("allowed", [])]
    for source, code in (
        (f"arn:aws:sts::{ACCOUNT}:assumed-role/builder/ann", "InvalidInput"),
        (arn.replace("team/", ""), "NoSuchEntity"),
    ):
        assert refusal(
            iam.simulate_principal_policy, PolicySourceArn=source, ActionNames=["s3:GetObject"]
        ).startswith(code)
    assert {each.host for each in fake.control.calls("GetRole")} == {"iam.amazonaws.com"}


def test_an_activation_needs_its_tag_its_role_and_that_roles_trust(fake: Loopback) -> None:
    for name, service in (("node", "ssm"), ("node-of-ec2", "ec2"), ("other", "ssm")):
        fake.control.put_role(name, trust=trust(service))
    tagged = when("StringEquals", "aws:RequestTag/Cluster", "edge") | {"Action": "ssm:*"}
    passing = when("StringEquals", "iam:PassedToService", "ssm.amazonaws.com")
    fake.control.put_user(
        "ann", [document(tagged, passing | {"Resource": "arn:aws:iam::*:role/node*"})]
    )
    create = client(fake, "ssm", fake.control.user_credentials("ann")).create_activation
    tags = [{"Key": "Cluster", "Value": "edge"}]
    assert "perform: ssm:CreateActivation" in refusal(create, IamRole="node")
    assert "perform: iam:PassRole" in refusal(create, IamRole="other", Tags=tags)
    assert "missing ssm service principal" in refusal(create, IamRole="node-of-ec2", Tags=tags)
    made = fake.control.activation(create(IamRole="node", Tags=tags)["ActivationId"])
    assert (made.tags, made.limit) == ({"Cluster": "edge"}, 1)
