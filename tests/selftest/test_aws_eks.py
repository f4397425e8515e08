"""The fake's EKS: updates of a cluster, access entries and add-ons."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pytest

from fake_aws.control import Credentials, Delays
from fake_aws.network import Rule
from fake_aws.testing import sample
from fake_aws.testing.clients import client, refusal
from fake_aws.testing.loopback import Loopback, running
from fake_aws.testing.sample import CLUSTER, CLUSTER_GROUP
from fake_aws.testing.signers import identity, review, token_of
from lab.host import wait_for

ADMINISTRATOR = "arn:aws:eks::aws:cluster-access-policy/AmazonEKSClusterAdminPolicy"


@pytest.fixture(scope="module")
def fake() -> Iterator[Loopback]:
    with running() as fake:
        yield fake


@pytest.fixture
def eks(fake: Loopback) -> Any:
    fake.control.set_delays(Delays())
    sample.seed(fake.control)
    return client(fake, "eks")


def remote(**lists: list[str]) -> dict[str, Any]:
    config = {
        f"remote{kind}Networks": [{"cidrs": cidrs}] if cidrs else []
        for kind, cidrs in lists.items()
    }
    return {"name": CLUSTER, "remoteNetworkConfig": config}


def mode(name: str) -> dict[str, Any]:
    return {"name": CLUSTER, "accessConfig": {"authenticationMode": name}}


def groups_of(fake: Loopback, keys: Credentials) -> list[str] | None:
    draft = replace(identity(), headers={"x-k8s-aws-id": CLUSTER})
    status = review(fake, CLUSTER, token_of(draft.presign(keys).url)).json()["status"]
    return list(status["user"]["groups"]) if status["authenticated"] else None


def test_remote_networks_keep_to_eks_rules(eks: Any) -> None:
    for words, request in {
        "private or CGNAT": remote(Node=["198.51.100.0/24"]),
        "not an IPv4 CIDR": remote(Node=["fd00::/64"]),
        "overlaps with VPC": remote(Node=["10.0.128.0/24"]),
        "overlaps with service": remote(Node=["10.100.0.0/14"]),
        "overlaps with CIDR": remote(Node=["10.8.0.0/16"], Pod=["10.8.1.0/24"]),
        "from 1 to 15": remote(Node=[f"10.8.{each}.0/24" for each in range(16)]),
        "without remoteNodeNetworks": remote(Pod=["10.8.0.0/16"]),
        "No changes detected": remote(Node=[], Pod=[]),
        "Only one type": remote(Node=["10.8.0.0/16"]) | mode("API"),
    }.items():
        assert words in refusal(eks.update_cluster_config, **request)
    assert "remoteNetworkConfig" not in eks.describe_cluster(name=CLUSTER)["cluster"]


def test_a_list_that_is_sent_replaces_and_eks_keeps_the_rules(fake: Loopback, eks: Any) -> None:
    def admitted() -> list[Rule]:
        return fake.control.network().security_groups[0].ingress

    eks.update_cluster_config(**remote(Node=["10.8.0.0/16"], Pod=["100.64.0.0/16"]))
    eks.update_cluster_config(**remote(Node=["10.9.0.0/16"]))
    ever = [Rule("tcp", 443, 443, each) for each in ("10.8.0.0/16", "100.64.0.0/16", "10.9.0.0/16")]
    assert admitted()[1:] == ever
    ours = {
        "IpProtocol": "tcp",
        "FromPort": 443,
        "ToPort": 443,
        "IpRanges": [{"CidrIp": "10.9.0.0/16"}],
    }
    authorize = client(fake, "ec2").authorize_security_group_ingress
    duplicate = refusal(authorize, GroupId=CLUSTER_GROUP, IpPermissions=[ours])
    assert duplicate.startswith("InvalidPermission.Duplicate")
    eks.update_cluster_config(**remote(Node=[], Pod=[]))
    assert admitted() == [Rule(group=CLUSTER_GROUP), *ever]


def test_the_mode_must_allow_access_entries_and_never_goes_back(fake: Loopback, eks: Any) -> None:
    fake.control.change_cluster(CLUSTER, authentication_mode="CONFIG_MAP")
    assert "AuthMode" in refusal(eks.update_cluster_config, **remote(Node=["10.8.0.0/16"]))
    assert refusal(eks.list_access_entries, clusterName=CLUSTER).startswith("InvalidRequest")
    assert "from CONFIG_MAP to API" in refusal(eks.update_cluster_config, **mode("API"))
    eks.update_cluster_config(**mode("API_AND_CONFIG_MAP"))
    assert not refusal(eks.list_access_entries, clusterName=CLUSTER)
    assert "Unsupported" in refusal(eks.update_cluster_config, **mode("CONFIG_MAP"))


def test_an_update_takes_time_and_excludes_another(fake: Loopback, eks: Any) -> None:
    fake.control.put_cluster("slow", endpoint="https://slow.example", ca_pem="", version="1.34")
    fake.control.set_delays(Delays(cluster_update=600))
    request = remote(Node=["10.8.0.0/16"]) | {"name": "slow"}
    first = eks.update_cluster_config(**request, clientRequestToken="first")["update"]
    assert eks.update_cluster_config(**request, clientRequestToken="first")["update"] == first
    assert refusal(eks.update_cluster_config, **request).startswith("ResourceInUseException")
    assert (
        eks.describe_update(name="slow", updateId=first["id"])["update"]["status"] == "InProgress"
    )
    assert fake.control.cluster("slow")["remote_node_cidrs"] == []


def test_a_failed_update_leaves_the_cluster_active_and_unchanged(fake: Loopback, eks: Any) -> None:
    fake.control.set_delays(Delays(cluster_update=0.2))
    fake.control.fail_cluster_update(CLUSTER, "No room")
    started = eks.update_cluster_config(**remote(Node=["10.8.0.0/16"]))["update"]

    def update() -> Any:
        return eks.describe_update(name=CLUSTER, updateId=started["id"])["update"]

    wait_for("the update", lambda: update()["status"] != "InProgress", 30)
    assert (update()["status"], update()["errors"][0]["errorMessage"]) == ("Failed", "No room")
    cluster = eks.describe_cluster(name=CLUSTER)["cluster"]
    assert (cluster["status"], cluster.get("remoteNetworkConfig")) == ("ACTIVE", None)


def test_the_admin_policy_makes_a_user_a_master_after_the_delay(fake: Loopback, eks: Any) -> None:
    entry = {"clusterName": CLUSTER, "principalArn": fake.control.put_user("ann", [])}
    grant = entry | {"policyArn": ADMINISTRATOR}
    keys = fake.control.user_credentials("ann")
    for seconds, before, after in ((600, None, None), (0, [], ["system:masters"])):
        fake.control.set_delays(Delays(access=seconds))
        eks.create_access_entry(**entry)
        assert groups_of(fake, keys) == before
        eks.associate_access_policy(**grant, accessScope={"type": "cluster"})
        assert groups_of(fake, keys) == after
        eks.disassociate_access_policy(**grant)
        assert groups_of(fake, keys) == before
        eks.delete_access_entry(**entry)
        assert refusal(eks.delete_access_entry, **entry).startswith("ResourceNotFoundException")

    eks.create_access_entry(**entry)
    fake.control.set_delays(Delays(access=600))
    eks.associate_access_policy(**grant, accessScope={"type": "cluster"})
    assert groups_of(fake, keys) == []


def test_a_new_role_is_unknown_to_eks_and_ssm(fake: Loopback, eks: Any) -> None:
    fake.control.set_delays(Delays(role=600))
    properties = {"AssumeRolePolicyDocument": sample.trust("ssm")}
    body = {"Resources": {"Role": {"Type": "AWS::IAM::Role", "Properties": properties}}}
    client(fake, "cloudformation").create_stack(**sample.members("New", body))
    wait_for("the role", lambda: any("/New-Role-" in each for each in fake.control.roles()), 30)
    arn = fake.control.roles()[-1]
    assert "invalid principal" in refusal(
        eks.create_access_entry, clusterName=CLUSTER, principalArn=arn
    )
    activate = client(fake, "ssm").create_activation
    assert "Nonexistent role" in refusal(activate, IamRole=arn.partition("/")[2])


def test_an_access_entry_dies_with_its_role(fake: Loopback, eks: Any) -> None:
    name = fake.control.put_role("passing")
    fake.control.add_access_entry(CLUSTER, name)
    old = fake.control.role_credentials(name, "one")
    assert groups_of(fake, old) == ["system:nodes"]
    fake.control.remove_role(name)
    fake.control.put_role("passing")
    assert groups_of(fake, fake.control.role_credentials(name, "one")) is None
    assert identity().sign(old, "sts").send(fake).refusal == (403, "InvalidClientTokenId")


def test_an_addon_is_made_once_and_the_lab_is_told(fake: Loopback, eks: Any) -> None:
    addon = {"clusterName": CLUSTER, "addonName": "coredns"}
    assert eks.create_addon(**addon)["addon"]["status"] == "CREATING"
    assert refusal(eks.create_addon, **addon).startswith("ResourceInUseException")
    assert (
        eks.list_addons(clusterName=CLUSTER)["addons"]
        == fake.control.network().addons
        == ["coredns"]
    )
