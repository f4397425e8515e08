"""Machines that have joined over the overlay."""

import json
import os
import re
import secrets
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, get_args

from lab.fleet import Fleet
from lab.host import CLUSTER_VERSION, LabError, wait_for
from lab.hub import HubSettings
from lab.instance import Lab
from lab.machine import Machine
from lab.network import Nat, Site
from lab.nodeconfig import CONFIG_PATH, Provider
from support.driver import init
from support.streams import NetEndpoint

Path = Literal["lan", "direct", "relay", "idle"]

UNIT = "nodegraft-overlay.service"
INTERFACE = "graft0"
PORT = 41641


@dataclass
class OverlayNode:
    lab: Lab
    machine: Machine
    name: str

    @property
    def site(self) -> Site:
        return self.machine.link.site

    @cached_property
    def address(self) -> str:
        return str(self.status()["address"])

    @property
    def host(self) -> NetEndpoint:
        return NetEndpoint(self.machine.network.path, self.address)

    @cached_property
    def pod_name(self) -> str:
        """An idle pod, started on first use."""
        return self.lab.cluster.run_pod(self.name)

    @cached_property
    def pod(self) -> NetEndpoint:
        """Stale after a reboot."""
        return self.inside(self.pod_name)

    def inside(self, pod: str) -> NetEndpoint:
        return self.endpoint_at(self.lab.cluster.find("pod", pod)["status"]["podIP"])

    def endpoint_at(self, address: str) -> NetEndpoint:
        for namespace in (self.machine.root / "run/netns").iterdir():
            endpoint = NetEndpoint(str(namespace), address)
            # Only the namespace that has an address can bind to it.
            with suppress(OSError), endpoint.listen(kind=socket.SOCK_DGRAM):
                return endpoint
        raise LabError(f"no namespace on {self.name} has the address {address}")

    def say(self, *arguments: str) -> str:
        """The output of `nodegraft overlay ARGUMENTS`, which must succeed."""
        return self.machine.run("nodegraft", "overlay", *arguments).stdout

    def ask(self, *arguments: str) -> Any:
        return json.loads(self.say(*arguments, "-o", "json"))

    def status(self) -> Any:
        return self.ask("status")

    def peer(self, name: str) -> Any:
        """What `overlay status` says of a peer, or None."""
        return next((each for each in self.status()["peers"] if each["name"] == name), None)

    def reaches(self, address: str) -> bool:
        return self.machine.run("ping", "-c1", "-W1", address, check=False).returncode == 0

    def wait_for_path(self, other: "OverlayNode", path: Path) -> None:
        """Keep traffic going until both ends report that path."""
        self._wait_for_both(other, "path", path)

    def wait_for_relay(self, other: "OverlayNode", protocol: Literal["udp", "tcp"]) -> None:
        self._wait_for_both(other, "relay_protocol", protocol)

    def _wait_for_both(self, other: "OverlayNode", field: str, value: str) -> None:
        def settled() -> bool:
            return self.reaches(other.address) and all(
                (near.peer(far.name) or {}).get(field) == value
                for near, far in ((self, other), (other, self))
            )

        wait_for(f"the {field} {value} between {self.name} and {other.name}", settled, 90)

    def configure(self, *settings: str) -> None:
        """Run `init` with these lines in the `overlay` block, in place of any earlier ones."""
        text = (self.machine.root / CONFIG_PATH.lstrip("/")).read_text()
        lines = "".join(f"    {line}\n" for line in settings)
        block = r"(  overlay:\n    hub: .*\n)(?:    .*\n)*"
        self.machine.write(CONFIG_PATH, re.sub(block, lambda found: found[1] + lines, text), 0o600)
        init(self.machine)

    def wait_for_hub(self) -> None:
        wait_for("a hub", lambda: any(each["connected"] for each in self.status()["hubs"]), 90)


def join_overlay(lab: Lab, machine: Machine, provider: Provider = "iam-ra") -> OverlayNode:
    lab.config(machine, provider, overlay=True)
    summary = init(machine)
    assert summary["status"] == "Ready"
    return OverlayNode(lab, machine, summary["name"])


@contextmanager
def private_lab(purpose: str, settings: HubSettings) -> Iterator[Lab]:
    lab = Lab(f"pytest-{os.getpid()}-{purpose}", volatile=True)
    try:
        lab.up(settings)
        yield lab
    finally:
        lab.down()


class OverlayCluster:
    """Members by label, each joined when it is first asked for.

    A label is a kind of NAT, then optionally `/` and a site, then `/` and a machine there. So
    `easy` and `easy/2` are behind two routers, and `easy/1/b` shares the LAN of `easy`.
    """

    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        self.lab = fleet.lab
        self.members: dict[str, OverlayNode] = {}
        self._suffix = secrets.token_hex(3)

    def site(self, label: str) -> Site:
        kind, number = (*label.split("/"), "1")[:2]
        (nat,) = (each for each in get_args(Nat) if each == kind)
        return self.lab.site(f"{kind}-{number}-{self._suffix}", nat)

    def _join(self, label: str) -> None:
        machine = self.fleet(site=self.site(label).directory.name, preinstalled=CLUSTER_VERSION)
        self.adopt(label, join_overlay(self.lab, machine))

    def adopt(self, label: str, member: OverlayNode) -> OverlayNode:
        """Take in one that the test has joined in its own way."""
        self.fleet.cleanup.callback(self._delete_pods, member)
        self.members[label] = member
        return member

    def _delete_pods(self, member: OverlayNode) -> None:
        query = f"fieldSelector=spec.nodeName={member.name}&gracePeriodSeconds=0"
        self.lab.cluster.api.call("DELETE", f"/api/v1/namespaces/default/pods?{query}")

    def __call__(self, *labels: str) -> list[OverlayNode]:
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(self._join, {each for each in labels if each not in self.members}))
        return [self.members[each] for each in labels]

    def report(self) -> dict[str, str]:
        """What a failed test should show."""
        sections = {f"journal of {hub.machine.name}": hub.journal() for hub in self.lab.hubs}
        for label, member in self.members.items():
            with suppress(LabError):
                status = member.machine.run("nodegraft", "overlay", "status", check=False)
                text = member.machine.journal(UNIT, "nodegraft") + status.stdout + status.stderr
                sections[f"overlay of {member.name} ({label})"] = text
        return sections
