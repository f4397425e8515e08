"""nodeadm's `--skip` names and variables, each against what it lets through."""

import json
import secrets

import pytest

from lab import addresses as at
from lab.instance import Lab
from lab.machine import Machine
from lab.nodeconfig import CONFIG_PATH
from support.assertions import harmless_refusal, remote_node_network
from support.driver import SAVED_FLAGS, init, init_command, invocations, refusal
from support.upgrade import NEW, NEW_LINE, OLD_LINE

KUBELET_CONFIG = "/etc/kubernetes/kubelet/config.json"
RECORDING_PROVIDER = """#!/bin/sh
env > /run/provider-environment
exec /etc/eks/image-credential-provider/ecr-credential-provider
"""


@pytest.mark.preinstalled
@pytest.mark.full
def test_a_join_in_two_halves_keeps_an_edit_between_them(lab: Lab, machine: Machine) -> None:
    lab.config(machine, "ssm")
    first = machine.run(*init_command("-d", "-s", "run,cni-validation", "--skip", "nope"))
    assert [line for line in first.stderr.splitlines() if "--skip" in line] == [
        'warning: ignoring --skip "nope", which is no step of init'
    ]
    assert (invocations(machine)["kubelet"], invocations(machine)["nodegraft"]) == ("", "")

    settings = json.loads(machine.read(KUBELET_CONFIG))
    machine.write(KUBELET_CONFIG, json.dumps({**settings, "maxPods": 37}))
    name = init(machine, "--skip", "config")["name"]
    assert settings["providerID"].endswith(name)
    assert lab.cluster.find("node", name)["status"]["capacity"]["pods"] == "37"
    assert init(machine, "--dry-run", config=None) == {"changes": []}
    plan = init(machine, "--dry-run", "--reset-flags")
    assert KUBELET_CONFIG in [each["name"] for each in plan["changes"]]


@pytest.mark.full
def test_a_skipped_check_stays_skipped(lab: Lab, machine: Machine) -> None:
    lab.config(machine, "iam-ra")
    machine.run("nodegraft", "install", OLD_LINE, "--timeout", "1h23s")
    with remote_node_network(lab, "192.0.2.0/24"):
        assert "remote node networks" in harmless_refusal(machine)
        sts = f"sts.{at.REGION}.amazonaws.com"
        with machine.traffic.break_name(sts, "refuse"):
            assert sts in harmless_refusal(machine, "-s", "node-ip-validation")
            joined = init(machine, "-s", "node-ip-validation,aws-auth-validation")
        assert joined["status"] == "Ready"
        machine.run("nodegraft", "repair")
        machine.run("nodegraft", "upgrade", NEW_LINE, "-c", f"file://{CONFIG_PATH}")
    assert "node-ip" in machine.read(SAVED_FLAGS)
    assert machine.sh("kubelet --version").endswith(NEW)


@pytest.mark.full
def test_a_node_can_be_set_up_before_its_access_entry(lab: Lab, machine: Machine) -> None:
    role = lab.aws.put_role(f"early-{secrets.token_hex(4)}")
    lab.config(machine, "iam-ra", role=role)
    flags = ("--skip", "k8s-authentication-validation", "--label", "set=early")
    assert "nodegraft install" in harmless_refusal(machine, *flags)
    machine.run("nodegraft", "install", NEW_LINE)
    assert init(machine, *flags)["status"] == "Joining"
    assert not lab.cluster.find("node", machine.name)

    lab.aws.add_access_entry(at.CLUSTER, role)
    try:
        lab.cluster.wait_until_ready("node", machine.name)
    finally:
        lab.aws.remove_access_entry(at.CLUSTER, role)
    assert lab.cluster.find("node", machine.name)["metadata"]["labels"]["set"] == "early"


@pytest.mark.full
def test_another_binary_can_log_in_to_ecr(lab: Lab, machine: Machine) -> None:
    lab.config(machine, "ssm")
    variable = {"ECR_CREDENTIAL_PROVIDER_BIN_PATH": "/opt/own/login"}
    assert "is not a file" in refusal(machine, "init", "-c", CONFIG_PATH, env=variable)
    machine.write("/opt/own/login", RECORDING_PROVIDER, 0o755)
    name = json.loads(machine.run(*init_command("-o", "json"), env=variable).stdout)["name"]
    lab.cluster.run_pod(name, image=at.PRIVATE_IMAGE)
    assert "AWS_CONFIG_FILE=/etc/aws/hybrid/config" in machine.read("/run/provider-environment")
    assert "nodegraft credentials" in machine.read("/etc/aws/hybrid/config")
