"""A node joins a cluster in another partition, and calls that partition's hosts alone."""

import secrets

import pytest

from fake_aws.names import ACCOUNT
from lab import addresses as at
from lab.instance import Lab
from lab.machine import Machine
from lab.nodeconfig import CONFIG_PATH, Provider, render
from support.driver import init

LOCATIONS = {
    "cn-north-1": ("amazonaws.com.cn", "918309763551"),
    "us-gov-west-1": ("amazonaws.com", "013241004608"),
    "us-iso-east-1": ("c2s.ic.gov", "725322719131"),
    "us-isob-east-1": ("sc2s.sgov.gov", "187977181151"),
    "us-isof-south-1": ("csp.hci.ic.gov", "676585237158"),
    "eu-isoe-west-1": ("cloud.adc-e.uk", "249663109785"),
    "eusc-de-east-1": ("amazonaws.eu", "444455556666"),
}
"""The DNS suffix, and the account of the pause image."""

SLOWER = (
    ("cn-north-1", "ssm"),
    ("us-gov-west-1", "ssm"),
    ("us-iso-east-1", "iam-ra"),
    ("us-isob-east-1", "ssm"),
    ("us-isof-south-1", "iam-ra"),
    ("eu-isoe-west-1", "ssm"),
    ("eusc-de-east-1", "iam-ra"),
)


def configure(lab: Lab, machine: Machine, region: str, provider: Provider) -> None:
    role = f"node-{secrets.token_hex(4)}"
    arns = lab.account.prepare_region(region, role, lab.cluster.ca.certificate)
    hybrid: dict[str, object]
    if provider == "ssm":
        activation = lab.aws.create_activation(role, region=region)
        lab.config(machine, provider, activation=activation)
        hybrid = {"ssm": {"activationId": activation.id, "activationCode": activation.code}}
    else:
        certificate = lab.aws.issue_certificate(arns.trust_anchor, machine.name)
        lab.config(machine, provider, certificate=certificate)
        settings = {
            "nodeName": machine.name,
            "trustAnchorArn": arns.trust_anchor,
            "profileArn": arns.profile,
            "roleArn": arns.role,
        }
        hybrid = {"iamRolesAnywhere": settings}
    machine.write(CONFIG_PATH, render({"region": region}, hybrid), 0o600)


@pytest.mark.full
@pytest.mark.parametrize(
    ("region", "provider"),
    [("cn-north-1", "iam-ra"), *(pytest.param(*each, marks=pytest.mark.full) for each in SLOWER)],
)
def test_a_node_joins_and_pulls_inside_its_partition(
    lab: Lab, machine: Machine, region: str, provider: Provider
) -> None:
    suffix, images_account = LOCATIONS[region]
    domain = f"{region}.{suffix}"
    configure(lab, machine, region, provider)

    summary = init(machine)
    assert summary["status"] == "Ready"
    name = summary["name"]
    lab.cluster.run_pod(name, image=f"{ACCOUNT}.dkr.ecr.{domain}/busybox")

    provider_id = lab.cluster.find("node", name)["spec"]["providerID"]
    assert provider_id == f"eks-hybrid:///{region}/{at.CLUSTER}/{name}"
    images = machine.sh("ctr --namespace k8s.io containers list").split()
    assert {each for each in images if "/pause" in each} == {
        f"{images_account}.dkr.ecr.{domain}/eks/pause:3.5"
    }
    services = (
        *("ssm" if provider == "ssm" else "rolesanywhere", "sts", "eks", "api.ecr"),
        *(f"{images_account}.dkr.ecr", f"{ACCOUNT}.dkr.ecr"),
        f"prod-{region}-starport-layer-bucket.s3",
    )
    called = {call.host for call in lab.aws.calls(client=machine.source_address)}
    assert called == {f"{service}.{domain}" for service in services}
    publisher = at.CHINA_ASSETS_HOST if region.startswith("cn-") else at.ASSETS_HOST
    assert {each.host for each in machine.traffic.requests("manifest.yaml")} == {publisher}
