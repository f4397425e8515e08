"""What a healthy node of the overlay costs: the time of one reconcile, and the services' memory."""

import asyncio
import json
import statistics
import time

from bench.crowd import Crowd, linger
from bench.harness import ROUNDS, Process, Run, machines, milliseconds
from lab.host import wait_for
from lab.instance import Lab
from support import policies
from support.overlay_cluster import UNIT, OverlayNode, join_overlay

PEERS, RECONCILES = 100, 11
SETTLING, BETWEEN = 30, 10


def is_settled(node: OverlayNode) -> bool:
    result = node.machine.run("nodegraft", "repair", "-o", "json", check=False)
    healthy = result.returncode == 0 and not json.loads(result.stdout)["repaired"]
    return healthy and len(node.status()["peers"]) >= PEERS


def observe(run: Run, node: OverlayNode) -> None:
    wait_for("a healthy node that knows its peers", lambda: is_settled(node))
    services = [Process.of(node.machine, unit) for unit in ("nodegraft", UNIT, policies.UNIT)]
    time.sleep(SETTLING)
    for _ in range(ROUNDS):
        time.sleep(BETWEEN)
        run.add("idle_rss_mb", sum(each.megabytes("VmRSS") for each in services))
        run.add("idle_anon_mb", sum(each.anonymous_megabytes() for each in services))
        run.add("idle_pss_mb", sum(each.megabytes("Pss") for each in services))
    for _ in range(ROUNDS):
        run.add(
            "noop_ms", statistics.median(milliseconds(node.machine, "nodegraft repair", RECONCILES))
        )


def measure(run: Run, lab: Lab) -> None:
    crowd = Crowd(lab)
    crowd.grow_to(PEERS)
    with machines(lab) as fleet:
        node = join_overlay(lab, fleet())

        async def among_peers() -> None:
            peers = [asyncio.create_task(linger(*await each.attach())) for each in crowd.players]
            await asyncio.to_thread(observe, run, node)
            assert not any(each.done() for each in peers), "the hub dropped a peer"

        crowd.play(among_peers)
