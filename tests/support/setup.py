"""An administrator who prepares a bare lab's cluster from a laptop."""

import json
import subprocess
from dataclasses import dataclass
from typing import Any

from fake_aws.control import Stack
from lab import addresses as at
from lab import workstation
from lab.host import CLUSTER_VERSION, TESTS
from lab.machine import Machine
from lab.network import Nat
from lab.vpc.bare import BareLab
from support.overlay_cluster import OverlayNode

STACK = f"nodegraft-{at.CLUSTER}"
SETUP = ("nodegraft", "setup", "--cluster", at.CLUSTER)
READS = ("Describe", "Get", "List", "Simulate", "TokenReview")


def least_policy() -> Any:
    """The manual's, with the lab's name for its cluster."""
    text = (TESTS.parent / "docs/iam-policy.json").read_text()
    return json.loads(text.replace("prod", at.CLUSTER))


def account_state(lab: BareLab) -> dict[str, object]:
    """All that `setup --remove` must put back."""
    cluster = lab.aws.cluster(at.CLUSTER)
    network = lab.aws.network()
    crds = (lab.cluster.find("crd") or {}).get("items", [])
    return {
        "cluster": {key: cluster[key] for key in ("remote_node_cidrs", "remote_pod_cidrs")},
        "access": {name: entry["policies"] for name, entry in cluster["access"].items()},
        "routes": {each.id: each.routes for each in network.route_tables},
        "groups": {each.id: set(each.ingress) for each in network.security_groups},
        "interfaces": [each.id for each in network.interfaces],
        "instances": network.instances,
        "addresses": lab.aws.addresses(),
        "roles": lab.aws.roles(),
        "buckets": lab.aws.buckets(),
        "activations": [each.id for each in lab.aws.activations() if not each.deleted],
        "crds": [each["spec"] for each in crds if "deletionTimestamp" not in each["metadata"]],
        "stack": lab.aws.stack(STACK),
    }


@dataclass(frozen=True)
class Laptop:
    lab: BareLab
    machine: Machine
    site: str

    @staticmethod
    def at_site(lab: BareLab, site: str, nat: Nat = "easy") -> "Laptop":
        """It has the administrator's AWS profile, and no kubeconfig."""
        machine = lab.new_machine(f"laptop-{site}", site=site, nat=nat, workstation=True)
        machine.run("rm", workstation.KUBECONFIG)
        return Laptop(lab, machine, site)

    def assume_role(self, name: str, policy: Any) -> str:
        """The role has a path, as those of IAM Identity Center do. Returns its ARN."""
        arn = self.lab.aws.put_role(f"team/{name}", policies=[policy])
        workstation.use_aws_keys(self.machine, self.lab.aws.role_credentials(arn, "person"))
        return arn

    def setup(self, *flags: str, check: bool = True) -> subprocess.CompletedProcess[str]:
        return self.machine.run(*SETUP, *flags, check=check, timeout=900)

    def refusal(self, *flags: str) -> str:
        """The error of a run that may not change anything, whether or not it shows a plan first."""
        before = len(self.changes())
        result = self.setup(*flags, check=False)
        assert result.returncode == 1, result.stdout + result.stderr
        assert self.changes()[before:] == []
        return result.stderr[result.stderr.index("error: ") :]

    def changes(self) -> list[str]:
        """Its calls to AWS so far that are no reads."""
        calls = self.lab.aws.calls(client=self.machine.source_address)
        own = (each for each in calls if not each.principal.startswith("mi-"))
        names = [each.operation for each in own if "nodegraft-" not in each.principal]
        return [each for each in names if not each.startswith(READS)]

    def hub_reports(self) -> Any:
        command = ("nodegraft", "hub", "check", "--cluster", at.CLUSTER, "-o", "json")
        return json.loads(self.machine.run(*command).stdout)["hubs"]

    def stack(self) -> Stack:
        stack = self.lab.aws.stack(STACK)
        assert stack
        return stack

    def add(self, name: str, *flags: str) -> OverlayNode:
        """Boot a machine at this site, and join it."""
        machine = self.lab.new_machine(name, site=self.site, preinstalled=CLUSTER_VERSION)
        command = ("nodegraft", "add", "--cluster", at.CLUSTER, "--host", name, "-o", "json")
        (host,) = json.loads(self.machine.run(*command, *flags).stdout)["hosts"]
        return OverlayNode(self.lab, machine, host["name"])

    def remove(self, node: OverlayNode) -> None:
        flags = ("--cluster", at.CLUSTER, "--drain", "--delete-unmanaged-pods")
        self.machine.run("nodegraft", "remove", "--host", node.machine.name, *flags)
