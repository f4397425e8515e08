"""A machine that has joined, seen from both sides: its own and the cluster's."""

import json
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import yaml

from lab.host import CLUSTER_VERSION
from lab.instance import Lab
from lab.machine import Machine
from lab.nodeconfig import NodeConfig, Provider
from support.assertions import booted_machine
from support.driver import init

PROVIDERS: tuple[Provider, ...] = ("ssm", "iam-ra")


def spec(**blocks: object) -> str:
    """Lines to append to the lab's configuration, which ends inside `spec`."""
    return textwrap.indent(yaml.safe_dump(blocks), "  ") if blocks else ""


def slots_used(lab: Lab, config: NodeConfig) -> int:
    assert config.activation
    return lab.aws.activation(config.activation.id).registrations


@dataclass(frozen=True)
class JoinedNode:
    lab: Lab
    machine: Machine
    config: NodeConfig
    """Without the blocks that `join` and `edit` add."""
    summary: dict[str, Any]

    @property
    def name(self) -> str:
        return str(self.summary["name"])

    def node(self) -> Any:
        return self.lab.cluster.find("node", self.name)

    def labels(self) -> dict[str, str]:
        return dict(self.node()["metadata"]["labels"])

    def kubelet_settings(self) -> Any:
        """What the running kubelet says that it uses."""
        self.lab.cluster.wait_until_serving(self.name)
        answer = self.lab.kubectl("get", f"--raw=/api/v1/nodes/{self.name}/proxy/configz")
        return json.loads(answer.stdout)["kubeletconfig"]

    def kubelet_arguments(self) -> list[str]:
        pid = self.machine.sh("systemctl show --value --property=MainPID kubelet")
        return self.machine.read(f"/proc/{pid}/cmdline").split("\0")[1:-1]

    def run_pod(self) -> str:
        return self.lab.cluster.run_pod(self.name)

    def edit(self, **blocks: object) -> None:
        """Rewrite the configuration file with these blocks in place of any earlier ones."""
        self.machine.write(self.config.path, self.config.text + spec(**blocks), 0o600)


@contextmanager
def joined_node(lab: Lab, provider: Provider = "iam-ra") -> Iterator[JoinedNode]:
    """For a fixture that a file's tests share."""
    with booted_machine(lab, CLUSTER_VERSION) as machine:
        yield join(lab, machine, provider)


def join(
    lab: Lab, machine: Machine, provider: Provider = "iam-ra", /, **blocks: object
) -> JoinedNode:
    """Join with these blocks added to `spec`. The node must become Ready."""
    config = lab.config(machine, provider)
    machine.write(config.path, config.text + spec(**blocks), 0o600)
    summary = init(machine)
    assert summary["status"] == "Ready"
    return JoinedNode(lab, machine, config, summary)
