"""The controller against the real API server. The nodes are only objects, and the tests answer."""

from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from lab.host import wait_for
from lab.hub import FIRST_MANIFEST, UNIT
from lab.instance import Lab
from lab.machine import Machine
from support import controller
from support.groups import Group, condition, node_group
from support.simulated_nodes import NEW_AGENT, SimulatedNode, agent, simulated_nodes

HUB_METRICS = "127.0.0.1:9642"
SHOPS = {"matchLabels": {"fleet": "shops"}}


@pytest.fixture
def nodes(lab: Lab) -> Iterator[list[SimulatedNode]]:
    with simulated_nodes(lab.cluster, 4, "shops") as made:
        yield made


@contextmanager
def new_agent(lab: Lab) -> Iterator[Group]:
    """For two nodes at a time."""
    spec = {"agent": agent(NEW_AGENT), "disruption": {"budgets": [{"nodes": "2"}]}}
    with node_group(lab.cluster, "shops", nodeSelector=SHOPS, **spec) as group:
        yield group


def turn_of(node: SimulatedNode) -> str:
    return wait_for(f"the turn of {node.name}", node.turn)


def succeed(*nodes: SimulatedNode) -> None:
    for node in nodes:
        node.answer(turn_of(node), "upgraded", sha256=NEW_AGENT)


def in_turn(group: Group) -> list[str]:
    return [each["node"] for each in group.status()["turns"]]


def metrics(machine: Machine, address: str) -> list[str]:
    return machine.sh(f"curl --silent --fail http://{address}/metrics").splitlines()


def test_a_rollout_stops_at_a_failure_and_kubectl_follows_it_to_its_end(
    lab: Lab, nodes: list[SimulatedNode]
) -> None:
    first, second, third, cut_off = nodes
    cut_off.report("Unknown")
    with new_agent(lab) as group:
        turn = turn_of(first)
        assert [(each["node"], each["id"]) for each in group.status()["turns"]] == [
            (first.name, turn)
        ]
        first.answer(turn, "failed", "the self-test\x1b[2J has failed")
        status = group.wait_for_reason("NodeFailed")
        assert status["failures"][0]["message"] == "the self-test [2J has failed"
        assert (status["turns"], condition(status, "Stalled")["status"]) == ([], "True")
        assert 'nodegraft_group_failed{group="shops"} 1' in metrics(lab.hub.machine, HUB_METRICS)

        group.edit(terminationGracePeriod="1h")
        succeed(first)
        turn_of(second)
        assert in_turn(group) == [second.name, third.name]
        succeed(second, third)
        lab.kubectl("wait", "--for=condition=Ready", "nodegroup/shops")
        heading, row = map(str.split, lab.cluster.kubectl("get", "nodegroups").stdout.splitlines())
        shown = dict(zip(heading, row, strict=True))
        wanted = {"READY": "True", "NODES": "4", "CURRENT": "3", "FAILED": "0", "OFFLINE": "1"}
        assert wanted.items() <= shown.items()

        cut_off.report("True")
        turn_of(cut_off)
    wait_for("the deleted group's notice to go", lambda: not cut_off.turn())


def test_what_the_schema_cannot_see_is_reported_and_asks_no_node(
    lab: Lab, nodes: list[SimulatedNode]
) -> None:
    with node_group(lab.cluster, "shops", nodeSelector=SHOPS, version="1.35") as group:
        status = group.wait_for_reason("InvalidSpec")
        assert "the control plane is at 1.34" in condition(status, "Ready")["message"]
        group.edit(version=None, config={"firewall": {"allow": [{"port": "22/tcp"}]}})
        status = group.wait_for_reason("InvalidSpec")
        assert "spec.config.firewall.allow" in condition(status, "Ready")["message"]
        assert not any(node.turn() for node in nodes)


@pytest.mark.full
def test_a_rollout_outlasts_a_restart_of_the_hub_and_a_change_of_leader(
    lab: Lab, nodes: list[SimulatedNode]
) -> None:
    first, second, third, last = nodes
    hub = lab.hub
    with new_agent(lab) as group:
        turn = turn_of(first)
        first.answer(turn, "draining", "waiting for web-1")
        hub.machine.run("systemctl", "restart", UNIT)
        group.wait_until("the phase", lambda it: it["turns"][0].get("phase") == "draining")
        assert (first.turn(), in_turn(group)) == (turn, [first.name])
        succeed(first)
        turns = turn_of(second), turn_of(third)

        with controller.running_controller(lab.cluster, hub.machine):
            wait_for("the standby", lambda: "watching" in hub.machine.journal(controller.UNIT))
            standby = "nodegraft_controller_groups 1"
            wait_for("its watch", lambda: standby in metrics(hub.machine, controller.METRICS))
            assert "nodegraft_controller_leader 0" in metrics(hub.machine, controller.METRICS)
            hub.stop()
            try:
                second.answer(turns[0], "upgraded", sha256=NEW_AGENT)
                turn_of(last)
                assert (third.turn(), in_turn(group)) == (turns[1], [third.name, last.name])
                current = 'nodegraft_group_nodes{group="shops",state="current"} 2'
                assert current in metrics(hub.machine, controller.METRICS)

                hub.machine.run("systemctl", "kill", "--signal=TERM", controller.UNIT)
                show = f"systemctl show --value --property=SubState {controller.UNIT}"
                wait_for("it to exit with 0", lambda: hub.machine.sh(show) == "exited")
                lease = ("--namespace=nodegraft-system", "lease", "nodegraft-controller")
                assert "holderIdentity" not in lab.cluster.find(*lease)["spec"]
            finally:
                hub.start()
        succeed(third, last)
        assert group.wait_until_ready()["current"] == 4


@pytest.mark.full
def test_a_hub_with_an_earlier_manifest_says_what_it_lacks_and_leads_once_it_has_it(
    lab: Lab, nodes: list[SimulatedNode]
) -> None:
    hub = lab.hub
    try:
        lab.kubectl("delete", "crd", "nodegroups.nodegraft.io")
        assert "no definition of NodeGroup" in hub.checks()["rbac"]["detail"]
        lab.kubectl("delete", "clusterrolebinding", "nodegraft-controller")
        hub.apply(FIRST_MANIFEST.read_text())
        hub.machine.run("systemctl", "restart", UNIT)
        check = hub.checks()["rbac"]
        assert "watch nodegroups" in check["detail"]
        assert "nodegraft hub manifest" in check["fix"]
        assert hub.status()["name"] == hub.name
    finally:
        hub.apply_manifest()
    with new_agent(lab):
        turn_of(nodes[0])
