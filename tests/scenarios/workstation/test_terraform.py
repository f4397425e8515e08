"""The Terraform modules under real OpenTofu, which runs on a lab machine."""

import base64
import gzip
import hashlib
import json
import re
import shutil
from pathlib import Path
from typing import Any

import pytest
import yaml

from lab import addresses as at
from lab import hub
from lab.fleet import Fleet
from lab.host import CACHE, TESTS, LabError, run, wait_for
from lab.instance import Lab
from lab.machine import USER, Machine
from lab.nodeconfig import NodeConfig
from lab.product import product_binary
from lab.vpc import plan
from support.cloud_init import FILE, URL, ready_node, seed
from support.driver import STATE_DIRECTORY, invocations
from support.workstation import KEY, SUDOER, Workstation, fingerprint

pytestmark = pytest.mark.full

HOME = f"/home/{USER}"
MODULES = "./checkout/packaging/terraform"
PROVIDER = CACHE / "env/terraform-provider-aws"

MOCKED = """
mock_provider "aws" {
  mock_data "aws_eks_cluster" {
    defaults = {
      arn        = "arn:aws:eks:us-west-2:111122223333:cluster/prod"
      vpc_config = [{
        vpc_id = "vpc-1", cluster_security_group_id = "sg-1", endpoint_private_access = true,
        endpoint_public_access = false, public_access_cidrs = [], subnet_ids = [],
        security_group_ids = []
      }]
    }
  }
  mock_data "aws_vpc" {
    defaults = {
      cidr_block_associations = [{ association_id = "a", cidr_block = "10.0.0.0/16", state = "" }]
    }
  }
  mock_resource "aws_iam_role" { defaults = { arn = "arn:aws:iam::111122223333:role/a" } }
  mock_resource "aws_eip" { defaults = { public_ip = "192.0.2.1" } }
}
run "apply" {}
"""


def binary() -> dict[str, str]:
    return {"url": URL, "sha256": hashlib.sha256(product_binary().read_bytes()).hexdigest()}


def bring(machine: Machine, source: Path, target: str) -> None:
    copy = shutil.copytree if source.is_dir() else shutil.copy
    copy(source, machine.root / target.lstrip("/"))


def equip(machine: Machine) -> Machine:
    bring(machine, CACHE / "env/opentofu/bin/tofu", "/usr/local/bin/tofu")
    for part in ("packaging", "cloud-init", "systemd"):
        bring(machine, TESTS.parent / part, f"{HOME}/checkout/{part}")
    machine.run("chown", "-R", USER, HOME)
    return machine


def tofu(machine: Machine, *arguments: str) -> str:
    return machine.run("tofu", *arguments, "-no-color", user=USER).stdout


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


@pytest.mark.skipif(not PROVIDER.exists(), reason="`tests/bin/setup --full` installs the provider")
def test_the_aws_side_fits_the_provider_and_configures_two_hubs(machine: Machine) -> None:
    (plugin,) = (
        each
        for each in PROVIDER.rglob("terraform-provider-aws*")
        if each.stat().st_size > 1e8 and not each.is_symlink()
    )
    architecture = run("dpkg", "--print-architecture").strip()
    mirror = f"/var/providers/registry.opentofu.org/hashicorp/aws/6.10.0/linux_{architecture}"
    equip(machine).run("mkdir", "-p", mirror)
    bring(machine, plugin, f"{mirror}/terraform-provider-aws_v6.10.0")
    there = f"-chdir={MODULES}/aws"
    machine.write(f"{HOME}/{MODULES}/aws/mocked.tftest.hcl", MOCKED)
    tofu(machine, there, "init", "-plugin-dir=/var/providers")

    def resources(**variables: object) -> dict[str, Any]:
        text = json.dumps({"cluster_name": "prod", **variables})
        machine.write(f"{HOME}/{MODULES}/aws/terraform.tfvars.json", text)
        events = map(json.loads, tofu(machine, there, "test", "-json", "-verbose").splitlines())
        (state,) = (each["test_state"] for each in events if "test_state" in each)
        return {
            each["address"]: each["values"] for each in state["values"]["root_module"]["resources"]
        }

    by_certificate = resources(ca_certificate="a CA")
    assert by_certificate["aws_rolesanywhere_profile.nodes[0]"]["accept_role_session_name"]
    assert "x509Subject/CN" in by_certificate["aws_iam_role.node"]["assume_role_policy"]
    assert not [each for each in by_certificate if "hub" in each or "activation" in each]

    hubs = {"binary": binary(), "ami": "ami-1", "subnet_ids": ["subnet-1", "subnet-2"]}
    ranges = {"node_cidr": "10.200.0.0/20", "pod_cidr": "10.208.0.0/12"}
    made = resources(hubs=hubs | ranges | {"route_table_ids": list(plan.TABLES)})
    assert "aws_ssm_activation.nodes[0]" in made
    statements = json.loads(made["aws_iam_role_policy.hub[0]"]["policy"])["Statement"]
    assert {action for each in statements for action in each["Action"]} == set(plan.HUB_ACTIONS)
    for number in (0, 1):
        assert made[f"aws_network_interface.hub[{number}]"]["subnet_id"] == f"subnet-{number + 1}"
        first = yaml.safe_load(made[f"aws_instance.hub[{number}]"]["user_data"])["write_files"][0]
        text = gzip.decompress(base64.b64decode(first["content"])).decode()
        assert "hub's" in machine.run("nodegraft", "config", "check", "-c", "-", stdin=text).stdout
