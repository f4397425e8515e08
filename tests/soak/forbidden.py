"""Connections that a NetworkPolicy forbids are tried all the time, and none may get through."""

import select
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime

from lab.host import wait_for
from lab.instance import Lab
from soak.fleet import INTRUDER, WORKER, Node
from soak.traffic import OPEN_PORTS, SPARE_PORT, UNREACHABLE, pod_of, ring
from support.policies import Namespace, labelled
from support.streams import NetEndpoint

CLOSED_PORT = 9000
TIMEOUT, PAUSE = 0.3, 1


def workers_only(lab: Lab) -> AbstractContextManager[str]:
    ports = [{"port": each} for each in OPEN_PORTS]
    rule = {"from": [{"podSelector": labelled(WORKER)}], "ports": ports}
    return Namespace(lab, "default").policy("workers-only", WORKER, ingress=[rule])


@dataclass
class Forbidden:
    """From one node's pod to a worker."""

    source: Node
    app: str
    target: Node
    port: int
    tries: int = 0
    breaches: list[str] = field(default_factory=list)
    pods: tuple[NetEndpoint, NetEndpoint] | None = None
    """They are kept until they fail, so that the tries go on while the API server is down."""

    def gets_through(self) -> bool:
        """False too while a pod is gone."""
        with suppress(*UNREACHABLE):
            pods, self.pods = self.pods, None
            caller, called = pods or (pod_of(self.source, self.app), pod_of(self.target))
            with called.listen(self.port) as listener:
                if connection := caller.dial(called.address, self.port, TIMEOUT):
                    connection.close()
                self.pods = (caller, called)
                self.tries += 1
                return bool(connection or select.select([listener], [], [], 0)[0])
        return False

    def keep_trying(self, over: threading.Event) -> None:
        while not over.wait(0 if self.pods else PAUSE):
            if self.gets_through():
                self.breaches.append(f"{datetime.now():%X}")
            over.wait(TIMEOUT)

    def __str__(self) -> str:
        ends = f"the {self.app} of {self.source.name} to {self.target.name}:{self.port}"
        return f"{ends}: {self.tries} tries, {len(self.breaches)} got through {self.breaches[:5]}"


def all_of(nodes: list[Node]) -> list[Forbidden]:
    """A wrong port across two nodes, and a wrong pod within one, which goes on without the WAN."""
    across = [Forbidden(source, WORKER, target, CLOSED_PORT) for source, target in ring(nodes)]
    return across + [Forbidden(node, INTRUDER, node, SPARE_PORT) for node in nodes]


@contextmanager
def steady_tries(connections: list[Forbidden]) -> Iterator[None]:
    over = threading.Event()
    with ThreadPoolExecutor(len(connections)) as pool:
        loops = [pool.submit(each.keep_trying, over) for each in connections]
        try:
            yield
        finally:
            over.set()
    for loop in loops:
        loop.result()


def wait_until_all_get_through(connections: list[Forbidden]) -> None:
    """With the policy gone they must, or the tries have shown nothing."""
    for each in connections:
        wait_for(f"{each}, without the policy", each.gets_through)
