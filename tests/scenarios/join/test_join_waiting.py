"""How long `init` waits for the node, and what it says when it stops."""

import json

import pytest

from lab.instance import Lab
from lab.machine import Machine
from lab.nodeconfig import install_cni
from support.driver import init, init_command, invocations, pause_repair, refusal

# kubelet runs happily, but leaves the making of its Node to somebody else.
NEVER_REGISTERS = "  kubelet: {flags: [--register-node=false]}\n"


@pytest.mark.preinstalled
def test_no_wait_returns_and_the_node_becomes_ready_alone(lab: Lab, machine: Machine) -> None:
    lab.config(machine, "ssm")
    summary = init(machine, "--no-wait")
    assert all(invocations(machine).values())
    lab.cluster.wait_until_ready("node", summary["name"])


@pytest.mark.preinstalled
def test_a_node_that_never_appears_fails_only_the_init_that_waits(
    lab: Lab, machine: Machine
) -> None:
    config = lab.config(machine, "iam-ra", extra=NEVER_REGISTERS)
    summary = init(machine, "--no-wait")
    assert summary["name"] == machine.name
    assert summary["status"] != "Ready"
    assert summary["ready_after"] is None

    # The daemon would restart a kubelet whose Node is missing.
    pause_repair(machine)
    before = invocations(machine)
    message = refusal(machine, "init", "-c", config.path, "--wait-timeout=2s")
    assert f"{machine.name} is not Ready after 2 s" in message
    assert "not registered" in message
    assert invocations(machine) == before


@pytest.mark.preinstalled
def test_a_node_with_no_cni_has_joined_and_is_ready_once_it_gets_one(
    lab: Lab, machine: Machine
) -> None:
    lab.config(machine, "iam-ra", cni=False)
    result = machine.run(*init_command("-o", "json"))
    summary = json.loads(result.stdout)
    assert (summary["status"], summary["ready_after"]) == ("NotReady", None)
    assert "has joined" in result.stderr
    assert "CNI" in result.stderr
    assert lab.cluster.find("node", machine.name)

    before = invocations(machine)
    install_cni(machine)
    assert init(machine)["status"] == "Ready"
    assert invocations(machine) == before
