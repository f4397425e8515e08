"""Nodes, and a workstation that reaches them only through the cluster."""

import json
import secrets
import subprocess
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from lab.fleet import Fleet
from lab.host import wait_for
from lab.instance import Lab
from lab.machine import USER, Machine
from support.joined import JoinedNode
from support.upgrade import NEW_LINE, TIMEOUT, upgrade_command

REQUEST, ANSWER = "nodegraft.io/upgrade-to", "nodegraft.io/upgrade-status"


@dataclass(frozen=True)
class Estate:
    workstation: Machine
    nodes: list[JoinedNode]
    """In the order of their names."""
    selector: str

    def command(self, *flags: str, selector: str | None = None) -> list[str]:
        return upgrade_command(NEW_LINE, "--selector", selector or self.selector, *flags)

    def run(self, selector: str | None = None, *flags: str) -> Any:
        command = self.command(*flags, selector=selector)
        return self.workstation.run(*command, user=USER, check=False, timeout=3 * TIMEOUT)

    def nodegraft(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        command = ("nodegraft", *arguments, "-o", "json")
        return self.workstation.run(*command, user=USER, check=False, timeout=3 * TIMEOUT)

    def rows(self, *arguments: str) -> list[Any]:
        """Of `nodegraft nodes`."""
        result = self.nodegraft("nodes", *arguments)
        assert result.returncode == 0, result.stderr
        return list(json.loads(result.stdout)["nodes"])

    def wait_for_row(self, node: str, **fields: object) -> Any:
        def matching() -> list[Any]:
            return [row for row in self.rows(node) if fields.items() <= row.items()]

        return wait_for(f"{node} to have {fields}", matching, TIMEOUT)[0]


def equip(lab: Lab, workstation: Machine, cleanup: ExitStack) -> None:
    """Give the unprivileged user a kubeconfig with the documented RBAC permissions and no more."""
    name = workstation.name
    lab.kubectl("create", "clusterrole", name, "--verb=get,list,patch", "--resource=nodes")
    lab.kubectl("create", "clusterrolebinding", name, f"--clusterrole={name}", f"--user={name}")
    cleanup.callback(lab.kubectl, "delete", "clusterrole,clusterrolebinding", name)
    save = "mkdir .kube && cat >.kube/config"
    workstation.run(
        "sh", "-c", save, user=USER, stdin=lab.cluster.kubeconfig_for(name, "operators")
    )


def estate_of(fleet: Fleet, nodes: list[JoinedNode]) -> Estate:
    lab = fleet.lab
    label = f"wave={secrets.token_hex(4)}"
    workstation = fleet(nat="easy")
    equip(lab, workstation, fleet.cleanup)
    lab.kubectl("label", "nodes", *(node.name for node in nodes), label)
    reported = ("--for=condition=NodegraftHealthy", f"--timeout={TIMEOUT}s")
    lab.kubectl("wait", "nodes", f"--selector={label}", *reported)
    return Estate(workstation, sorted(nodes, key=lambda node: node.name), label)


def annotations(node: JoinedNode) -> dict[str, str]:
    return dict(node.node()["metadata"].get("annotations", {}))


def results(stdout: str) -> list[tuple[str, str]]:
    return [(row["name"], row["result"]) for row in json.loads(stdout)["nodes"]]


def only(node: JoinedNode) -> str:
    return f"kubernetes.io/hostname={node.name}"
