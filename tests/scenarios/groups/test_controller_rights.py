"""What the API server refuses: a bad NodeGroup, and a controller or a node that oversteps."""

import json
from collections.abc import Iterator
from typing import Any

import pytest

from lab.api import Response
from lab.host import wait_for
from lab.instance import Lab
from support.groups import GROUPS, MERGE_PATCH, group_object, node_group
from support.simulated_nodes import NEW_AGENT, NODES, REQUEST, STATE, SimulatedNode, agent

ACCOUNTS = "system:serviceaccount:nodegraft-system"
CONTROLLER = {"Impersonate-User": f"{ACCOUNTS}:nodegraft-controller"}
HUBS = [
    {"Impersonate-User": f"{ACCOUNTS}:nodegraft-hub"},
    {"Impersonate-User": "some-role", "Impersonate-Group": "nodegraft:hubs"},
]
NOTICE = '{"group":"shops","id":"a1"}'
POOL_LABEL = "node-restriction.kubernetes.io/nodepool"


def budget(**fields: object) -> dict[str, object]:
    return {"disruption": {"budgets": [fields]}}


def binary(url: str, sha256: str = NEW_AGENT) -> dict[str, object]:
    return {"agent": {"amd64": {"url": url, "sha256": sha256}}}


SETS_FLEET = {"config": {"node": {"labels": {"fleet": "x"}}}}
REFUSED: list[tuple[dict[str, Any], str]] = [
    ({"nodeSelector": None}, "spec.nodeSelector: Required"),
    ({"nodeSelector": {"fleet": "shops"}}, "takes only matchLabels and matchExpressions"),
    ({"nodeSelector": {"matchExpressions": [{"key": "a", "operator": "In"}]}}, "need values"),
    ({"config": {"kublet": {"flags": []}}}, "spec.config.kublet is not a key"),
    ({"config": {"hybrid": {"ssm": {"activationCode": "x"}}}}, "spec.config.hybrid is not a key"),
    ({"config": {"node": {"taints": []}}}, "spec.config.node.taints is not a key"),
    ({"config": {"repair": {"mode": "sometimes"}}}, "spec.config.repair.mode"),
    ({"config": {"node": {"labels": {"karpenter.sh/nodepool": "x"}}}}, "host name or pool"),
    (SETS_FLEET | {"nodeSelector": {"matchLabels": {"fleet": "x"}}}, "selects on"),
    (
        SETS_FLEET
        | {"nodeSelector": {"matchExpressions": [{"key": "fleet", "operator": "Exists"}]}},
        "selects on",
    ),
    ({"version": 1.3}, "spec.version"),
    ({"version": "latest"}, "spec.version"),
    ({"agent": {}}, "either version"),
    ({"agent": {"version": "0.2.1", **agent(NEW_AGENT)}}, "either version"),
    (binary("https://files.lab.test/nodegraft", "abc"), "spec.agent.amd64.sha256"),
    (binary("https://user:password@files.lab.test/nodegraft"), "spec.agent.amd64.url"),
    (binary("/tmp/nodegraft"), "spec.agent.amd64.url"),
    ({"reboot": "Always"}, "spec.reboot"),
    ({"disruption": {"budgets": []}}, "spec.disruption.budgets"),
    (budget(nodes="101%"), "budgets[0].nodes"),
    (budget(nodes="0", schedule="@daily"), "go together"),
    (budget(nodes="0", schedule="0 0 8 * * *", duration="1h"), "budgets[0].schedule"),
    (budget(nodes="0", schedule="TZ=CET 0 8 * *", duration="1h"), "budgets[0].schedule"),
    (budget(nodes="0", schedule="@daily", duration="30s"), "budgets[0].duration"),
    (budget(reasons=["Expired"]), "budgets[0].reasons"),
    ({"terminationGracePeriod": "1d"}, "spec.terminationGracePeriod"),
]


def try_group(lab: Lab, spec: dict[str, Any]) -> Response:
    """As a client that does not ask for strict validation sends it."""
    group = group_object("trial", {"nodeSelector": {}} | spec)
    return lab.cluster.api.request("POST", f"{GROUPS}?dryRun=All", group)


@pytest.fixture(scope="module")
def node(lab: Lab) -> Iterator[SimulatedNode]:
    """The admission policies, which take a second, are in force by the time that it is given."""
    node = SimulatedNode(lab.cluster, "simulated")
    node.create({"fleet": "shops"})
    wait_for("the keys' policy", lambda: try_group(lab, {"config": {"a": {}}}).status == 422)
    wait_for("the Nodes' policy", lambda: not may(node, CONTROLLER, labelled("a", "b")))
    yield node
    node.delete()


def may(node: SimulatedNode, who: dict[str, str], patch: object) -> bool:
    answer = node.cluster.api.request("PATCH", f"{node.path}?dryRun=All", patch, MERGE_PATCH | who)
    assert answer.status == 200 or "nodegraft may" in answer.text, answer.text
    return answer.status == 200


def labelled(key: str, value: str | None) -> object:
    return {"metadata": {"labels": {key: value}}}


def annotated(key: str, value: str | None) -> object:
    return {"metadata": {"annotations": {key: value}}}


@pytest.mark.usefixtures("node")
def test_a_bad_group_is_refused_with_its_field(lab: Lab) -> None:
    for spec, words in REFUSED:
        answer = try_group(lab, spec)
        assert answer.status == 422, spec
        assert words in json.loads(answer.text)["message"], spec


@pytest.mark.usefixtures("node")
def test_a_whole_group_is_kept_as_written_and_a_bare_one_gets_safe_defaults(lab: Lab) -> None:
    spec = {
        "nodeSelector": {"matchLabels": {"fleet": "shops"}},
        "config": {
            "node": {"labels": {"tier": "edge"}},
            "kubelet": {"config": {"maxPods": 50}, "flags": ["--v=2"]},
            "containerd": {"config": "[debug]\nlevel = 'info'\n"},
            "firewall": {"allow": [{"ports": "22/tcp", "from": None}], "podMetadata": "deny"},
            "repair": {"mode": "report"},
            "metrics": {"listen": "off"},
        },
        "version": "1.34",
        "agent": agent(NEW_AGENT),
        "reboot": "IfNeeded",
        **budget(nodes="0", schedule="0 8 * * mon-fri", duration="10h30m", reasons=["Drifted"]),
        "terminationGracePeriod": "1h30m",
        "drain": {"deleteEmptyDirData": True, "deleteUnmanagedPods": False},
        "paused": True,
        "skipNodes": ["till-3"],
    }
    assert json.loads(try_group(lab, spec).text)["spec"] == spec
    defaults = {"nodeSelector": {}, "reboot": "Never", **budget(nodes="10%")}
    assert json.loads(try_group(lab, {}).text)["spec"] == defaults


def test_the_controller_changes_nothing_of_a_node_but_a_notice(node: SimulatedNode) -> None:
    owner = {"apiVersion": "v1", "kind": "Node", "name": "gone", "uid": "1"}
    refused = [
        {"spec": {"unschedulable": True}},
        {"spec": {"taints": [{"key": "a", "effect": "NoExecute"}]}},
        {"metadata": {"finalizers": ["example.com/stay"]}},
        {"metadata": {"ownerReferences": [owner]}},
        labelled("fleet", "other"),
        labelled("fleet", None),
        annotated("other", "x"),
        annotated(STATE, None),
        annotated(REQUEST, "1.34"),
        annotated(REQUEST, '{"reboot":"Always"}'),
        annotated(REQUEST, '{"group":"shops","id":"a1","version":"1.34"}'),
        annotated(REQUEST, f"{NOTICE}\n1.34"),
    ]
    for who in (CONTROLLER, *HUBS):
        assert may(node, who, annotated(REQUEST, NOTICE))
        assert may(node, who, labelled(POOL_LABEL, "gpu")) == (who in HUBS)
        assert [patch for patch in refused if may(node, who, patch)] == []

    for request, is_a_notice in ((NOTICE, True), ("1.34", False)):
        node.cluster.api.call("PATCH", node.path, annotated(REQUEST, request), MERGE_PATCH)
        assert may(node, CONTROLLER, annotated(REQUEST, None)) == is_a_notice
        assert not may(node, CONTROLLER, annotated(REQUEST, NOTICE.replace("a1", "b2")))
    node.cluster.api.call("PATCH", node.path, annotated(REQUEST, None), MERGE_PATCH)


def test_a_node_only_reads_a_group_and_the_controller_only_writes_its_status(
    lab: Lab, node: SimulatedNode
) -> None:
    kubelet = {"Impersonate-User": f"system:node:{node.name}", "Impersonate-Group": "system:nodes"}
    request = lab.cluster.api.request
    with node_group(lab.cluster, "rights", nodeSelector={"matchLabels": {"no": "node"}}) as group:
        assert request("GET", group.path, None, kubelet).status == 200
        assert request("GET", GROUPS, None, kubelet).status == 403
        assert request("PUT", f"{group.path}/status", {}, kubelet).status == 403
        for who in (kubelet, CONTROLLER, *HUBS):
            assert request("POST", GROUPS, group_object("own", {}), who).status == 403
            assert request("PATCH", group.path, {}, MERGE_PATCH | who).status == 403
            assert request("DELETE", group.path, None, who).status == 403
    assert request("PATCH", f"{node.path}/status", {}, MERGE_PATCH | CONTROLLER).status == 403
    assert request("DELETE", f"{NODES}/{node.name}", None, CONTROLLER).status == 403
