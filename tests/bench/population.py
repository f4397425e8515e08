"""Many pods and policies, on nodes that one process plays and that follow the hub's rules."""

import asyncio
import json
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from ipaddress import ip_network
from typing import Any

from bench.crowd import KEEPALIVE, Crowd, Player, message, next_message
from lab.host import wait_for
from lab.instance import Lab
from support.policies import POLICIES, labelled

PODS_EACH, APPS_EACH = 100, 10
"""In each namespace. There is a node for each namespace, and a policy for each app."""
CHANGES = 50
WRITERS = 4
type Request = tuple[str, str, object]


def send_all(lab: Lab, requests: Sequence[Request]) -> list[Any]:
    """Gives the answers in the same order."""

    def send(share: Sequence[Request]) -> list[Any]:
        answers = []
        with lab.cluster.api.connect() as connection:
            for method, path, body in share:
                kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
                connection.request(method, path, json.dumps(body), {"Content-Type": kind})
                response = connection.getresponse()
                answers.append(json.loads(response.read()))
                assert response.status < 300, answers[-1]
        return answers

    size = len(requests) // WRITERS + 1
    with ThreadPoolExecutor(WRITERS) as pool:
        shares = pool.map(send, [requests[at : at + size] for at in range(0, len(requests), size)])
        return [answer for share in shares for answer in share]


def policy_of(app: int) -> dict[str, object]:
    """It admits the next app of its own namespace, and the first app of every namespace."""
    peers = [
        {"podSelector": labelled(f"app-{(app + 1) % APPS_EACH}")},
        {"namespaceSelector": {}, "podSelector": labelled("app-0")},
    ]
    spec = {
        "podSelector": labelled(f"app-{app}"),
        "ingress": [{"from": peers, "ports": [{"port": 80}]}],
    }
    return {"metadata": {"name": f"app-{app}"}, "spec": spec}


class Population:
    def __init__(self, lab: Lab) -> None:
        self.lab = lab
        self.crowd = Crowd(lab)
        self.pods: dict[str, list[dict[str, str]]] = {}
        """The name and UID of each, by node."""
        self.namespace_count = 0

    @property
    def pod_count(self) -> int:
        return self.namespace_count * PODS_EACH

    def grow_to(self, namespaces: int, node_count: int = 0) -> None:
        """The new pods are spread over the new nodes, by default one for each namespace."""
        lab, new = self.lab, range(self.namespace_count, namespaces)
        self.crowd.grow_to(node_count or namespaces)
        nodes = [each.name for each in self.crowd.players if each.name not in self.pods]
        self.pods |= {each: [] for each in nodes}
        names = [f"team-{at}" for at in new]
        send_all(lab, [("POST", "/api/v1/nodes", {"metadata": {"name": each}}) for each in nodes])
        send_all(
            lab, [("POST", "/api/v1/namespaces", {"metadata": {"name": each}}) for each in names]
        )
        requests: list[Request] = []
        for name in names:
            account = f"/api/v1/namespaces/{name}/serviceaccounts/default"
            wait_for("a service account", partial(lab.cluster.api.call, "GET", account))
            requests += [
                ("POST", POLICIES.format(name), policy_of(app)) for app in range(APPS_EACH)
            ]
            for number in range(PODS_EACH):
                spec = {
                    "nodeName": nodes[len(requests) % len(nodes)],
                    "containers": [{"name": "c", "image": "none"}],
                    "tolerations": [{"operator": "Exists"}],
                    "automountServiceAccountToken": False,
                }
                metadata = {"name": f"pod-{number}", "labels": {"app": f"app-{number % APPS_EACH}"}}
                requests.append(
                    (
                        "POST",
                        f"/api/v1/namespaces/{name}/pods",
                        {"metadata": metadata, "spec": spec},
                    )
                )
        for made in send_all(lab, requests):
            if made["kind"] == "Pod":
                pod = {
                    "name": "{namespace}/{name}".format(**made["metadata"]),
                    "uid": made["metadata"]["uid"],
                }
                self.pods[made["spec"]["nodeName"]].append(pod)
        self.namespace_count = namespaces

    def relabel_some(self) -> int:
        """One pod leaves and joins the group that every node has. Gives the number of changes."""
        for change in range(CHANGES):
            patch = {"metadata": {"labels": {"app": "app-0" if change % 2 else "app-1"}}}
            send_all(self.lab, [("PATCH", "/api/v1/namespaces/team-0/pods/pod-0", patch)])
            # So that no two changes share a batch.
            time.sleep(0.05)
        return CHANGES

    async def follow(
        self, player: Player, followers: set[str], turns: asyncio.Semaphore | None = None
    ) -> None:
        while True:
            async with turns or nullcontext():
                reader, writer = await player.dial()
                writer.write(message(type="hello", version=1))
                welcome: Any = await next_message(reader)
            writer.write(message(type="policy"))
            # The hub refuses until it has listed the cluster.
            if (await next_message(reader))["type"] == "policy":
                break
            writer.close()
        addresses = map(str, ip_network(welcome["you"]["pod_range"]).hosts())
        writer.write(
            json.dumps(dict(zip(addresses, self.pods[player.name], strict=False))).encode() + b"\n"
        )
        try:
            last_sent = time.monotonic()
            while await reader.read(1 << 20):
                followers.add(player.name)
                if time.monotonic() - last_sent > KEEPALIVE / 2:
                    writer.write(b"\n")
                    last_sent = time.monotonic()
            raise ConnectionError("the hub hung up")
        finally:
            writer.transport.abort()

    @contextmanager
    def following(self) -> Iterator[None]:
        """Begins once every node has its rules."""
        followers: set[str] = set()
        over = threading.Event()

        async def follow_all() -> None:
            async with asyncio.TaskGroup() as group:
                tasks = [
                    group.create_task(self.follow(each, followers)) for each in self.crowd.players
                ]
                await asyncio.to_thread(over.wait)
                for task in tasks:
                    task.cancel()

        with ThreadPoolExecutor(1) as thread:
            playing = thread.submit(self.crowd.play, follow_all)
            try:
                wait_for("every node's rules", lambda: len(followers) == len(self.pods), 120)
                # The last nodes' addresses are still on their way to the others.
                time.sleep(1)
                yield
            finally:
                over.set()
            playing.result()
