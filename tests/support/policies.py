"""Pods in namespaces of a test's own, their NetworkPolicies, and which connections get through."""

import json
import secrets
import select
import socket
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

from lab import addresses as at
from lab.host import LabError, wait_for
from lab.instance import Lab
from lab.process import socket_in
from support.frames import sctp_init
from support.overlay_cluster import OverlayNode
from support.streams import NetEndpoint

UNIT = "nodegraft-firewall.service"
POLICIES = "/apis/networking.k8s.io/v1/namespaces/{}/networkpolicies"
ARRIVAL_TIMEOUT = 1.0
GRACE = 0.15
"""How much longer than the allowed connections a denied one is given to arrive."""
Protocol = Literal["tcp", "udp", "sctp"]


@dataclass(frozen=True)
class Pod:
    name: str
    """As NAMESPACE/NAME."""
    endpoint: NetEndpoint

    @property
    def address(self) -> str:
        return self.endpoint.address


@dataclass(frozen=True)
class Namespace:
    lab: Lab
    name: str

    def schedule(
        self,
        name: str,
        node: OverlayNode,
        *,
        app: str | None = None,
        script: str = "",
        host_network: bool = False,
        **container: object,
    ) -> None:
        """Its label `app` is its name, unless that is given."""
        command = ["sh", "-c", f"{script}\nexec sleep infinity"]
        spec = {
            "nodeName": node.name,
            "hostNetwork": host_network,
            "containers": [
                {"name": "c", "image": at.BUSYBOX_IMAGE, "command": command, **container}
            ],
            "automountServiceAccountToken": False,
            "terminationGracePeriodSeconds": 0,
        }
        pod = {"metadata": {"name": name, "labels": {"app": app or name}}, "spec": spec}
        self.lab.cluster.api.call("POST", f"/api/v1/namespaces/{self.name}/pods", pod)

    def running(self, name: str, node: OverlayNode) -> Pod:
        def started() -> NetEndpoint | None:
            status = self.lab.cluster.find("pod", name, f"--namespace={self.name}")["status"]
            with suppress(LabError, FileNotFoundError):
                if status["phase"] == "Running" and "podIP" in status:
                    return node.endpoint_at(status["podIP"])
            return None

        return Pod(f"{self.name}/{name}", wait_for(f"the pod {name}", started, 120))

    def run(self, name: str, node: OverlayNode, *, app: str | None = None, script: str = "") -> Pod:
        self.schedule(name, node, app=app, script=script)
        return self.running(name, node)

    def delete_pod(self, name: str) -> None:
        path = f"/api/v1/namespaces/{self.name}/pods/{name}?gracePeriodSeconds=0"
        self.lab.cluster.api.call("DELETE", path)

    @contextmanager
    def policy(self, name: str, app: str | None = None, **spec: object) -> Iterator[str]:
        """It selects the pods with that `app`, or else all. Gives its NAMESPACE/NAME."""
        path = POLICIES.format(self.name)
        subjects = {"podSelector": labelled(app) if app else {}}
        self.lab.cluster.api.call(
            "POST", path, {"metadata": {"name": name}, "spec": subjects | spec}
        )
        try:
            yield f"{self.name}/{name}"
        finally:
            self.lab.cluster.api.call("DELETE", f"{path}/{name}")


def labelled(app: str) -> dict[str, Any]:
    return {"matchLabels": {"app": app}}


@contextmanager
def namespace(lab: Lab, team: str) -> Iterator[Namespace]:
    """It has the label `team`."""
    api, name = lab.cluster.api, f"{team}-{secrets.token_hex(3)}"
    api.call("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": {"team": team}}})
    path = f"/api/v1/namespaces/{name}"
    try:
        wait_for("its service account", lambda: api.call("GET", f"{path}/serviceaccounts/default"))
        yield Namespace(lab, name)
    finally:
        api.call("DELETE", f"{path}/pods?gracePeriodSeconds=0")
        api.call("DELETE", path)


def policy_status(node: OverlayNode) -> Any:
    return json.loads(node.machine.run("nodegraft", "policy", "status", "-o", "json").stdout)


def isolation_of(node: OverlayNode, pod: Pod) -> Any:
    """The policies by direction, or None if the node does not know the pod."""
    pods = policy_status(node)["pods"]
    return next((each["isolated_by"] for each in pods if each["name"] == pod.name), None)


@dataclass(frozen=True)
class Flow:
    source: NetEndpoint
    target: NetEndpoint
    port: int = 80
    protocol: Protocol = "tcp"
    dialled: tuple[str, int] | None = None
    """A Service's address or a node's, which leads to the target."""

    def by(self, address: str, port: int) -> "Flow":
        return replace(self, dialled=(address, port))

    def __str__(self) -> str:
        detour = f" by {self.dialled}" if self.dialled else ""
        return f"{self.source.address} to {self.target.address}:{self.port}/{self.protocol}{detour}"


def flow(source: Pod, target: Pod, port: int = 80, protocol: Protocol = "tcp") -> Flow:
    return Flow(source.endpoint, target.endpoint, port, protocol)


def open_listener(each: Flow) -> socket.socket:
    if each.protocol == "sctp":
        # The kernel may have no SCTP, so its first packet is written by hand.
        return socket_in(
            each.target.namespace, socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_SCTP
        )
    kind = socket.SOCK_STREAM if each.protocol == "tcp" else socket.SOCK_DGRAM
    return each.target.listen(each.port, kind)


def open_caller(each: Flow, token: bytes) -> socket.socket:
    dialled = each.dialled or (each.target.address, each.port)
    if each.protocol == "tcp":
        caller = each.source.open()
        caller.setblocking(False)
        caller.connect_ex(dialled)
    elif each.protocol == "udp":
        caller = each.source.open(socket.SOCK_DGRAM)
        caller.sendto(token, dialled)
    else:
        caller = socket_in(
            each.source.namespace, socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_SCTP
        )
        caller.sendto(sctp_init(dialled[1], token), (dialled[0], 0))
    return caller


def attempt(flows: Collection[Flow], expected: Collection[Flow]) -> set[Flow]:
    """Begin each once, side by side. Gives those that got through."""
    with ExitStack() as sockets:
        ends = {(each.target, each.port, each.protocol): each for each in flows}
        listeners = [sockets.enter_context(open_listener(each)) for each in ends.values()]
        receivers = [each for each in listeners if each.type != socket.SOCK_STREAM]
        tokens = {secrets.token_bytes(8): each for each in flows}
        callers = {
            sockets.enter_context(open_caller(each, key)): each for key, each in tokens.items()
        }
        connecting = [caller for caller, each in callers.items() if each.protocol == "tcp"]

        through: set[Flow] = set()
        deadline = time.monotonic() + ARRIVAL_TIMEOUT
        while (left := deadline - time.monotonic()) > 0:
            if through.issuperset(expected):
                deadline = min(deadline, time.monotonic() + GRACE)
                left = min(left, GRACE)
            readable, connected, _ = select.select(receivers, connecting, [], left)
            arrived = [tokens.get(each.recv(256)[-8:]) for each in readable]
            through.update(each for each in arrived if each)
            for caller in connected:
                connecting.remove(caller)
                if not caller.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                    through.add(callers[caller])
        return through


def wait_until_only(allowed: Collection[Flow], denied: Collection[Flow]) -> None:
    """For rules that are on their way to the nodes."""
    wrong: set[Flow] = set()

    def is_right() -> bool:
        nonlocal wrong
        wrong = attempt([*allowed, *denied], allowed) ^ set(allowed)
        return not wrong

    try:
        wait_for("the policies to hold", is_right, 40)
    except LabError as error:
        for each in wrong:
            error.add_note(f"{'blocked' if each in allowed else 'OPEN'}: {each}")
        raise


def assert_only(allowed: Collection[Flow], denied: Collection[Flow]) -> None:
    """None of the denied may get through even once, while the allowed ones show that it could."""

    def is_right() -> bool:
        through = attempt([*allowed, *denied], allowed)
        assert not [str(each) for each in through.intersection(denied)]
        return through == set(allowed)

    wait_for("the allowed connections", is_right)
