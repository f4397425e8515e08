"""`nodegraft nodes`, and calling a rollout off, with the right to get, list and patch Nodes."""

import json
import signal
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import pytest

from lab.fleet import Fleet
from lab.host import wait_for
from lab.instance import Lab
from lab.machine import USER, Machine
from lab.product import previous_binary
from support.driver import repair_paused
from support.estate import REQUEST, Estate, annotations, estate_of, results
from support.node import KUBECTL, ManagedNode
from support.overlay_cluster import OverlayNode, join_overlay
from support.upgrade import (
    NEW,
    OLD,
    SCRATCH,
    TIMEOUT,
    assert_in_service,
    deployment,
    error_message,
    is_cordoned,
    join_behind,
    kubelet_of,
    outcome_of,
)
from support.workstation import BINARY


@pytest.fixture(scope="module")
def estate(lab: Lab) -> Iterator[Estate]:
    with ExitStack() as cleanup:
        fleet = Fleet(lab, cleanup)
        node = join_behind(lab, fleet(nat="hard"), overlay=True, node={"zone": "shop-1"})
        yield estate_of(fleet, [node])


@contextmanager
def draining(estate: Estate, words: str, *flags: str) -> Iterator[subprocess.Popen[str]]:
    """An upgrade, once it has said that its node drains, with these words."""
    with estate.workstation.spawn(*estate.command(*flags), user=USER) as command:
        try:
            assert command.stderr
            assert any("draining" in line and words in line for line in command.stderr)
            yield command
        finally:
            command.kill()


def send(workstation: Machine, number: signal.Signals) -> None:
    """To the one command that is running there."""
    [pid] = workstation.sh(f"pgrep -u {USER} -x nodegraft").split()
    workstation.run("kill", f"-{number.value}", pid)


def test_a_node_is_shown_and_is_unknown_while_its_daemon_is_stopped(estate: Estate) -> None:
    [node] = estate.nodes
    estate.wait_for_row(node.name, healthy=True)
    [row] = estate.rows("--selector", estate.selector)
    agent = node.machine.sh("nodegraft --version").split()[1]
    expected = {"name": node.name, "hostname": node.machine.name, "zone": "shop-1"}
    expected |= {"status": "Ready", "kubelet": OLD, "agent": agent}
    assert expected.items() <= row.items()
    assert (row["problem"], row["reboot_needed"]) == (None, False)
    table = estate.workstation.run("nodegraft", "nodes", user=USER).stdout.splitlines()
    [cells] = (line.split() for line in table if line.startswith(node.name))
    assert cells[1:7] == [node.machine.name, "shop-1", "Ready", "yes", OLD, agent]

    node.machine.run("systemctl", "stop", "nodegraft")
    try:
        row = estate.wait_for_row(node.machine.name, status="Unknown", healthy=False)
        assert "daemon is stopped" in row["problem"]
    finally:
        node.machine.run("systemctl", "start", "nodegraft")
    estate.wait_for_row(node.name, healthy=True)


@pytest.mark.full
def test_a_nodes_findings_are_shown(estate: Estate) -> None:
    [node] = estate.nodes
    with repair_paused(node.machine):
        node.machine.run("chmod", "600", KUBECTL)
        assert KUBECTL in estate.wait_for_row(node.name, healthy=False)["problem"]

        def failures() -> list[Any]:
            return [
                each for each in estate.rows(node.name)[0]["findings"] if each["result"] == "fail"
            ]

        [failure] = wait_for("a failure", failures, TIMEOUT)
        assert (failure["name"], KUBECTL in failure["detail"]) == ("drift", True)
    estate.wait_for_row(node.name, healthy=True)


@pytest.mark.full
def test_a_relayed_peer_is_shown_with_the_reason_and_an_idle_node_writes_nothing(
    lab: Lab, estate: Estate, new_machine: Fleet
) -> None:
    [node] = estate.nodes
    near = OverlayNode(lab, node.machine, node.name)
    far = join_overlay(lab, new_machine(nat="easy"))
    near.wait_for_relay(far, "udp")

    def relayed() -> list[Any]:
        near.reaches(far.address)
        return [row for row in estate.rows(node.name) if row["relayed_peers"]]

    [row] = wait_for("a relayed peer", relayed, TIMEOUT)
    [peer] = (each for each in row["peers"] if each["path"] == "relay")
    assert (row["nat"], row["relayed_peers"]) == ("hard", 1)
    assert (peer["name"], peer["hostname"]) == (far.name, far.machine.name)
    assert "hard NAT" in peer["reason"]
    assert peer["relay_protocol"] == "udp"

    report = annotations(node)["nodegraft.io/report"]
    wait_for("no traffic", lambda: near.peer(far.name)["path"] == "idle", TIMEOUT)
    for _ in range(2):
        ManagedNode(lab, node.machine, node.name, node.config).wait_for_reconcile()
    assert annotations(node)["nodegraft.io/report"] == report


@pytest.mark.parametrize(
    "how",
    [
        "SIGINT",
        *(
            pytest.param(each, marks=pytest.mark.full)
            for each in ("SIGTERM", "SIGHUP", "cancel", "timeout")
        ),
    ],
)
def test_an_upgrade_that_a_budget_blocks_is_called_off(estate: Estate, how: str) -> None:
    """One replica of two may go, so the node is cordoned by the time that the budget runs out."""
    [node] = estate.nodes
    with deployment(node, replicas=2) as workload:
        workload.protect(healthy=2)
        timeout = "--timeout=40s" if how == "timeout" else "--timeout=20m"
        with draining(estate, f"budget {workload.name}", timeout) as command:
            assert is_cordoned(node)
            assert estate.rows(node.name)[0]["rollout"]["phase"] == "draining"
            if how == "cancel":
                cancel = estate.nodegraft("upgrade", "--cancel", "--node", node.machine.name)
                assert (cancel.returncode, results(cancel.stdout)) == (
                    0,
                    [(node.name, "cancelled")],
                )
            elif how != "timeout":
                send(estate.workstation, signal.Signals[how])
            result = outcome_of(command)
        assert results(result.stdout) == [
            (node.name, "failed" if how == "timeout" else "cancelled")
        ]
        assert (workload.name if how == "timeout" else "called off") in error_message(result)
        assert not is_cordoned(node)
        assert REQUEST not in annotations(node)
    assert_in_service(node, OLD)


@pytest.mark.full
def test_a_hangup_does_not_call_off_a_command_under_nohup(estate: Estate) -> None:
    [node] = estate.nodes
    with deployment(node) as workload:
        workload.protect()
        words = ("nohup", *estate.command("--timeout=15s"))
        with estate.workstation.spawn(*words, user=USER) as command:
            assert command.stderr
            assert any("asked" in line for line in command.stderr)
            send(estate.workstation, signal.SIGHUP)
            result = outcome_of(command)
    assert results(result.stdout) == [(node.name, "failed")]
    assert workload.name in error_message(result)


@pytest.mark.full
def test_a_node_of_the_last_release_is_shown_and_upgraded_but_not_called_off(
    lab: Lab, new_machine: Fleet
) -> None:
    machine = new_machine()
    machine.write(BINARY, previous_binary().read_bytes(), 0o755)
    node = join_behind(lab, machine)
    estate = estate_of(new_machine, [node])
    estate.wait_for_row(node.name, healthy=True, agent="0.1", kubelet=OLD, reboot_needed=None)
    reboot = estate.nodegraft("reboot", "--node", node.name)
    assert results(reboot.stdout) == [(node.name, "skipped")]

    with deployment(node, volumes=SCRATCH) as workload:
        [pod] = workload.wait_for_pod()
        assert "permission to list pods" in error_message(estate.run())
        rule = {"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]}
        grant = json.dumps([{"op": "add", "path": "/rules/-", "value": rule}])
        lab.kubectl("patch", "clusterrole", estate.workstation.name, "--type=json", "-p", grant)
        wait_for("the pod's name", lambda: pod in error_message(estate.run()), TIMEOUT)
        planned = estate.run(None, "--dry-run", "--delete-emptydir-data")
        assert results(planned.stdout) == [(node.name, "planned")]
        assert pod in planned.stdout
        assert REQUEST not in annotations(node)

        workload.protect()
        with draining(estate, "", "--delete-emptydir-data") as command:
            send(estate.workstation, signal.SIGINT)
            assert command.stderr
            assert any("0.1 cannot be called off" in line for line in command.stderr)
            workload.release()
            assert results(outcome_of(command).stdout) == [(node.name, "upgraded")]
    assert (kubelet_of(lab, node.name), is_cordoned(node)) == (NEW, False)
