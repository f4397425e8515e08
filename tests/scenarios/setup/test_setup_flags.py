"""Clusters that need more of `setup` than its defaults."""

import json
import subprocess
from collections.abc import Iterator
from dataclasses import replace

import pytest

from lab import addresses as at
from lab.host import wait_for
from lab.vpc import plan
from lab.vpc.bare import BareLab
from support.gateway import api_answers
from support.setup import SETUP, Laptop, account_state, least_policy
from support.workstation import on_terminal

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
    bare.aws.change_cluster(at.CLUSTER, authentication_mode="CONFIG_MAP")
    consent = ("--grant-admin", "--change-authentication-mode")
    laptop.setup("--yes", "--no-addons", *consent, *ROUTED)
    cluster = bare.aws.cluster(at.CLUSTER)
    assert cluster["authentication_mode"] == "API_AND_CONFIG_MAP"
    assert cluster["addons"] == ["kube-proxy"]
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


def test_a_grant_is_taken_back_to_what_was_there(bare: BareLab, laptop: Laptop) -> None:
    role = laptop.assume_role("operator", least_policy())
    entry = ("--cluster-name", at.CLUSTER, "--principal-arn", role)
    policy = "arn:aws:eks::aws:cluster-access-policy/AmazonEKSClusterAdminPolicy"
    bare.aws.add_access_entry(at.CLUSTER, role, kind="STANDARD")
    scope = ("--policy-arn", policy, "--access-scope", "type=namespace,namespaces=shop")
    command = bare.aws_command("aws", "eks", "associate-access-policy", *entry, *scope)
    subprocess.run(command, check=True, capture_output=True)
    try:
        laptop.setup("--yes", "--grant-admin", *ROUTED)
        laptop.setup("--remove", "--yes")
        kept = bare.aws.cluster(at.CLUSTER)["access"][role]["policies"][policy]["scope"]
        assert kept == {"type": "namespace", "namespaces": ["shop"]}
    finally:
        bare.aws.remove_access_entry(at.CLUSTER, role)


def test_a_plan_that_another_run_has_outdated_is_not_carried_out(laptop: Laptop) -> None:
    laptop.setup("--yes", "--grant-admin", *ROUTED)
    slow = on_terminal(laptop.machine, " ".join((*SETUP, "--open-cloud-nodes")))
    slow.read_until("Go ahead? [y/N] ")
    laptop.setup("--yes", "--node-cidr", "192.168.7.0/24")
    theirs = laptop.stack().template
    slow.type("y")
    code, rest = slow.finish()
    assert (code, laptop.stack().template) == (1, theirs)
    assert "has changed since" in rest


def test_hubs_from_elsewhere_are_neither_joined_nor_removed(bare: BareLab, laptop: Laptop) -> None:
    manifest = laptop.machine.run("nodegraft", "hub", "manifest").stdout
    spec = {"role": "hub", "key": "a" * 64, "address": "10.127.0.1"}
    metadata = {"name": "hub.theirs"}
    record = {"apiVersion": "nodegraft.io/v1alpha1", "kind": "OverlayPeer", "metadata": metadata}
    bare.kubectl("apply", "--server-side", "-f", "-", stdin=manifest)
    bare.kubectl("wait", "--for=condition=Established", "crd", "--all")
    bare.kubectl("create", "-f", "-", stdin=json.dumps(record | {"spec": spec}))
    try:
        refused = laptop.setup("--yes", "--grant-admin", check=False)
        assert "hub.theirs" in refused.stderr.partition("error: ")[2]
        assert bare.aws.network().instances == []
        laptop.setup("--remove", "--yes")
        assert bare.cluster.find("overlaypeer", "hub.theirs")
    finally:
        bare.kubectl("delete", "--wait=false", "-f", "-", stdin=manifest)
