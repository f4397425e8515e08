"""What a real node does in its turn, and for `reboot`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytest

from lab.host import ARCH, wait_for
from lab.instance import Lab
from lab.machine import Machine
from support.builds import publish_build, publish_packages
from support.groups import Group, node_group
from support.joined import JoinedNode, join
from support.upgrade import TIMEOUT, deployment, is_cordoned, running_pods, wait_until_healthy

pytestmark = pytest.mark.preinstalled


@pytest.fixture
def node(lab: Lab, machine: Machine) -> JoinedNode:
    return join(lab, machine)


@contextmanager
def group_of(node: JoinedNode, **spec: Any) -> Iterator[Group]:
    selector = {"matchLabels": {"kubernetes.io/hostname": node.name}}
    with node_group(node.lab.cluster, node.machine.name, nodeSelector=selector, **spec) as group:
        yield group


def need_reboot(node: JoinedNode) -> None:
    node.machine.sh("touch /run/reboot-required; nodegraft repair")


def test_a_node_takes_its_groups_agent_and_settings_and_reboots(node: JoinedNode) -> None:
    build = publish_build(node.lab)
    need_reboot(node)
    with group_of(
        node,
        agent={ARCH: {"url": build.url, "sha256": build.sha256}},
        config={"node": {"labels": {"tier": "edge"}}, "kubelet": {"config": {"maxPods": 77}}},
        reboot="IfNeeded",
    ) as group:
        group.wait_until_ready(2 * TIMEOUT)

    assert node.machine.reboots == 1
    assert node.machine.sh("/usr/bin/nodegraft --version") == f"nodegraft {build.version}"
    assert node.labels()["tier"] == "edge"
    assert node.kubelet_settings()["maxPods"] == 77
    assert not is_cordoned(node)


@pytest.mark.full
def test_settings_outlast_their_group_and_init_but_not_an_opt_out(node: JoinedNode) -> None:
    def kubelets_run() -> str:
        return node.machine.sh("systemctl show --value --property=InvocationID kubelet")

    before = kubelets_run()
    with group_of(node, config={"node": {"labels": {"tier": "edge"}}}) as group:
        group.wait_until_ready(TIMEOUT)
    assert kubelets_run() == before

    again = node.machine.run("nodegraft", "init", "-c", node.config.path)
    assert "keeping the settings of the NodeGroup" in again.stderr
    assert node.labels()["tier"] == "edge"

    node.edit(management="local")
    node.machine.run("nodegraft", "init", "-c", node.config.path)
    assert "tier" not in node.labels()


@pytest.mark.full
def test_a_setting_that_only_the_self_test_finds_fault_with_is_rolled_back(
    node: JoinedNode,
) -> None:
    node.machine.write("/etc/loopback.conf", "nameserver 127.0.0.1\n")
    with group_of(node, config={"kubelet": {"config": {"resolvConf": "/etc/loopback.conf"}}}) as it:
        [failure] = it.wait_for_reason("NodeFailed", 2 * TIMEOUT)["failures"]
    assert "the self-test fails" in failure["message"]
    assert node.kubelet_settings()["resolvConf"] != "/etc/loopback.conf"
    wait_until_healthy(node.machine)


@pytest.mark.full
def test_a_protected_pod_holds_a_reboot_until_a_grace_period_ends(node: JoinedNode) -> None:
    with deployment(node) as workload:
        [pod] = workload.wait_for_pod()
        workload.protect()
        node.lab.kubectl("annotate", "pod", pod, "karpenter.sh/do-not-disrupt=true")
        need_reboot(node)
        with group_of(node, reboot="IfNeeded") as group:
            status = group.wait_for_reason("Blocked", TIMEOUT)
            assert f"do-not-disrupt: default/{pod}" in json.dumps(status)
            assert pod in running_pods(node)
            assert not is_cordoned(node)

            group.edit(terminationGracePeriod="10s")
            group.wait_until_ready(2 * TIMEOUT)
        assert node.machine.reboots == 1
        assert pod not in workload.wait_for_pod()


@pytest.mark.full
def test_a_package_is_upgraded_and_comes_back_after_a_power_cut(lab: Lab, machine: Machine) -> None:
    def installed() -> list[str]:
        package = machine.sh("dpkg-query --show --showformat='${Version}' nodegraft")
        return [package.partition("-")[0], machine.sh("nodegraft --version").split()[1]]

    packages = publish_packages(lab)
    packages.install(machine, packages.older)
    node = join(lab, machine)
    with group_of(node, agent={"version": packages.newer}) as group:
        wait_for("the new package", lambda: installed() == [packages.newer] * 2, TIMEOUT)
        machine.sh("systemctl kill --signal=STOP nodegraft-agent-upgrade")
        assert machine.exists("/usr/bin/nodegraft.previous")
        machine.reboot()
        [failure] = group.wait_for_reason("NodeFailed", 2 * TIMEOUT)["failures"]
        assert "rolled back" in failure["message"]
        assert installed() == [packages.older] * 2

        group.edit(skipNodes=["none"])
        group.wait_until_ready(2 * TIMEOUT)
    assert installed() == [packages.newer] * 2
    assert wait_until_healthy(machine)["drift"] == []


@pytest.mark.full
def test_reboot_drains_first_and_uncordons_afterwards(node: JoinedNode) -> None:
    machine = node.machine
    assert "needs no reboot" in machine.run("nodegraft", "reboot", "--if-needed").stdout
    with deployment(node) as workload:
        [pod] = workload.wait_for_pod()
        assert pod in machine.run("nodegraft", "reboot", "--dry-run").stdout
        machine.run("nodegraft", "reboot", check=False)
        machine.wait_for_reboots(1)
        assert pod not in workload.wait_for_pod()
    wait_until_healthy(machine)
    assert machine.reboots == 1
