"""`init` does only what is left to do, and a dry run only says what that is."""

import json

import pytest

from lab.instance import Lab
from lab.machine import Machine
from lab.nodeconfig import Provider
from support.driver import (
    STATE_DIRECTORY,
    fingerprint,
    init,
    init_command,
    invocations,
    remove_kubelet,
)
from support.joined import PROVIDERS, slots_used


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_dry_run_on_a_bare_machine_only_lists_changes(
    lab: Lab, machine: Machine, provider: Provider
) -> None:
    config = lab.config(machine, provider)
    before = fingerprint(machine, state=True)

    changes = init(machine, "--dry-run")["changes"]
    table = machine.run(*init_command("--dry-run")).stdout

    for component in ("kubelet", "containerd"):
        assert any(component in change["name"] for change in changes), changes
    assert len(table.splitlines()) == 1 + len(changes)
    assert fingerprint(machine, state=True) == before
    assert not machine.exists(STATE_DIRECTORY)
    assert not any(invocations(machine).values())
    assert not machine.traffic.requests("kubelet.gz")
    assert not lab.cluster.find("node", machine.name)
    if provider == "ssm":
        assert slots_used(lab, config) == 0


@pytest.mark.preinstalled
def test_two_inits_at_once_take_turns(lab: Lab, machine: Machine) -> None:
    config = lab.config(machine, "ssm")
    remove_kubelet(machine)
    command = init_command("-o", "json")
    held = machine.traffic.hold("kubelet.gz")
    with machine.spawn(*command) as first:
        try:
            held.wait()
            pid = machine.sh("pgrep --full '^nodegraft init'")
            assert init(machine, "--dry-run")["changes"], "a dry run does not queue"
            second = machine.spawn(*command)
            assert second.stderr
            notice = second.stderr.readline()
        finally:
            held.remove()
        outputs = [each.communicate(timeout=120) for each in (first, second)]

    assert "waiting" in notice
    assert f"nodegraft init (process {pid})" in notice
    assert (first.returncode, second.returncode) == (0, 0), outputs
    summaries = [json.loads(stdout) for stdout, _ in outputs]
    assert summaries[0]["name"] == summaries[1]["name"]
    assert [each["status"] for each in summaries] == ["Ready", "Ready"]
    assert slots_used(lab, config) == 1
    assert len(machine.traffic.requests("kubelet.gz")) == 1
