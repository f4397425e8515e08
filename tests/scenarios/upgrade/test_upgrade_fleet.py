"""`upgrade --selector`: a workstation asks through the API server, and each node's service acts."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from lab import addresses as at
from lab.assets.releases import directory
from lab.fleet import Fleet
from lab.host import ARCH, wait_for
from lab.instance import Lab
from lab.machine import USER
from support.assertions import assert_unchanged
from support.driver import repair_paused
from support.estate import ANSWER, REQUEST, Estate, annotations, estate_of, only, results
from support.upgrade import (
    LAST_WORDS,
    NEW,
    NEW_LINE,
    OLD,
    SCRATCH,
    TIMEOUT,
    assert_in_service,
    deployment,
    dud_kubelet,
    error_message,
    go_back,
    is_cordoned,
    join_behind,
    kubelet_of,
    outcome_of,
)

MARKER = "/root/marker"


@pytest.fixture(scope="module")
def shared(lab: Lab) -> Iterator[Estate]:
    with ExitStack() as cleanup:
        fleet = Fleet(lab, cleanup)
        with ThreadPoolExecutor() as pool:
            joins = [
                pool.submit(join_behind, lab, fleet(nat="hard"), overlay=True),
                *(pool.submit(join_behind, lab, fleet()) for _ in range(2)),
            ]
        yield estate_of(fleet, [each.result() for each in joins])


@pytest.fixture
def estate(shared: Estate) -> Estate:
    for node in shared.nodes:
        go_back(node)
    return shared


@pytest.mark.full
@pytest.mark.parametrize(
    "request_text",
    [
        f"https://{at.ASSETS_HOST}/{directory(NEW, ARCH)}/kubelet",
        f"{NEW_LINE}; touch {MARKER}",
        f"{NEW_LINE} --skip pod-validation",
    ],
    ids=["url", "command", "flag"],
)
def test_a_node_takes_nothing_but_a_version(lab: Lab, estate: Estate, request_text: str) -> None:
    node = estate.nodes[0]
    requests = node.machine.traffic.requests()
    with assert_unchanged(node.machine):
        lab.kubectl("annotate", "node", node.name, "--overwrite", f"{REQUEST}={request_text}")
        answer = wait_for("an answer", lambda: annotations(node).get(ANSWER), TIMEOUT)
    lab.kubectl("annotate", "node", node.name, f"{REQUEST}-", f"{ANSWER}-")
    assert "failed" in answer
    assert "version" in answer
    assert node.machine.traffic.requests() == requests
    assert not node.machine.exists(MARKER)
    assert not is_cordoned(node)


@pytest.mark.full
def test_a_selector_that_matches_nothing_is_an_error(estate: Estate) -> None:
    assert "wave=none" in error_message(estate.run("wave=none"))


@pytest.mark.full
def test_a_paused_node_refuses(estate: Estate) -> None:
    node = estate.nodes[0]
    with repair_paused(node.machine), assert_unchanged(node.machine):
        result = estate.run(only(node))
    assert "pause" in error_message(result)
    assert results(result.stdout) == [(node.name, "failed")]


@pytest.mark.full
def test_a_workstation_hears_what_stops_a_drain(estate: Estate) -> None:
    node = estate.nodes[0]
    with deployment(node, volumes=SCRATCH) as workload:
        [pod] = containers = workload.wait_for_pod()
        workload.protect()
        with assert_unchanged(node.machine):
            message = error_message(estate.run(only(node)))
            assert pod in message
            assert "--delete-emptydir-data" in message
            message = error_message(
                estate.run(only(node), "--delete-emptydir-data", "--timeout=10s")
            )
            assert pod in message
            assert f"budget {workload.name}" in message

            workload.release()
            blocked = estate.run(None, "--dry-run")
            allowed = estate.run(None, "--dry-run", "--delete-emptydir-data")
        assert pod in error_message(blocked)
        assert [result for _, result in results(blocked.stdout)] == ["failed", "planned", "planned"]
        assert allowed.returncode == 0, allowed.stderr
        assert pod in json.loads(allowed.stdout)["nodes"][0]["message"]
        assert workload.wait_for_pod() == containers
        assert not is_cordoned(node)
        assert not {REQUEST, ANSWER} & annotations(node).keys()

        done = estate.run(only(node), "--delete-emptydir-data")
        assert results(done.stdout) == [(node.name, "upgraded")]


@pytest.mark.full
def test_no_node_is_started_after_a_failure(estate: Estate) -> None:
    first, second, third = estate.nodes
    with dud_kubelet(second.machine), assert_unchanged(third.machine):
        result = estate.run()
    assert second.name in error_message(result)
    expected = [(first.name, "upgraded"), (second.name, "failed"), (third.name, "skipped")]
    assert results(result.stdout) == expected
    assert LAST_WORDS in json.loads(result.stdout)["nodes"][1]["message"]
    assert REQUEST not in annotations(third)
    for node, version in ((first, NEW), (second, OLD), (third, OLD)):
        assert_in_service(node, version)


@pytest.mark.full
def test_no_more_nodes_than_allowed_are_upgraded_at_once(lab: Lab, estate: Estate) -> None:
    first, second, third = estate.nodes
    with ExitStack() as cleanup:
        gates = [
            cleanup.enter_context(node.machine.traffic.hold("manifest.yaml"))
            for node in estate.nodes
        ]
        words = estate.command("--max-unavailable=2")
        command = cleanup.enter_context(estate.workstation.spawn(*words, user=USER))
        cleanup.callback(command.kill)
        for gate in gates[:2]:
            gate.wait(timeout=TIMEOUT)
        assert REQUEST not in annotations(third)

        gates[1].remove()
        gates[2].wait(timeout=TIMEOUT)
        assert (kubelet_of(lab, second.name), is_cordoned(second)) == (NEW, False)
        assert kubelet_of(lab, first.name) == OLD
        for gate in gates:
            gate.remove()
        result = outcome_of(command)

    assert result.returncode == 0, result.stderr
    assert results(result.stdout) == [(node.name, "upgraded") for node in estate.nodes]
    for node in estate.nodes:
        assert node.name in result.stderr
        assert_in_service(node, NEW)
        lab.cluster.wait_until_serving(node.name)

    with assert_unchanged(first.machine):
        again = estate.run()
    assert again.returncode == 0, again.stderr
    assert results(again.stdout) == [(node.name, "unchanged") for node in estate.nodes]
    assert estate.workstation.traffic.requests("kubelet*") == []
    assert lab.aws.calls(client=estate.workstation.source_address) == []


@pytest.mark.full
def test_an_offline_node_is_unknown_and_holds_no_other_back(estate: Estate) -> None:
    first, second, third = estate.nodes
    first.machine.power_off()
    try:
        row = estate.wait_for_row(first.name, status="Unknown")
        assert (row["healthy"], "offline" in row["problem"]) == (False, True)
        assert row["last_seen"]
        result = estate.run(None, "--max-unavailable=2")
    finally:
        first.machine.boot()
    assert result.returncode == 0, result.stderr
    expected = [(first.name, "skipped"), (second.name, "upgraded"), (third.name, "upgraded")]
    assert results(result.stdout) == expected
    assert f"{first.name}: skipped, because it is offline" in result.stderr
    estate.wait_for_row(first.name, healthy=True)
    assert REQUEST not in annotations(first)
    assert_in_service(first, OLD)


@pytest.mark.full
def test_nodes_reboot_in_turn_and_only_if_needed(estate: Estate) -> None:
    needy = estate.nodes[1]
    before = [node.machine.reboots for node in estate.nodes]
    needy.machine.write("/run/reboot-required", "")
    estate.wait_for_row(needy.name, reboot_needed=True)
    command = ("reboot", "--if-needed", f"--selector={estate.selector}")

    planned = estate.nodegraft(*command, "--dry-run")
    assert [result for _, result in results(planned.stdout)] == [
        "unchanged",
        "planned",
        "unchanged",
    ]
    done = estate.nodegraft(*command)
    assert done.returncode == 0, done.stderr
    assert [result for _, result in results(done.stdout)] == ["unchanged", "rebooted", "unchanged"]
    assert [node.machine.reboots for node in estate.nodes] == [before[0], before[1] + 1, before[2]]
    assert_in_service(needy, OLD)
    estate.wait_for_row(needy.name, reboot_needed=False, healthy=True)
