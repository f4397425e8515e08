"""What a rollout over 1,000 simulated nodes costs the NodeGroup controller."""

import hashlib
import json
import random
import re
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from bench.harness import ROUNDS, Process, Run
from bench.population import send_all
from lab.instance import Lab
from lab.process import Daemon
from support import controller
from support.groups import node_group
from support.simulated_nodes import NODES, SimulatedNode, agent, node_object, turn_of

SIZE = 1000
TURN_SECONDS = (1, 5)
RESOURCES = {
    "nodes": ["nodes"],
    "groups": ["nodegroups", "nodegroups/status"],
    "lease": ["leases"],
    "other": ["*"],
}


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def realistic_node(number: int) -> dict[str, Any]:
    name = f"mi-{number:017x}"
    labels = {f"example.com/label-{each}": "value" for each in range(10)}
    labels |= {
        "kubernetes.io/hostname": name,
        "topology.kubernetes.io/zone": f"site-{number // 10}",
    }
    node = node_object(name, labels)
    images = [f"registry.example.com/team/image-{each}" for each in range(50)]
    node["status"]["images"] = [
        {"names": [f"{each}@sha256:{digest(each)}", f"{each}:1.0"], "sizeBytes": 1 << 26}
        for each in images
    ]
    return node


def flow_schema(kind: str) -> dict[str, Any]:
    """The API server counts requests by flow schema, and in no other way by user."""
    anywhere = {"clusterScope": True, "namespaces": ["*"]}
    rule = {
        "subjects": [{"kind": "User", "user": {"name": controller.USER}}],
        "resourceRules": [
            {"verbs": ["*"], "apiGroups": ["*"], "resources": RESOURCES[kind]} | anywhere
        ],
        "nonResourceRules": [{"verbs": ["*"], "nonResourceURLs": ["*"]}] if kind == "other" else [],
    }
    spec = {
        "matchingPrecedence": 11 if kind == "other" else 10,
        "priorityLevelConfiguration": {"name": "workload-low"},
        "rules": [rule],
    }
    header = {"apiVersion": "flowcontrol.apiserver.k8s.io/v1", "kind": "FlowSchema"}
    return header | {"metadata": {"name": f"bench-{kind}"}, "spec": spec}


def calls_so_far(lab: Lab) -> dict[str, float]:
    pattern = (
        r'^apiserver_flowcontrol_dispatched_requests_total\{flow_schema="bench-(\w+)".* (\S+)$'
    )
    found = dict(re.findall(pattern, lab.cluster.api.request("GET", "/metrics").text, re.MULTILINE))
    return {kind: float(found.get(kind, 0)) for kind in RESOURCES}


def answer_turns(lab: Lab, sha256: str, begin: Callable[[], None]) -> None:
    """Returns once every node has had its turn. `begin` is called when the watch is open."""

    def take_turn(name: str, turn: str) -> None:
        node = SimulatedNode(lab.cluster, name)
        node.answer(turn, "draining")
        time.sleep(random.uniform(*TURN_SECONDS))
        node.answer(turn, "upgraded", sha256=sha256)

    version = lab.cluster.api.call("GET", f"{NODES}?limit=1")["metadata"]["resourceVersion"]
    only_metadata = {"Accept": "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"}
    taken: dict[str, Future[None]] = {}
    with lab.cluster.api.connect() as connection, ThreadPoolExecutor(SIZE // 10) as pool:
        connection.request("GET", f"{NODES}?watch&resourceVersion={version}", None, only_metadata)
        events = connection.getresponse()
        begin()
        while len(taken) < SIZE:
            node = json.loads(events.readline())["object"]
            if (turn := turn_of(node)) and turn not in taken:
                taken[turn] = pool.submit(take_turn, node["metadata"]["name"], turn)
    for each in taken.values():
        each.result()


def one_round(run: Run, lab: Lab, sha256: str) -> None:
    machine, before = lab.hub.machine, calls_so_far(lab)
    with (
        node_group(lab.cluster, "all", nodeSelector={}, agent=agent(sha256), paused=True) as group,
        controller.running_controller(lab.cluster, machine),
    ):
        group.wait_for_reason("Paused")
        began = time.monotonic()
        answer_turns(lab, sha256, lambda: group.edit(paused=False))
        assert group.wait_until_ready()["current"] == SIZE
        run.add("controller_rollout_s", time.monotonic() - began)
        process = Process.of(machine, controller.UNIT)
        run.add("controller_cpu_ms", process.cpu_milliseconds())
        run.add("controller_peak_mb", process.megabytes("VmHWM"))
        run.add("controller_anon_mb", process.anonymous_megabytes())
        calls = {kind: count - before[kind] for kind, count in calls_so_far(lab).items()}
    assert calls["nodes"] >= SIZE, calls
    run.add("controller_api_calls", sum(calls.values()))
    for kind, count in calls.items():
        run.add(f"controller_api_calls.{kind}", count)


def measure(run: Run, lab: Lab) -> None:
    lab.hub.stop()
    # They would give each node a kube-proxy pod, and find it offline for want of a heartbeat.
    for binary in ("kube-controller-manager", "kube-scheduler"):
        Daemon(lab.cluster.directory / f"{binary}.pid").kill()
    lab.cluster.apply(*map(flow_schema, RESOURCES))
    send_all(lab, [("POST", NODES, realistic_node(number)) for number in range(SIZE)])
    for number in range(ROUNDS):
        one_round(run, lab, digest(f"agent {number}"))
