"""Where the official SSM agent is installed, it holds the node's identity and credentials."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

import pytest

from lab import addresses as at
from lab.host import wait_for, write
from lab.instance import Lab
from lab.machine import Machine
from support import ssmagent
from support.assertions import booted_machine, diagnosis_of, harmless_refusal
from support.aws_tools import SSM_AGENT, needs
from support.credential_clients import (
    api_user,
    caller_arn,
    expiry,
    grants,
    keys_of,
    process_output,
    wait_for_lease_renewal,
    wait_past,
)
from support.driver import init, init_command
from support.joined import JoinedNode, slots_used
from support.node import report_of
from support.uninstall import SKIP_CHECKS, uninstall

pytestmark = needs(*ssmagent.BINARIES)

PERSONAL = "[default]\naws_access_key_id = AKIAPERSONAL\naws_secret_access_key = personal\n"
SESSION = 40
"""Short enough to outwait, and long enough for the agent to start on a busy host."""
ON = ("enabled", "active")


@dataclass(frozen=True)
class AgentNode(JoinedNode):
    """With what could be seen of its `init`."""

    output: str
    arguments: str
    """Of every process, while SSM was being asked to register the machine."""


@pytest.fixture(scope="module")
def node(lab: Lab) -> Iterator[AgentNode]:
    with booted_machine(lab) as machine:
        ssmagent.install(machine)
        config = lab.config(machine, "ssm", session=SESSION)
        fault = lab.aws.add_fault("RegisterManagedInstance", "hold", client=machine.source_address)
        with machine.spawn(*init_command("--verbose")) as command:
            try:
                lab.aws.wait_for_fault(fault)
                arguments = machine.sh("ps -eww -o args")
            finally:
                lab.aws.remove_fault(fault)
            output = "".join(command.communicate(timeout=600))
        assert command.returncode == 0, output
        assert config.activation
        name = lab.aws.instances(config.activation.id)[0].id
        yield AgentNode(lab, machine, config, {"name": name}, output, arguments)


def agents_files(machine: Machine) -> set[str]:
    folders = "/var/lib/amazon /etc/amazon /root/.aws"
    find = rf"find {folders} -printf '%p %M\n' -type f -exec sha256sum {{}} + 2> /dev/null || true"
    return set(machine.sh(find).splitlines())


def own_grants(lab: Lab, machine: Machine, since: float = 0) -> list[bool]:
    """For each time that SSM gave credentials, whether it was nodegraft that asked."""
    return ["nodegraft" in call.user_agent for call in grants(lab, machine, "ssm", since)]


def wait_until_it_uses(machine: Machine, path: str, profile: str) -> None:
    def same() -> bool:
        return bool(
            process_output(machine)["AccessKeyId"] == ssmagent.shared_key(machine, path, profile)
        )

    wait_for("nodegraft to give the agent's credentials", same)


def wait_until_working(lab: Lab, machine: Machine, name: str) -> None:
    wait_for_lease_renewal(lab, name)
    lab.cluster.wait_until_ready("node", name)
    wait_for("a healthy status", lambda: report_of(machine, "status")["healthy"], 120)


def test_the_agent_and_the_node_are_one_instance(lab: Lab, node: AgentNode) -> None:
    assert ssmagent.registered_as(node.machine) == node.name
    assert api_user(node.machine) == f"system:node:{node.name}"
    assert slots_used(lab, node.config) == 1
    assert ssmagent.unit_state(node.machine) == ON
    wait_until_working(lab, node.machine, node.name)
    assert init(node.machine, "--dry-run") == {"changes": []}
    assert node.machine.traffic.metadata_packets() == 0


def test_the_activation_code_is_shown_nowhere(node: AgentNode) -> None:
    assert node.config.activation
    assert "nodegraft init" in node.arguments
    locations = {
        "arguments": node.arguments,
        "output": node.output,
        "journal": node.machine.run("journalctl", "--all", "--output=export").stdout,
        "the agent's logs": node.machine.sh("cat /var/log/amazon/ssm/*.log"),
    }
    assert [name for name, text in locations.items() if node.config.activation.code in text] == []


def test_the_node_lives_on_the_credentials_that_the_agent_renews(lab: Lab, node: AgentNode) -> None:
    machine = node.machine
    now = time.time()
    wait_past(expiry(machine))
    wait_until_it_uses(machine, ssmagent.CREDENTIALS, "default")
    assert set(own_grants(lab, machine, now)) == {False}
    assert caller_arn(machine, keys_of(process_output(machine))).endswith(f"/{node.name}")
    lab.cluster.run_pod(node.name, image=at.PRIVATE_IMAGE)


def test_a_stopped_agent_is_started_when_credentials_are_needed(lab: Lab, node: AgentNode) -> None:
    machine = node.machine
    machine.run("systemctl", "stop", SSM_AGENT)
    stopped = time.time()
    wait_for("new credentials", lambda: grants(lab, machine, "ssm", stopped), 3 * SESSION)
    wait_past(stopped + SESSION)
    assert ssmagent.unit_state(machine) == ON
    assert set(own_grants(lab, machine, stopped)) == {False}
    wait_until_working(lab, machine, node.name)


def test_a_reboot_that_outlasts_the_credentials_is_survived(lab: Lab, node: AgentNode) -> None:
    node.machine.power_off()
    wait_past(time.time() + SESSION)
    node.machine.boot()
    wait_until_working(lab, node.machine, node.name)
    assert ssmagent.unit_state(node.machine) == ON
    assert slots_used(lab, node.config) == 1


def test_a_refused_activation_is_named_and_leaves_the_agent_alone(
    lab: Lab, machine: Machine
) -> None:
    ssmagent.install(machine)
    role = lab.account.arns.role
    files = agents_files(machine)
    unit = ssmagent.unit_state(machine)
    for activation, reason in (
        (replace(lab.aws.create_activation(role), code="x" * 20), "code"),
        (lab.aws.create_activation(role, expires_in=-1), "expired"),
        (lab.aws.create_activation(role, limit=0), "limit"),
    ):
        lab.config(machine, "ssm", activation=activation)
        message = harmless_refusal(machine)
        assert activation.id in message
        assert reason in diagnosis_of(message).lower()
        assert activation.code not in message
        assert (agents_files(machine), ssmagent.unit_state(machine)) == (files, unit)


def test_an_operators_registration_is_used_and_outlives_the_node(
    lab: Lab, machine: Machine
) -> None:
    path = "/var/shared/credentials"
    profile = "managed"
    ssmagent.install(machine, Profile={"ShareCreds": True, "ShareProfile": profile})
    machine.write(
        f"/etc/systemd/system/{SSM_AGENT}.service.d/share.conf",
        f"[Service]\nEnvironment=AWS_SHARED_CREDENTIALS_FILE={path}\n",
    )
    machine.write(ssmagent.CREDENTIALS, PERSONAL, 0o600)
    assert (
        ssmagent.register(machine, lab.aws.create_activation(lab.account.arns.role)).returncode == 0
    )
    machine.sh(f"systemctl daemon-reload; systemctl enable --now {SSM_AGENT}")
    instance = ssmagent.registered_as(machine)
    vault = machine.read(ssmagent.VAULT)
    config = lab.config(machine, "ssm")

    summary = init(machine)
    assert (summary["name"], summary["status"]) == (instance, "Ready")
    assert slots_used(lab, config) == 0
    wait_until_it_uses(machine, path, profile)

    uninstall(machine, SKIP_CHECKS)
    assert lab.aws.instance(instance).registered
    assert (ssmagent.registered_as(machine), machine.read(ssmagent.VAULT)) == (instance, vault)
    assert ssmagent.unit_state(machine) == ON
    assert ssmagent.shared_key(machine, path, profile).startswith("ASIA")
    assert machine.read(ssmagent.CREDENTIALS) == PERSONAL


def test_uninstall_undoes_a_registration_that_nodegraft_made(lab: Lab, machine: Machine) -> None:
    ssmagent.install(machine)
    config = lab.config(machine, "ssm")
    machine.write(ssmagent.CREDENTIALS, PERSONAL, 0o600)
    first = init(machine)["name"]
    assert ssmagent.registered_as(machine) == first
    assert machine.sh(f"cat {ssmagent.CREDENTIALS}.before-nodegraft.*") == PERSONAL.strip()

    uninstall(machine, SKIP_CHECKS)
    assert not lab.aws.instance(first).registered
    assert not machine.exists(ssmagent.REGISTRATION)
    assert not ssmagent.holds_a_key(machine)
    assert machine.exists(f"/usr/bin/{SSM_AGENT}")

    # The first instance's credentials have not yet expired, and must not be taken for the second's.
    second = init(machine)["name"]
    assert second == ssmagent.registered_as(machine) != first
    assert api_user(machine) == f"system:node:{second}"
    assert slots_used(lab, config) == 2


def test_a_node_keeps_its_own_registration_when_the_agent_comes_later(
    lab: Lab, machine: Machine
) -> None:
    config = lab.config(machine, "ssm", session=10)
    name = init(machine)["name"]
    ssmagent.install(machine)
    files = agents_files(machine)
    unit = ssmagent.unit_state(machine)
    installed = time.time()

    assert init(machine)["name"] == name
    machine.run("systemctl", "restart", "nodegraft")
    wait_past(expiry(machine))
    assert api_user(machine) == f"system:node:{name}"
    assert set(own_grants(lab, machine, installed)) == {True}
    assert slots_used(lab, config) == 1
    assert (agents_files(machine), ssmagent.unit_state(machine)) == (files, unit)


def test_an_agent_that_answers_under_an_instances_id_is_left_alone(
    lab: Lab, machine: Machine
) -> None:
    instance = {"instance": "i-0123456789abcdef0", "role": "owner", "address": machine.address}
    write(machine.traffic.mailbox.instance, json.dumps(instance | {"mac": "", "id": ""}))
    machine.traffic.serve_user_data("none")
    ssmagent.install(machine, Identity={"ConsumptionOrder": ["OnPrem", "EC2"]})
    # This agent may ask the lab's metadata service.
    machine.sh(f"rm /etc/systemd/system/{SSM_AGENT}.service.d/lab.conf; systemctl daemon-reload")
    machine.write(ssmagent.CREDENTIALS, PERSONAL, 0o600)
    machine.run("systemctl", "enable", "--now", SSM_AGENT)
    wait_for("the agent's identity", lambda: machine.exists(ssmagent.RUNTIME_CONFIG))
    run = f"systemctl show --value --property=InvocationID {SSM_AGENT}"
    before = machine.sh(run)

    def assert_left_alone() -> None:
        identity = json.loads(machine.read(ssmagent.RUNTIME_CONFIG))
        assert identity["InstanceId"] == instance["instance"]
        assert not machine.exists(ssmagent.REGISTRATION)
        assert machine.sh(run) == before
        assert machine.read(ssmagent.CREDENTIALS) == PERSONAL

    lab.config(machine, "ssm")
    summary = init(machine)
    assert summary["status"] == "Ready"
    assert set(own_grants(lab, machine)) == {True}
    assert_left_alone()
    uninstall(machine, SKIP_CHECKS)
    assert not lab.aws.instance(summary["name"]).registered
    assert_left_alone()
