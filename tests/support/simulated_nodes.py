"""Node objects with no machine behind them, which answer a NodeGroup's turns as they are told."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from lab.api import COLLECTIONS
from lab.cluster import Cluster
from support.groups import APPLY, MERGE_PATCH

NODES = COLLECTIONS["node"]
LEASES = COLLECTIONS["lease"].format(namespace="/namespaces/kube-node-lease")
REQUEST = "nodegraft.io/upgrade-to"
PROGRESS = "nodegraft.io/upgrade-status"
STATE = "nodegraft.io/state"
OLD_AGENT, NEW_AGENT = "a" * 64, "b" * 64


def agent(sha256: str) -> dict[str, object]:
    """A group's `agent`. Nothing fetches it."""
    return {"amd64": {"url": "https://files.lab.test/nodegraft", "sha256": sha256}}


def state(sha256: str) -> str:
    return json.dumps({"agentVersion": "0.2.0", "agentSha256": sha256})


def conditions(ready: str) -> list[dict[str, str]]:
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    both = {"Ready": ready, "NodegraftHealthy": "True"}
    return [{"type": key, "status": value, "lastHeartbeatTime": now} for key, value in both.items()]


def node_object(name: str, labels: dict[str, str]) -> dict[str, Any]:
    """The cluster takes it for offline after 50 s, unless something renews its Lease."""
    return {
        "metadata": {"name": name, "labels": labels, "annotations": {STATE: state(OLD_AGENT)}},
        "status": {
            "conditions": conditions("True"),
            "nodeInfo": {"kubeletVersion": "v1.34.3", "architecture": "amd64"},
        },
    }


def answer_patch(turn: str, phase: str, message: str = "", sha256: str = "") -> dict[str, Any]:
    """Any phase but `draining` is an outcome. With `sha256` the node has that agent now."""
    progress = json.dumps({"id": turn, "phase": phase, "message": message})
    annotations: dict[str, str | None] = {PROGRESS: progress}
    if phase != "draining":
        annotations[REQUEST] = None
    if sha256:
        annotations[STATE] = state(sha256)
    return {"metadata": {"annotations": annotations}}


def turn_of(node: Any) -> str | None:
    """The ID in its notice."""
    notice = node["metadata"].get("annotations", {}).get(REQUEST)
    return json.loads(notice)["id"] if notice else None


@dataclass(frozen=True)
class SimulatedNode:
    cluster: Cluster
    name: str

    @property
    def path(self) -> str:
        return f"{NODES}/{self.name}"

    def create(self, labels: dict[str, str]) -> None:
        self.cluster.api.call("POST", NODES, node_object(self.name, labels))

    def delete(self) -> None:
        self.cluster.api.call("DELETE", self.path)
        self.cluster.api.call("DELETE", f"{LEASES}/{self.name}")

    def renew_lease(self) -> None:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        lease = {
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "spec": {"renewTime": now},
        }
        lease["metadata"] = {"name": self.name}
        self.cluster.api.call("PATCH", f"{LEASES}/{self.name}?fieldManager=lab", lease, APPLY)

    def turn(self) -> str | None:
        return turn_of(self.cluster.api.call("GET", self.path))

    def answer(self, turn: str, phase: str, message: str = "", sha256: str = "") -> None:
        patch = answer_patch(turn, phase, message, sha256)
        self.cluster.api.call("PATCH", self.path, patch, MERGE_PATCH)

    def report(self, ready: str) -> None:
        """The status of the condition Ready. Unknown is offline."""
        patch = {"status": {"conditions": conditions(ready)}}
        self.cluster.api.call("PATCH", f"{self.path}/status", patch, MERGE_PATCH)


@contextmanager
def simulated_nodes(cluster: Cluster, count: int, fleet: str) -> Iterator[list[SimulatedNode]]:
    """They have the label `fleet`, and stay reachable until they report otherwise."""
    nodes = [SimulatedNode(cluster, f"{fleet}-{number}") for number in range(count)]
    stop = threading.Event()

    def keep_alive() -> None:
        while not stop.wait(10):
            for node in nodes:
                node.renew_lease()

    heartbeat = threading.Thread(target=keep_alive)
    heartbeat.start()
    try:
        for node in nodes:
            node.create({"fleet": fleet})
        yield nodes
    finally:
        stop.set()
        heartbeat.join()
        for node in nodes:
            node.delete()
