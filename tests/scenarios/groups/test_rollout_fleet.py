"""Six nodes in three sites follow their NodeGroup, under steady traffic."""

import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import pytest

from lab import routers
from lab.fleet import Fleet
from lab.host import ARCH, wait_for
from lab.instance import Lab
from lab.network import Nat
from support.builds import publish_build
from support.groups import Group, condition, node_group
from support.joined import JoinedNode
from support.steady_service import call, steady_calls, two_replicas
from support.streams import on_lan
from support.upgrade import NEW, NEW_LINE, OLD, is_cordoned, join_behind, kubelet_of

SITES: dict[str, Nat] = {"harbour": "easy", "station": "hard", "island": "easy"}
FLEET = {"fleet": "shops"}
LONG = 900


def kubelet(**config: object) -> dict[str, Any]:
    return {"kubelet": {"config": config}}


def join_site(lab: Lab, new_machine: Fleet, site: str) -> list[JoinedNode]:
    machines = [new_machine(site=site, nat=SITES[site], preinstalled=OLD) for _ in range(2)]
    node = {"zone": site, "labels": FLEET}
    return [join_behind(lab, machine, overlay=True, node=node) for machine in machines]


def follow(group: Group, zones: dict[str, str], done: Callable[[Any], bool]) -> list[set[str]]:
    """Gives the nodes that had their turn together, each time that this changed."""
    seen: list[set[str]] = []

    def note(status: Any) -> bool:
        assert not status.get("failures"), status
        turns = {turn["node"] for turn in status.get("turns", [])}
        assert len({zones[name] for name in turns}) == len(turns), "a whole zone is out"
        if turns and [turns] != seen[-1:]:
            seen.append(turns)
        return done(status)

    group.wait_until("its rollout to end", note, LONG)
    return seen


def is_ready(status: Any) -> bool:
    return bool(condition(status, "Ready")["status"] == "True")


@pytest.mark.full
def test_a_setting_a_bad_one_a_version_and_an_agent(lab: Lab, new_machine: Fleet) -> None:
    with ThreadPoolExecutor() as pool:
        joined = pool.map(partial(join_site, lab, new_machine), SITES)
        sites = dict(zip(SITES, joined, strict=True))
    nodes = [node for site in sites.values() for node in site]
    zones = {node.name: zone for zone, site in sites.items() for node in site}
    mainland = sites["harbour"] + sites["station"]
    callers = [on_lan(sites[zone][0].machine) for zone in ("harbour", "station")]
    laptop = new_machine(site="office", nat="easy", workstation=True)
    build = publish_build(lab)
    began = time.monotonic()

    def tell(step: str) -> None:
        print(f"{time.monotonic() - began:4.0f} s: {step}")

    spec: dict[str, Any] = {
        "nodeSelector": {"matchLabels": FLEET},
        "disruption": {"budgets": [{"nodes": "3"}]},
    }
    with (
        two_replicas(lab, ["harbour", "station"]) as address,
        node_group(lab.cluster, "shops", **spec) as group,
    ):
        wait_for("the Service", lambda: not any(call(each, address) for each in callers * 10))
        with steady_calls(callers, address) as calls:
            group.edit(config=kubelet(maxPods=77))
            turns = follow(group, zones, is_ready)
            assert len(turns[0]) == 1
            assert max(map(len, turns)) > 1
            assert [node.kubelet_settings()["maxPods"] for node in nodes] == [77] * 6
            tell("a setting")

            group.edit(config=kubelet(maxPods=78, featureGates={"NoSuchGate": True}))
            [failure] = group.wait_for_reason("NodeFailed", LONG)["failures"]
            assert "NoSuchGate" in failure["message"]
            assert "was rolled back" in failure["message"]
            assert [node.kubelet_settings()["maxPods"] for node in nodes] == [77] * 6
            touched = [each for each in nodes if "NoSuchGate" in each.machine.journal("kubelet")]
            assert [node.name for node in touched] == [failure["node"]]
            group.edit(config=kubelet(maxPods=77, featureGates=None))
            tell("a bad setting")

            with routers.wan_cut(sites["island"][0].machine.link.site):
                group.wait_until("two nodes offline", lambda status: status["offline"] == 2, LONG)
                group.edit(version=NEW_LINE)
                follow(group, zones, is_ready)
                assert [kubelet_of(lab, node.name) for node in nodes] == [NEW] * 4 + [OLD] * 2
                tell("Kubernetes, without the island")

                group.edit(agent={ARCH: {"url": build.url, "sha256": build.sha256}})
                follow(group, zones, is_ready)
                tell("the agent, without the island")
                listed = laptop.run("nodegraft", "nodes", "-o", "json", check=False)
                health = {row["name"]: row["healthy"] for row in json.loads(listed.stdout)["nodes"]}
                assert not any(health[node.name] for node in sites["island"])
                assert all(health[node.name] for node in mainland)

            follow(group, zones, lambda status: is_ready(status) and status["current"] == 6)
            tell("the island has caught up")

    print(f"{len(calls.seconds)} requests, of which the slowest took {max(calls.seconds):.1f} s")
    assert calls.failures == []
    assert len(calls.seconds) > 100
    for node in nodes:
        assert kubelet_of(lab, node.name) == NEW
        assert node.machine.sh("/usr/bin/nodegraft --version") == f"nodegraft {build.version}"
        assert not is_cordoned(node)
