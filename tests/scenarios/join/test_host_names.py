"""A Node says which machine it is, and commands take its host name."""

import json
from typing import Any

import pytest

from lab.fleet import Fleet
from lab.host import CLUSTER_VERSION, wait_for
from lab.instance import Lab
from lab.machine import Machine
from support.assertions import diagnosis_of
from support.driver import invocations, refusal
from support.joined import PROVIDERS, join
from support.overlay_cluster import join_overlay

HOSTNAME = "nodegraft.io/hostname"
ADMIN = "--kubeconfig=/root/admin"
TIMEOUT = 90


def metadata(lab: Lab, name: str) -> Any:
    return lab.cluster.find("node", name)["metadata"]


def rename(lab: Lab, machine: Machine, node: str, hostname: str) -> None:
    machine.run("hostname", hostname)
    wait_for(
        "the new host name",
        lambda: metadata(lab, node)["annotations"][HOSTNAME] == hostname,
        TIMEOUT,
    )


@pytest.mark.preinstalled
def test_a_node_says_which_machine_it_is_and_keeps_saying_it(lab: Lab, machine: Machine) -> None:
    node = join_overlay(lab, machine, "ssm")
    said = metadata(lab, node.name)
    assert said["labels"][HOSTNAME] == machine.name
    assert said["annotations"]["nodegraft.io/lan-address"] == machine.address
    version = machine.run("nodegraft", "--version").stdout.split()
    assert said["annotations"]["nodegraft.io/agent-version"] in version

    kubelet = invocations(machine)["kubelet"]
    lab.kubectl("label", "node", node.name, f"{HOSTNAME}-")
    wait_for("the label", lambda: metadata(lab, node.name)["labels"].get(HOSTNAME), TIMEOUT)
    assert invocations(machine)["kubelet"] == kubelet


@pytest.mark.full
def test_the_label_follows_a_rename_once_no_pod_requires_it(lab: Lab, machine: Machine) -> None:
    node = join(lab, machine, "ssm")
    pod = lab.cluster.find("pod", node.run_pod())
    name = f"{pod['metadata']['name']}-bound"
    spec = pod["spec"] | {"nodeSelector": {HOSTNAME: machine.name}}
    lab.cluster.apply(pod | {"metadata": {"name": name}, "spec": spec})
    lab.kubectl("wait", "pod", name, "--for=condition=Ready")

    longest = f"Web-01.{'a' * 55}.b"
    rename(lab, machine, node.name, longest)
    assert node.labels()[HOSTNAME] == machine.name

    lab.kubectl("delete", "pod", name, "--force")
    wait_for("the new label", lambda: node.labels()[HOSTNAME] == longest[:62], TIMEOUT)


@pytest.mark.full
def test_a_host_name_serves_only_if_it_is_unique_and_no_nodes_name(
    lab: Lab, new_machine: Fleet
) -> None:
    first, second = (join(lab, new_machine(), provider) for provider in PROVIDERS)
    desk = second.machine
    desk.write("/root/admin", lab.cluster.kubeconfig_for("operator", "system:masters"), 0o600)

    def upgraded(name: str) -> list[str]:
        command = ("upgrade", CLUSTER_VERSION, f"--node={name}", ADMIN, "--dry-run", "-o", "json")
        report = json.loads(desk.run("nodegraft", *command).stdout)
        return [each["name"] for each in report["nodes"]]

    lab.kubectl("wait", "node", first.name, second.name, "--for=condition=NodegraftHealthy")
    assert upgraded(first.machine.name) == [first.name]

    rename(lab, first.machine, first.name, second.name)
    assert upgraded(second.name) == [second.name]

    rename(lab, desk, second.name, "twin")
    rename(lab, first.machine, first.name, "Twin.example.com")
    message = diagnosis_of(refusal(desk, "remove", "--node=twin", ADMIN))
    for node in (first, second):
        assert f"{node.name} at {node.machine.address}" in message
        assert node.node()
