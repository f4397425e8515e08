"""Clusters that need more of `setup` than its defaults."""

import json
from collections.abc import Iterator
from dataclasses import replace

import pytest

from lab import addresses as at
from lab.host import wait_for
from lab.vpc import plan
from lab.vpc.bare import BareLab
from support.gateway import api_answers
from support.setup import Laptop, account_state, least_policy

pytestmark = pytest.mark.full

EXCLUDE = "AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS"
ROUTED = ("--no-overlay", "--node-cidr", str(plan.SITES), "--pod-cidr", str(plan.SITE_PODS))


@pytest.fixture(scope="module")
def own_laptop(bare: BareLab) -> Laptop:
    laptop = Laptop.at_site(bare, "a", "none")
    laptop.assume_role("operator", least_policy())
    return laptop


@pytest.fixture
def laptop(bare: BareLab, own_laptop: Laptop) -> Iterator[Laptop]:
    before = account_state(bare)
    yield own_laptop
    own_laptop.setup("--remove", "--yes")
    assert account_state(bare) == before


def test_a_routed_cluster_has_no_hubs(bare: BareLab, laptop: Laptop) -> None:
    mode = bare.aws.cluster(at.CLUSTER)["authentication_mode"]
    bare.aws.change_cluster(at.CLUSTER, authentication_mode="CONFIG_MAP")
    consent = ("--grant-admin", "--change-authentication-mode")
    laptop.setup("--yes", "--no-addons", *consent, *ROUTED)
    cluster = bare.aws.cluster(at.CLUSTER)
    assert (cluster["authentication_mode"], cluster["addons"]) == (mode, ["kube-proxy"])
    assert bare.aws.network().instances == []
    assert "There is nothing to change." in laptop.setup("--no-addons").stdout

    node = laptop.add("routed")
    addresses = bare.cluster.find("node", node.name)["status"]["addresses"]
    assert {"type": "InternalIP", "address": node.machine.address} in addresses
    bare.cluster.wait_until_serving(node.name)
    laptop.remove(node)


def test_aws_node_keeps_its_own_exclusions(bare: BareLab, laptop: Laptop) -> None:
    container = {
        "name": "aws-node",
        "image": "none",
        "env": [{"name": EXCLUDE, "value": "192.168.0.0/16"}],
    }
    pod = {"containers": [container], "nodeSelector": {"no": "node"}}
    labels = {"app": "aws-node"}
    spec = {
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pod},
    }
    metadata = {"name": "aws-node", "namespace": "kube-system"}
    daemon_set = {"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": metadata, "spec": spec}
    bare.kubectl("apply", "-f", "-", stdin=json.dumps(daemon_set))

    def exclusions() -> object:
        found = bare.cluster.find("--namespace=kube-system", "daemonset", "aws-node")
        return found["spec"]["template"]["spec"]["containers"][0]["env"][0]["value"]

    laptop.setup("--yes", "--grant-admin", *ROUTED)
    assert exclusions() == "192.168.0.0/16"
    laptop.setup("--yes", "--edit-aws-node")
    assert exclusions() == f"192.168.0.0/16,{plan.SITE_PODS}"
    laptop.setup("--remove", "--yes")
    assert exclusions() == "192.168.0.0/16"


def test_a_site_off_the_list_joins_through_the_hubs(bare: BareLab, laptop: Laptop) -> None:
    shop = Laptop.at_site(bare, "b", "hard")
    listed = (laptop.machine.source_address, plan.NAT_ADDRESS)
    bare.endpoint.set_public_access_cidrs(*(f"{each}/32" for each in listed))
    try:
        assert "--enrolment-passthrough" in laptop.setup("--dry-run", "--grant-admin").stdout
        laptop.setup("--yes", "--grant-admin", "--enrolment-passthrough")
        node = shop.add("till")
        wait_for("the kubernetes Service", lambda: api_answers(bare, node.pod))
    finally:
        bare.endpoint.set_public_access_cidrs("0.0.0.0/0")
    shop.remove(node)


def test_without_the_stacks_rule_a_hub_fails_its_check(bare: BareLab, laptop: Laptop) -> None:
    laptop.setup("--yes", "--grant-admin")
    (group,) = (
        each for each in bare.aws.network().security_groups if each.id == plan.CLUSTER_GROUP
    )
    hubs = laptop.stack().resources["HubGroup"]
    bare.aws.put_security_group(
        replace(group, ingress=[each for each in group.ingress if each.group != hubs])
    )
    try:
        assert bare.hubs[0].checks()["access-entry"]["result"] == "fail"
    finally:
        bare.aws.put_security_group(group)
