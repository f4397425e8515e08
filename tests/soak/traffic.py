"""Each pod keeps sending random bytes to the next node's."""

import subprocess
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from random import randbytes

from lab.host import LabError
from soak.fleet import WORKER, Node
from support.streams import NetEndpoint, receive

SIZE, TIMEOUT, PAUSE = 50_000, 5, 0.25
OPEN_PORTS = STEADY_PORT, VERDICT_PORT, SPARE_PORT = 8000, 8001, 8002
"""Those on which the policy lets the workers call each other."""
# A pod can lose its record or its address between two looks.
UNREACHABLE = (KeyError, TypeError, OSError, LabError, subprocess.SubprocessError)


def pod_of(node: Node, app: str = WORKER) -> NetEndpoint:
    pods = node.lab.cluster.find("pods", f"--selector=soak={node.name},app={app}") or {}
    for pod in pods.get("items", []):
        if pod["status"].get("podIP"):
            return node.inside(pod["metadata"]["name"])
    raise LabError(f"{node.name} has no pod with an address")


def arrives_intact(source: NetEndpoint, target: NetEndpoint, port: int) -> bool:
    """Raises if it does not arrive."""
    with target.listen(port) as listener, source.open() as caller:
        caller.settimeout(TIMEOUT)
        listener.settimeout(TIMEOUT)
        caller.connect(listener.getsockname())
        with listener.accept()[0] as called:
            called.settimeout(TIMEOUT)
            caller.sendall(sent := randbytes(SIZE))
            return receive(called, SIZE) == sent


@dataclass
class Traffic:
    outcomes: list[bool | None] = field(default_factory=list)
    over: threading.Event = field(default_factory=threading.Event)

    def flow(self, source: Node, target: Node) -> None:
        pods = None
        while not self.over.wait(PAUSE):
            try:
                pods = pods or (pod_of(source), pod_of(target))
                self.outcomes.append(arrives_intact(*pods, STEADY_PORT))
            except UNREACHABLE:
                self.outcomes.append(pods := None)
                self.over.wait(TIMEOUT)

    def __str__(self) -> str:
        intact, lost, altered = map(self.outcomes.count, (True, None, False))
        return f"transfers between pods: {intact} intact, {lost} failed, {altered} altered"

    def wrong(self) -> list[str]:
        return [str(self)] if False in self.outcomes or True not in self.outcomes else []


def ring(nodes: list[Node]) -> list[tuple[Node, Node]]:
    return list(zip(nodes, nodes[1:] + nodes[:1], strict=True))


@contextmanager
def steady_traffic(nodes: list[Node]) -> Iterator[Traffic]:
    traffic = Traffic()
    with ThreadPoolExecutor(len(nodes)) as pool:
        flows = [pool.submit(traffic.flow, *pair) for pair in ring(nodes)]
        try:
            yield traffic
        finally:
            traffic.over.set()
    for flow in flows:
        flow.result()
