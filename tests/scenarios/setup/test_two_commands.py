"""The EKS guide from its first command to its last, with exactly the manual's IAM policy.

The tests follow one cluster's life, in the order of this file.
"""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from lab import addresses as at
from lab.host import CLUSTER_VERSION, TESTS, wait_for
from lab.vpc.bare import BareLab
from support.gateway import api_answers, balancer, start_pods
from support.overlay_cluster import OverlayNode
from support.setup import Laptop, account_state, least_policy
from support.streams import conversation, transfer

THEIR_NETWORKS = {"remote_node_cidrs": ["10.200.0.0/24"], "remote_pod_cidrs": ["192.168.0.0/16"]}


@dataclass(frozen=True)
class Prepared:
    laptop: Laptop
    before: dict[str, object]
    output: str
    nodes: list[OverlayNode]
    """Each is behind a NAT of its own."""
    laptops: list[Laptop]


@pytest.fixture(scope="module")
def prepared(bare: BareLab) -> Prepared:
    bare.aws.change_cluster(at.CLUSTER, **THEIR_NETWORKS)  # type: ignore[arg-type]
    with ThreadPoolExecutor() as pool:
        laptops = list(pool.map(Laptop.at_site, [bare] * 2, "ab", ("hard", "easy")))
        for each in laptops:
            each.assume_role("operator", least_policy())
        before = account_state(bare)
        output = laptops[0].setup("--yes", "--grant-admin").stdout
        nodes = list(pool.map(lambda each: each.add(each.site, "--zone", each.site), laptops))
    start_pods(*nodes)
    return Prepared(laptops[0], before, output, nodes, laptops)


def test_it_ends_with_two_hubs_that_pass_their_checks(bare: BareLab, prepared: Prepared) -> None:
    assert len(bare.hubs) == 2
    for hub in bare.hubs:
        assert hub.endpoint in prepared.output
        assert {each["result"] for each in hub.checks().values()} == {"pass"}
    assert "2 t3.small instances" in prepared.output
    assert f"nodegraft add --cluster {at.CLUSTER} --host" in prepared.output


def test_the_remote_networks_that_were_there_stay(bare: BareLab, prepared: Prepared) -> None:
    cluster = bare.aws.cluster(at.CLUSTER)
    assert cluster["remote_node_cidrs"] == ["10.200.0.0/24", "10.200.16.0/20"]
    assert cluster["remote_pod_cidrs"] == ["192.168.0.0/16", "10.208.0.0/12"]


def test_pods_talk_across_two_nats_and_with_the_vpc(bare: BareLab, prepared: Prepared) -> None:
    one, other = prepared.nodes
    transfer(one.pod, other.pod)
    transfer(balancer(bare), other.pod)
    wait_for("the kubernetes Service", lambda: api_answers(bare, one.pod))


def test_pods_resolve_names_by_the_offered_add_on(bare: BareLab, prepared: Prepared) -> None:
    node = prepared.nodes[0]
    bare.cluster.wait_until_serving(node.name)
    lookup = ("exec", node.pod_name, "--", "nslookup", "kubernetes.default.svc.cluster.local")
    wait_for("an answer", lambda: str(at.SERVICES[1]) in bare.kubectl(*lookup, check=False).stdout)


def test_the_other_commands_take_the_clusters_name_and_a_host_name(prepared: Prepared) -> None:
    def ask(*arguments: str) -> Any:
        command = ("nodegraft", *arguments, "--cluster", at.CLUSTER, "-o", "json")
        return json.loads(prepared.laptop.machine.run(*command).stdout)

    node = prepared.nodes[0]
    flags = ("--node", node.machine.name, "--dry-run")
    assert [each["name"] for each in ask("upgrade", CLUSTER_VERSION, *flags)["nodes"]] == [
        node.name
    ]
    assert node.name in {each["name"] for each in ask("hub", "peers")["peers"]}


def test_cfn_lint_takes_the_template_that_is_printed_and_deployed(
    prepared: Prepared, tmp_path: Path
) -> None:
    printed = prepared.laptop.setup("--dry-run", "--print-template").stdout
    assert json.loads(printed) == json.loads(prepared.laptop.stack().template)
    (file := tmp_path / "template.json").write_text(printed)
    lint = (TESTS / "bin/tool", "cfn-lint", "--regions", at.REGION, "--template", file)
    result = subprocess.run(lint, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_repeat_changes_nothing_although_there_is_a_newer_image(
    bare: BareLab, prepared: Prepared
) -> None:
    laptop = prepared.laptops[1]
    bare.aws.publish_image("x86_64")
    before = laptop.changes()
    assert "There is nothing to change." in laptop.setup().stdout
    assert laptop.changes() == before


@pytest.mark.full
def test_the_gateway_stays_up_while_the_hubs_are_replaced(
    bare: BareLab, prepared: Prepared
) -> None:
    image = bare.aws.publish_image("x86_64")
    one, other = prepared.nodes
    endpoints = {hub.endpoint for hub in bare.hubs}
    earlier = len(prepared.laptop.stack().events)
    with conversation(balancer(bare), one.pod) as talk, conversation(one.pod, other.pod):
        prepared.laptop.setup("--yes", "--update-ami")
        print(f"the longest pause was {talk.goes_on():.1f} s")

    assert [each.image for each in bare.aws.network().instances] == [image] * 2
    assert {hub.endpoint for hub in bare.hubs} == endpoints
    events = prepared.laptop.stack().events[earlier:]
    instances = [each for each in events if each.type == "AWS::EC2::Instance"]
    ended = [(each.name, each.status) for each in instances if each.status.endswith("_COMPLETE")]
    steps = ("DELETE_COMPLETE", "CREATE_COMPLETE")
    assert ended == [(f"Hub{number}Instance", step) for number in (1, 2) for step in steps]
    names = {each["name"] for each in prepared.laptop.hub_reports()}
    assert names == {"hub.nodegraft-1", "hub.nodegraft-2"}


def test_removal_waits_for_the_nodes_and_then_leaves_only_add_ons(
    bare: BareLab, prepared: Prepared
) -> None:
    message = prepared.laptop.refusal("--remove", "--yes")
    assert all(node.name in message for node in prepared.nodes), message

    with ThreadPoolExecutor() as pool:
        list(pool.map(Laptop.remove, prepared.laptops, prepared.nodes))
    prepared.laptop.machine.run("nodegraft", "cloud-init", "--cluster", at.CLUSTER, "--count", "3")
    prepared.laptop.setup("--remove", "--yes")
    assert account_state(bare) == prepared.before
    assert "coredns" in bare.aws.cluster(at.CLUSTER)["addons"]
    assert "nothing to remove" in prepared.laptop.setup("--remove").stdout
