"""The cluster's side of autonomy, against the real controller manager and admission."""

import dataclasses
import json
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import pytest

from lab import addresses as at
from lab.api import Response
from lab.fleet import Fleet
from lab.host import CLUSTER_VERSION, wait_for
from lab.hub import GROUP, RECORDS
from lab.instance import Lab
from lab.routers import wan_cut
from support.autonomy import join_site
from support.groups import MERGE_PATCH
from support.joined import spec
from support.overlay_cluster import OverlayNode

pytestmark = pytest.mark.full

USUAL = 20
"""The cluster's default toleration, in place of 300 s."""
DAY = 86400
PODS = "/api/v1/namespaces/default/pods"
HELD = "nodegraft.io/held"
HOLD = "nodegraft.io/hold-pods-for"
UNREACHABLE = "node.kubernetes.io/unreachable"
AS_HUB = {"Impersonate-User": "some-role", "Impersonate-Group": GROUP}
AS_ACCOUNT = {"Impersonate-User": "system:serviceaccount:nodegraft-system:nodegraft-hub"}


@pytest.fixture(scope="module", autouse=True)
def short_default(lab: Lab) -> Iterator[None]:
    flags = [
        f"--default-{each}-toleration-seconds={USUAL}" for each in ("not-ready", "unreachable")
    ]
    dataclasses.replace(lab.cluster, flags=(*lab.cluster.flags, *flags)).restart()
    yield
    lab.cluster.restart()


@pytest.fixture(autouse=True)
def manifest(lab: Lab) -> Iterator[str]:
    """Printed, and not applied yet."""
    text = lab.hub.run("manifest", "--hold-pods")
    yield text
    lab.kubectl("delete", "--ignore-not-found", "-f", "-", stdin=text)
    lab.kubectl("delete", "pods", "--selector=test=holding", "--force", "--grace-period=0")


def create_pod(lab: Lab, node: str, **more: object) -> str:
    name = f"pod-{secrets.token_hex(4)}"
    container = {"name": "main", "image": at.BUSYBOX_IMAGE, "command": ["sleep", "infinity"]}
    metadata = {"name": name, "labels": {"test": "holding"}}
    pod = {"metadata": metadata, "spec": {"containers": [container], "nodeName": node, **more}}
    lab.cluster.api.call("POST", PODS, pod)
    return name


def run_pod(node: OverlayNode, **more: object) -> str:
    name = create_pod(node.lab, node.name, **more)
    node.lab.cluster.wait_until_ready("pod", name)
    return name


def tolerating(seconds: int) -> list[dict[str, object]]:
    return [
        {"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": seconds}
        for key in ("node.kubernetes.io/not-ready", UNREACHABLE)
    ]


def wait_for_seconds(lab: Lab, pod: str, seconds: int) -> None:
    wanted = tolerating(seconds)
    wait_for(f"{seconds} s", lambda: lab.cluster.find("pod", pod)["spec"]["tolerations"] == wanted)


def is_evicted(lab: Lab, pod: str) -> bool:
    found = lab.cluster.find("pod", pod)
    return not found or "deletionTimestamp" in found["metadata"]


def is_tainted(node: OverlayNode) -> bool:
    taints = node.lab.cluster.find("node", node.name)["spec"].get("taints", [])
    return any(each["key"] == UNREACHABLE and each["effect"] == "NoExecute" for each in taints)


def containers(lab: Lab, pod: str) -> list[tuple[str, int]]:
    statuses = lab.cluster.find("pod", pod)["status"]["containerStatuses"]
    return [(each["containerID"], each["restartCount"]) for each in statuses]


def neighbours(node: OverlayNode) -> list[str]:
    record = node.lab.cluster.api.call("GET", f"{RECORDS}/overlaypeers/{node.name}")
    return list(record["spec"].get("neighbours", []))


def debug(node: OverlayNode, check: str) -> Any:
    printed = node.machine.run("nodegraft", "debug", "-o", "json", check=False).stdout
    return next(each for each in json.loads(printed)["checks"] if each["name"] == check)


def test_a_cut_off_site_keeps_its_pods_and_a_dead_machine_does_not(
    lab: Lab, new_machine: Fleet, manifest: str
) -> None:
    till, office = join_site(new_machine, 2)
    # Kubernetes taints no Node while every zone is down.
    (elsewhere,) = join_site(new_machine)
    early = run_pod(till)
    wait_for("a warning", lambda: debug(till, "pod-holding")["result"] == "warn")
    assert "--hold-pods" in lab.hub.checks()["pod-holding"]["fix"]

    lab.hub.apply(manifest)
    held = [early, run_pod(office)]
    for pod in held:
        wait_for_seconds(lab, pod, DAY)
    assert debug(till, "pod-holding")["result"] == "pass"
    assert debug(till, "zone")["result"] == lab.hub.checks()["pod-holding"]["result"] == "pass"
    wait_for("a survey", lambda: neighbours(till) == [office.name])

    # No hub has seen this one by the time that its eviction timer starts.
    lab.hub.stop()
    held.append(run_pod(till, tolerations=tolerating(300)))
    before = [containers(lab, pod) for pod in held]
    hasty = [run_pod(node, tolerations=tolerating(2 * USUAL)) for node in (till, office)]
    with wan_cut(till.site):
        wait_for("the taints", lambda: is_tainted(till) and is_tainted(office), timeout=180)
        lab.hub.start()
        wait_for_seconds(lab, held[-1], DAY)
        wait_for("the cluster to evict", lambda: all(is_evicted(lab, each) for each in hasty))
        assert not any(is_evicted(lab, pod) for pod in held)
        about = f"--field-selector=involvedObject.name={held[-1]}"
        events = lab.cluster.find("events", about)["items"]
        assert any("Cancelling deletion" in each["message"] for each in events)
    for node in (till, office):
        lab.cluster.wait_until_ready("node", node.name, timeout=180)
    wait_for("kubelet to catch up", lambda: not any(lab.cluster.find("pod", it) for it in hasty))
    for pod in held:
        lab.cluster.wait_until_ready("pod", pod)
    assert [containers(lab, pod) for pod in held] == before

    alone = run_pod(elsewhere)
    wait_for_seconds(lab, alone, DAY)
    elsewhere.machine.power_off()
    wait_for("the taint", lambda: is_tainted(elsewhere), timeout=180)
    till.machine.power_off()
    wait_for("the taint", lambda: is_tainted(till), timeout=180)
    tainted = time.monotonic()
    wait_for("the hub to evict", lambda: is_evicted(lab, early))
    print(f"evicted {time.monotonic() - tainted:.0f} s after the taint")
    assert f"evicted default/{early}" in lab.hub.journal()
    assert not any(is_evicted(lab, pod) for pod in (*held[1:], alone))


def test_a_site_with_no_zone_of_its_own_is_told_so(lab: Lab, new_machine: Fleet) -> None:
    machine = new_machine(nat="easy", preinstalled=CLUSTER_VERSION)
    config = lab.config(machine, "iam-ra", overlay=True, extra=spec(autonomy={"enabled": True}))
    joined = machine.run("nodegraft", "init", "-c", config.path, "-o", "json")
    assert "no zone of its own" in joined.stderr
    node = OverlayNode(lab, machine, json.loads(joined.stdout)["name"])
    assert debug(node, "zone")["result"] == "warn"

    (other,) = join_site(new_machine)
    zone = lab.cluster.find("node", other.name)["metadata"]["labels"]["topology.kubernetes.io/zone"]
    lab.kubectl("label", "node", node.name, f"topology.kubernetes.io/zone={zone}")
    wait_for("a warning", lambda: node.name in debug(other, "zone")["detail"])
    assert debug(other, "zone")["result"] == "warn"
    assert not neighbours(other)


@pytest.fixture
def two_nodes(lab: Lab) -> Iterator[tuple[str, str]]:
    """Mere objects. The first has autonomy."""
    names = ("holding-till", "holding-cloud")
    with ExitStack() as cleanup:
        for name, annotations in zip(names, ({HOLD: str(DAY)}, {}), strict=True):
            node = {"metadata": {"name": name, "annotations": annotations}}
            lab.cluster.api.call("POST", "/api/v1/nodes", node)
            cleanup.callback(lab.cluster.api.call, "DELETE", f"/api/v1/nodes/{name}")
        yield names


@pytest.mark.parametrize("hub", [AS_HUB, AS_ACCOUNT], ids=["group", "account"])
def test_the_hub_may_change_only_tolerations_and_only_on_nodes_with_autonomy(
    lab: Lab, manifest: str, two_nodes: tuple[str, str], hub: dict[str, str]
) -> None:
    api = lab.cluster.api
    till, cloud = two_nodes
    own, foreign, unbound = (
        create_pod(lab, node, tolerations=tolerating(300), **more)
        for node, more in ((till, {}), (cloud, {}), ("", {"schedulerName": "none"}))
    )

    def patch(pod: str, change: object) -> Response:
        return api.request("PATCH", f"{PODS}/{pod}?dryRun=All", change, hub | MERGE_PATCH)

    def evict(pod: str, **options: object) -> Response:
        return api.request("DELETE", f"{PODS}/{pod}", {"dryRun": ["All"], **options}, hub)

    def assert_refused(response: Response, why: str) -> None:
        assert response.status == 403, response.text
        assert why in response.text

    def terms(seconds: int, label: str | None) -> object:
        return {"metadata": {"labels": {HELD: label}}, "spec": {"tolerations": tolerating(seconds)}}

    hold = terms(DAY, "not-ready.300_unreachable.300")
    assert_refused(patch(own, hold), "cannot patch")
    lab.hub.apply(manifest)
    wait_for_seconds(lab, own, DAY)
    image = {"containers": [{"name": "main", "image": "other"}]}
    owner = {"apiVersion": "v1", "kind": "Node", "name": till, "uid": "1"}
    for change, why in [
        ({"spec": {"activeDeadlineSeconds": 1}}, "but its tolerations"),
        ({"spec": {"tolerations": [*tolerating(DAY), {"operator": "Exists"}]}}, "for how long"),
        ({"metadata": {"labels": {"app": "bank"}}}, "but the label"),
        ({"metadata": {"labels": {"test": None}}}, "but the label"),
        ({"metadata": {"annotations": {"a": "b"}}}, "but the label"),
        ({"metadata": {"finalizers": ["example.com/stay"]}}, "but the label"),
        ({"metadata": {"ownerReferences": [owner]}}, "but the label"),
    ]:
        assert_refused(patch(own, change), why)
    strategic = hub | {"Content-Type": "application/strategic-merge-patch+json"}
    changed = api.request("PATCH", f"{PODS}/{own}?dryRun=All", {"spec": image}, strategic)
    assert_refused(changed, "but its tolerations")
    assert_refused(patch(foreign, hold), "without autonomy")
    assert_refused(patch(foreign, terms(0, None)), "with the label")
    assert_refused(patch(unbound, hold), "a bound Pod")
    assert_refused(evict(foreign), "with the label")

    def set_taints(*taints: object) -> None:
        api.call("PATCH", f"/api/v1/nodes/{till}", {"spec": {"taints": taints}}, MERGE_PATCH)

    def is_answered(status: int, *taints: object) -> bool:
        set_taints(*taints)
        return evict(own).status == status

    wait_for("a refusal", lambda: is_answered(403))
    assert_refused(evict(own), "that is unreachable")
    wait_for("consent", lambda: is_answered(200, {"key": UNREACHABLE, "effect": "NoExecute"}))
    assert_refused(evict(own, gracePeriodSeconds=0), "by force")

    lab.hub.stop()
    lab.kubectl("annotate", "node", till, f"{HOLD}-")
    wait_for("a refusal", lambda: "without autonomy" in patch(own, terms(0, None)).text)
    assert_refused(evict(own), "without autonomy")
    lab.hub.start()
    wait_for_seconds(lab, own, 300)
    assert HELD not in lab.cluster.find("pod", own)["metadata"]["labels"]

    lab.kubectl("delete", "validatingadmissionpolicy", "nodegraft-hold-pods")
    wait_for("the right to go", lambda: "cannot patch" in patch(own, hold).text)
