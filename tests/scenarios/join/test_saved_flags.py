"""What a later `init` or an edit keeps: flags, the labels that pods require, and no spent code."""

import json
import re
from collections.abc import Iterator

import pytest

from lab.host import CLUSTER_VERSION
from lab.instance import Lab
from lab.machine import Machine
from support.assertions import assert_unchanged, booted_machine
from support.driver import SAVED_CONFIG, SAVED_FLAGS, STATE_DIRECTORY, init, refusal, repair_paused
from support.joined import JoinedNode, spec
from support.node import ManagedNode, outage, words
from support.upgrade import NEW_LINE, deployment, failed_upgrade

ZONE = "topology.kubernetes.io/zone"
FLAGS = ("--zone=rack-a", "--label=environment=production")


@pytest.fixture(scope="module")
def shared(lab: Lab) -> Iterator[JoinedNode]:
    with booted_machine(lab, CLUSTER_VERSION) as machine:
        config = lab.config(machine, "ssm")
        machine.write(SAVED_CONFIG, f"{config.text}# The owner's own copy.\n", 0o600)
        yield JoinedNode(lab, machine, config, init(machine, *FLAGS))


@pytest.fixture
def node(shared: JoinedNode) -> JoinedNode:
    shared.edit()
    init(shared.machine, "--reset-flags", *FLAGS)
    return shared


def service_of(node: JoinedNode) -> ManagedNode:
    return ManagedNode(node.lab, node.machine, node.name, node.config)


def ours(node: JoinedNode) -> tuple[str | None, str | None]:
    labels = node.labels()
    return labels.get(ZONE), labels.get("environment")


def files_with_the_code(node: JoinedNode) -> list[str]:
    assert node.config.activation
    search = ("grep", "-rlFf-", "/etc", STATE_DIRECTORY, "/run/nodegraft", "--exclude-dir=cache")
    return node.machine.run(*search, stdin=node.config.activation.code, check=False).stdout.split()


def test_a_spent_code_is_nowhere_on_the_node(shared: JoinedNode) -> None:
    assert SAVED_CONFIG in shared.machine.read(f"{STATE_DIRECTORY}/originals/index")
    assert files_with_the_code(shared) == []
    assert "-c FILE" in refusal(shared.machine, "init", "--new-identity")

    service = service_of(shared)
    service.edit(node={"labels": {"edited": "yes"}})
    service.wait("the edit", lambda: "edited" in shared.labels())
    service.wait_for_reconcile()
    assert files_with_the_code(shared) == []
    assert service.status()["healthy"]


def test_flags_last_until_they_are_taken_away(node: JoinedNode) -> None:
    machine = node.machine
    service = service_of(node)
    assert "rack-a" not in machine.read(SAVED_CONFIG)
    assert init(machine, "--dry-run") == {"changes": []}

    service.edit(node={"labels": {"edited": "again"}})
    service.wait("the edit", lambda: node.labels().get("edited") == "again")
    machine.run("rm", SAVED_FLAGS)
    service.wait_until(f"test -s {SAVED_FLAGS}")
    assert ours(node) == ("rack-a", "production")

    node.edit(node={"zone": "rack-b"})
    init(machine)
    assert ours(node) == ("rack-b", "production")
    init(machine, "--label=environment-", "--label=tier=1")
    assert ours(node) == ("rack-b", None)
    init(machine, "--reset-flags")
    assert "tier" not in node.labels()
    assert not machine.exists(SAVED_FLAGS)


@pytest.mark.full
def test_a_label_that_a_pod_requires_stays_until_the_pod_has_gone(node: JoinedNode) -> None:
    machine = node.machine
    service = service_of(node)
    elsewhere = {"node": {"zone": "rack-b"}}
    with deployment(node, nodeSelector={"kubernetes.io/hostname": node.name, ZONE: "rack-a"}) as db:
        [pod] = containers = db.wait_for_pod()
        machine.write("/root/moved.yaml", node.config.text + spec(**elsewhere), 0o600)
        with assert_unchanged(machine):
            for message in (
                refusal(machine, "init", "--reset-flags"),
                refusal(machine, "init", f"--label={ZONE}-", "--dry-run"),
                refusal(machine, "init", "-c", "/root/moved.yaml"),
                failed_upgrade(machine, NEW_LINE, "-c", "/root/moved.yaml", "-s", "pod-validation"),
            ):
                assert all(word in message for word in ("needs a drain", ZONE, pod)), message
        init(machine, "--label=environment-")

        service.edit(**elsewhere)
        service.wait_for_condition("False", "NeedsAttention", pod)
        assert "needs a drain" in words(service.status()["problems"])
        assert ours(node) == ("rack-a", None)
        assert db.wait_for_pod() == containers
    assert service.repair()["healthy"]
    assert ours(node) == ("rack-b", None)


@pytest.mark.full
def test_no_label_changes_while_nobody_can_say_what_requires_it(lab: Lab, node: JoinedNode) -> None:
    service = service_of(node)
    with outage(lab, "api"):
        service.edit(node={"zone": "rack-b"})
        service.wait_for_reconcile()
        assert "whether pods require" in words(service.status()["problems"])
        assert "rack-b" not in node.machine.read("/etc/eks/kubelet/registration")
    service.wait("the edit", lambda: ours(node) == ("rack-b", "production"))


@pytest.mark.full
def test_a_taint_is_drift_until_the_node_has_had_it(lab: Lab, node: JoinedNode) -> None:
    machine = node.machine
    service = service_of(node)
    flags = ("--taint=warmup=1:NoSchedule", "--taint=node.cilium.io/agent-not-ready:NoExecute")
    assert "warmup" in json.dumps(init(machine, "--dry-run", *flags))
    for arguments in (flags, ()):
        command = re.search(r"`kubectl (taint .*)`", refusal(machine, "init", *arguments))
        assert command
        assert "cilium" not in command[1]
    [drift] = service.status()["drift"]
    assert (drift["kind"], drift["name"]) == ("taint", "warmup=1:NoSchedule")
    service.wait_for_condition("False", "Drift", "kubectl taint")

    # As a controller would, before any reconcile has seen it.
    assert command
    lab.kubectl(*command[1].split())
    lab.kubectl("taint", "node", node.name, "warmup-")
    service.wait_for_condition("True", "Healthy")
    assert init(machine)["status"] == "Ready"


@pytest.mark.full
def test_a_join_by_the_daemon_erases_the_code_and_keeps_the_comments(
    lab: Lab, machine: Machine
) -> None:
    config = lab.config(machine, "ssm")
    machine.run("nodegraft", "install", NEW_LINE)
    machine.write(SAVED_CONFIG, f"# Rack 4.\n{config.text}", 0o600)
    machine.run("systemctl", "start", "nodegraft")
    service = ManagedNode(lab, machine, "", config)
    service.wait_until_healthy()
    assert files_with_the_code(JoinedNode(lab, machine, config, {})) == []
    assert machine.read(SAVED_CONFIG).startswith("# Rack 4.\n")


@pytest.mark.full
def test_many_labels_reach_the_node_in_one_request(lab: Lab, node: JoinedNode) -> None:
    def patches() -> int:
        page = lab.kubectl("get", "--raw=/metrics").stdout
        counter = (
            r'^apiserver_request_total.*resource="nodes".*subresource="",verb="PATCH".* (\d+)$'
        )
        return sum(map(int, re.findall(counter, page, re.MULTILINE)))

    many = {f"example.com/key-{number}": "v" for number in range(200)}
    node.edit(node={"labels": many})
    before = patches()
    init(node.machine)
    # Other nodes of the lab may be patched meanwhile.
    assert 1 <= patches() - before < 20
    assert many.items() <= node.labels().items()


@pytest.mark.full
def test_settings_that_kubelet_refuses_are_rolled_back(node: JoinedNode) -> None:
    machine = node.machine
    saved = machine.read(SAVED_CONFIG), machine.read(SAVED_FLAGS)
    node.edit(kubelet={"config": {"imageGCHighThresholdPercent": 150}})
    with repair_paused(machine):
        message = refusal(machine, "init", "-c", node.config.path, "--label=environment=test")
        assert "were rolled back" in message
        assert "imageGCHighThresholdPercent" in message
        machine.run("curl", "-fs", "127.0.0.1:10248/healthz")
    assert (machine.read(SAVED_CONFIG), machine.read(SAVED_FLAGS)) == saved
    service_of(node).wait_until_healthy()
    assert ours(node) == ("rack-a", "production")
