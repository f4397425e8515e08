"""The fake refuses, in each protocol, what botocore's models do not allow."""

import json
from collections.abc import Iterator

import pytest

from fake_aws.control import Bucket
from fake_aws.names import IAM_HOSTS, service_host
from fake_aws.protocols.model import load
from fake_aws.testing import sample
from fake_aws.testing.loopback import Loopback, running
from fake_aws.testing.signers import Draft, ecr_login, ssm

CLUSTER = f"https://{service_host('eks')}/clusters/{sample.CLUSTER}"


@pytest.fixture(scope="module")
def fake() -> Iterator[Loopback]:
    with running() as fake:
        sample.seed(fake.control)
        fake.control.put_role("node")
        fake.control.put_bucket(Bucket("plain"))
        yield fake


def query(service: str, form: str) -> Draft:
    host = IAM_HOSTS["us-east-1"] if service == "iam" else service_host(service)
    body = f"Version={load(service).metadata['apiVersion']}&Action={form}"
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    return Draft("POST", f"https://{host}/", headers, body.encode())


def activation(**members: object) -> Draft:
    return ssm("CreateActivation", {"IamRole": "node"} | members)


def update(body: object) -> Draft:
    return Draft("POST", f"{CLUSTER}/update-config", {}, json.dumps(body).encode())


def upload(header: str, value: str) -> Draft:
    return Draft("PUT", f"https://plain.{service_host('s3')}/key", {header: value}, b"text")


def test_a_breach_of_the_model_is_refused_by_name(fake: Loopback) -> None:
    two = [{"cidrs": ["10.8.0.0/16"]}, {"cidrs": ["10.9.0.0/16"]}]
    login = ecr_login()
    login.body = b'{"registryId": "1"}'
    breaches = [
        ("ssm", activation(IamRole=None), "ValidationException", "iamRole"),
        ("ssm", activation(Limit=1), "ValidationException", "limit"),
        ("ssm", activation(RegistrationLimit="1"), "SerializationException", "integer"),
        ("ssm", activation(RegistrationLimit=1001), "ValidationException", "1000"),
        ("ssm", activation(DefaultInstanceName="a,b"), "ValidationException", "pattern"),
        ("ssm", activation(Tags=[{"Key": "a"}]), "ValidationException", "tags.1.Value"),
        ("ssm", activation(RegistrationMetadata=[]), "ValidationException", "the fake serves"),
        ("ecr", login, "ValidationException", "registryId"),
        (
            "eks",
            update({"accessConfig": {"authenticationMode": "api"}}),
            "InvalidParameterException",
            "enum",
        ),
        (
            "eks",
            update({"remoteNetworkConfig": {"remoteNodeNetworks": two}}),
            "InvalidParameterException",
            "length",
        ),
        ("eks", update({"name": "edge"}), "InvalidParameterException", "name"),
        (
            "eks",
            Draft("GET", f"{CLUSTER}/addons?maxResults=0", {}),
            "InvalidParameterException",
            "maxResults",
        ),
        (
            "eks",
            Draft("GET", f"{CLUSTER}/addons?NextToken=1", {}),
            "InvalidParameterException",
            "nextToken",
        ),
        (
            "ec2",
            query("ec2", "DescribeSubnets&Filter.1.Name=vpc-id&Filter.1.Values.1=a"),
            "UnknownParameter",
            "Values",
        ),
        ("ec2", query("ec2", "DescribeVpcs&VpcId.2=a"), "UnknownParameter", "VpcId.2"),
        (
            "ec2",
            query("ec2", "DescribeSubnets&MaxResults=4"),
            "InvalidParameterValue",
            "MaxResults",
        ),
        ("iam", query("iam", "GetRole&RoleName=team/node"), "ValidationError", "pattern"),
        ("sts", query("sts", "GetCallerIdentity&Name=a"), "ValidationError", "name"),
        (
            "cloudformation",
            query("cloudformation", "CreateStack&StackName=a&Capabilities.1=CAPABILITY_IAM"),
            "ValidationError",
            "capabilities.1",
        ),
        ("s3", upload("x-amz-storage-class", "COLD"), "InvalidArgument", "enum"),
        ("s3", upload("x-amz-checksum", "1"), "InvalidArgument", "x-amz-checksum"),
    ]
    keys = fake.control.admin_credentials()
    for service, draft, code, words in breaches:
        answer = draft.sign(keys, service, "us-east-1" if service == "iam" else "us-west-2").send(
            fake
        )
        assert (answer.refusal, words in answer.body.decode()) == ((400, code), True), answer.body
    assert (fake.control.activations(), fake.control.objects("plain")) == ([], {})


def test_a_pattern_takes_letters_of_any_script(fake: Loopback) -> None:
    draft = activation(DefaultInstanceName="Zürich 東京-7")
    assert draft.sign(fake.control.admin_credentials(), "ssm").send(fake).status == 200
