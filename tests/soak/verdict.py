"""What must hold once the faults have stopped. Only the nodes' own services may bring it about."""

import time
from collections.abc import Iterator

from lab.host import wait_for
from soak.faults import set_max_pods
from soak.fleet import GROUP, PLANTED, Node
from soak.traffic import UNREACHABLE, VERDICT_PORT, arrives_intact, pod_of, ring
from support.driver import init
from support.groups import Group
from support.upgrade import status_of

TIMEOUT = 600
LAST_MAX_PODS = 42


def problems(node: Node, other: Node) -> Iterator[str]:
    status = status_of(node.machine)
    known = node.lab.cluster.find("node", node.name)
    if (status["name"], status["healthy"], status["node"]) != (node.name, True, "Ready"):
        yield f"its status is {status}"
        return
    addresses = {each["type"]: each["address"] for each in known["status"]["addresses"]}
    if addresses["InternalIP"] != node.first_address:
        yield f"it had the address {node.first_address}, and has {addresses['InternalIP']}"
    if known["spec"].get("unschedulable"):
        yield "it is cordoned"
    if node.router and len(mappings := node.router.mappings()) != 1:
        yield f"its router has the mappings {mappings}"
    if changes := init(node.machine, "--dry-run", config=None)["changes"]:
        yield f"its plan is {changes}"
    for path in (*PLANTED, "/var/lib/kubelet/pods/*/volumes/*/scratch/planted"):
        if node.machine.run("sh", "-c", f"cat {path}", check=False).stdout != node.planted:
            yield f"{path} is lost or changed"
    if not arrives_intact(pod_of(node), pod_of(other), VERDICT_PORT):
        yield "its pod's bytes are altered on the way"


def of(nodes: list[Node]) -> list[str]:
    deadline = time.monotonic() + TIMEOUT
    while True:
        wrong: dict[int, list[str]] = {}
        for number, pair in enumerate(ring(nodes)):
            try:
                wrong[number] = list(problems(*pair))
            except (AssertionError, *UNREACHABLE) as error:
                wrong[number] = [repr(error)]
        if not any(wrong.values()) or time.monotonic() > deadline:
            break
        time.sleep(5)
    return [
        f"node {number}: {'; '.join(found)}\n{nodes[number].machine.journal('nodegraft')[-4000:]}"
        for number, found in wrong.items()
        if found
    ]


def of_rollout(nodes: list[Node]) -> list[str]:
    """A fault may rightly have stopped an earlier rollout. One without faults must reach all."""
    lab = nodes[0].lab
    set_max_pods(lab, LAST_MAX_PODS)
    Group(lab.cluster, GROUP).wait_until_ready(TIMEOUT)
    for node in nodes:

        def has_setting(name: str = node.name) -> bool:
            capacity = lab.cluster.find("node", name)["status"]["capacity"]
            return int(capacity["pods"]) == LAST_MAX_PODS

        wait_for(f"{node.name} to have the group's setting", has_setting)
    return of(nodes)
