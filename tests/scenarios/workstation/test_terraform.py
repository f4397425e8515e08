"""The Terraform modules under real OpenTofu, which runs on a lab machine."""

import json
import re
from typing import Any

import pytest
import yaml

from lab import addresses as at
from lab import hub
from lab.fleet import Fleet
from lab.host import LabError, wait_for
from lab.instance import Lab
from lab.machine import Machine
from lab.nodeconfig import NodeConfig
from lab.product import product_binary
from support.cloud_init import FILE, ready_node, seed
from support.driver import STATE_DIRECTORY, invocations
from support.terraform import HOME, MODULES, binary, equip, tofu
from support.workstation import KEY, SUDOER, Workstation, fingerprint

pytestmark = pytest.mark.full


def apply(machine: Machine, config: NodeConfig, zone: str, **blocks: Any) -> str:
    assert config.activation
    settings = {
        "source": f"{MODULES}/config",
        "cluster": {"name": at.CLUSTER, "region": at.REGION},
        "activation": {"id": config.activation.id, "code": config.activation.code},
        "region": "dc-1",
        "zone": zone,
        "labels": {"version": "1.10"},
        "taints": ["db=yes:PreferNoSchedule"],
    }
    blocks["module"]["config"] = settings
    machine.write(f"{HOME}/main.tf.json", json.dumps(blocks))
    tofu(machine, "init")
    printed = tofu(machine, "apply", "-auto-approve")
    assert config.activation.code not in printed
    return printed


def assert_placed(node: Any, zone: str) -> None:
    labels = node["metadata"]["labels"]
    assert [labels[f"topology.kubernetes.io/{key}"] for key in ("region", "zone")] == ["dc-1", zone]
    assert labels["version"] == "1.10"
    assert "db" in [each["key"] for each in node["spec"]["taints"]]


def test_the_gpu_switch_reaches_the_configuration(machine: Machine) -> None:
    settings = {
        "source": f"{MODULES}/config",
        "cluster": {"name": at.CLUSTER, "region": at.REGION},
        "activation": {"id": "an ID", "code": "a code"},
        "install_nvidia_drivers": True,
    }
    output = {"text": {"value": "${module.config.text}", "sensitive": True}}
    blocks = {"module": {"config": settings}, "output": output}
    equip(machine).write(f"{HOME}/main.tf.json", json.dumps(blocks))
    tofu(machine, "init")
    tofu(machine, "apply", "-auto-approve")
    assert yaml.safe_load(tofu(machine, "output", "-raw", "text"))["spec"]["nvidia"]["install"]


def test_rendered_user_data_joins_a_machine(lab: Lab, machine: Machine) -> None:
    module = {
        "source": f"{MODULES}/user-data",
        "config": "${module.config.text}",
        "binary": binary(),
    }
    output = {"value": "${module.boot.user_data}", "sensitive": True}
    config = lab.config(equip(machine), "ssm")
    apply(machine, config, "no", module={"boot": module}, output={"user_data": output})
    seed(machine, json.loads(tofu(machine, "output", "-json"))["user_data"]["value"])
    with machine.traffic.replace(FILE, product_binary().read_bytes()):
        machine.reboot()
        assert_placed(ready_node(lab, machine), "no")


def test_rendered_user_data_starts_a_hub(lab: Lab, machine: Machine) -> None:
    settings = lab.hub.machine.read(hub.CONFIG_PATH)
    module = {"source": f"{MODULES}/user-data", "config": settings, "binary": binary(), "hub": True}
    output = {"value": "${module.boot.user_data}", "sensitive": True}
    blocks = {"module": {"boot": module}, "output": {"user_data": output}}
    equip(machine).write(f"{HOME}/main.tf.json", json.dumps(blocks))
    tofu(machine, "init")
    tofu(machine, "apply", "-auto-approve")
    machine.write(hub.KUBECONFIG_PATH, lab.hub.machine.read(hub.KUBECONFIG_PATH), 0o600)
    seed(machine, json.loads(tofu(machine, "output", "-json"))["user_data"]["value"])
    with machine.traffic.replace(FILE, product_binary().read_bytes()):
        machine.reboot()
        wait_for("the hub", lambda: f"hub.{machine.name} is up" in machine.journal(hub.UNIT), 120)
    machine.power_off()
    lab.hub.forget(f"hub.{machine.name}")


def test_a_node_over_ssh_is_joined_changed_and_destroyed(lab: Lab, new_machine: Fleet) -> None:
    workstation = Workstation(lab, equip(new_machine()))
    workstation.set_up()
    server = workstation.admit(new_machine())
    config = workstation.config()
    module: dict[str, object] = {
        "source": f"{MODULES}/ssh-node",
        "config": "${module.config.text}",
        "host": f"{SUDOER}@{server.address}",
        "ssh_key": KEY,
    }
    workstation.forget_host_keys()
    with pytest.raises(LabError, match=re.escape(fingerprint(server))):
        apply(workstation.machine, config, "a", module={"node": module})
    assert not server.exists(STATE_DIRECTORY)

    module["accept_new_host_keys"] = True
    assert "Ready" in apply(workstation.machine, config, "a", module={"node": module})
    before = invocations(server)
    node = ready_node(lab, server)
    assert_placed(node, "a")
    apply(workstation.machine, config, "b", module={"node": module})
    assert_placed(ready_node(lab, server), "b")
    assert invocations(server)["kubelet"] == before["kubelet"]

    workstation.forget_host_keys()
    printed = tofu(workstation.machine, "destroy", "-auto-approve")
    assert f"kubectl delete node {node['metadata']['name']}" in printed
    assert not server.exists("/usr/bin/kubelet")


def test_destroy_deletes_only_what_the_last_apply_allowed(machine: Machine) -> None:
    equip(machine).write(f"{HOME}/record", f'#!/bin/sh\necho "$*" >{HOME}/called\n', 0o755)
    module = {
        "source": f"{MODULES}/ssh-node",
        "config": "any",
        "host": "rack-1",
        "nodegraft": f"{HOME}/record",
    }
    for variable, flag in (
        ("accept_new_host_keys", "--accept-new-host-keys"),
        ("delete_emptydir_data", "--delete-emptydir-data"),
        ("delete_unmanaged_pods", "--delete-unmanaged-pods"),
    ):
        for settings in (module, module | {variable: True}):
            machine.write(f"{HOME}/main.tf.json", json.dumps({"module": {"node": settings}}))
            tofu(machine, "init")
            tofu(machine, "apply", "-auto-approve")
            assert machine.read(f"{HOME}/called") == "add -c - --host=rack-1\n"
        tofu(machine, "destroy", "-auto-approve")
        assert machine.read(f"{HOME}/called") == f"remove --drain --host=rack-1 {flag}\n"
