"""What a fleet costs the hub: CPU time for each node, memory, and the time to recover."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from bench.crowd import Crowd, Player, Streams, keep_alive, linger, next_message, retried
from bench.harness import ROUNDS, Process, Run, machines
from bench.population import Population
from lab.host import wait_for
from lab.hub import UNIT, HubSettings
from lab.instance import Lab
from support import overlay_cluster
from support.overlay_cluster import OverlayNode, join_overlay

SIZES = (100, 1000)
AT_ONCE = 16
TIMEOUT = 300
LARGE, LARGE_ROUNDS, NAMESPACES = 5000, 3, 100
DIALLING = 64
"""One process that starts thousands of handshakes finishes none within the hub's time limit."""
TRIM_INTERVAL = 30
"""Of the hub and the node, which give freed memory back so often."""


async def each(players: list[Player], act: Callable[[Player], Awaitable[None]]) -> None:
    waiting = iter(players)

    async def work() -> None:
        for player in waiting:
            await act(player)

    await asyncio.gather(*(work() for _ in range(AT_ONCE)))


async def hear_of_all(streams: Streams, others: int) -> None:
    online: set[object] = set()
    pinger = asyncio.create_task(keep_alive(streams[1]))
    while len(online) < others:
        if (news := await next_message(streams[0])).get("online"):
            online.add(news["address"])
    pinger.cancel()


async def one_round(run: Run, lab: Lab, players: list[Player]) -> None:
    size, hub = len(players), Process.of(lab.hub.machine, UNIT)
    before = hub.cpu_milliseconds()
    await each(players, Player.handshake)
    run.add(f"hub_handshake_ms.{size}", (hub.cpu_milliseconds() - before) / size)

    attached: dict[Player, asyncio.Task[None]] = {}

    async def attach(player: Player) -> None:
        attached[player] = asyncio.create_task(linger(*await player.attach()))

    before, witness = hub.cpu_milliseconds(), await players[0].greet()
    await asyncio.gather(each(players[1:], attach), hear_of_all(witness, size - 1))
    attached[players[0]] = asyncio.create_task(linger(*witness))
    # The others are told after the witness.
    await asyncio.sleep(0.5)
    run.add(f"hub_node_ms.{size}", (hub.cpu_milliseconds() - before) / size)
    run.add(f"hub_rss_mb.{size}", hub.megabytes("VmRSS"))

    async def come_back(player: Player) -> None:
        await attached[player]
        attached[player] = asyncio.create_task(linger(*await player.attach_again()))

    began = time.monotonic()
    restart = asyncio.to_thread(lab.hub.machine.run, "systemctl", "restart", UNIT)
    await asyncio.gather(restart, *map(come_back, players))
    run.add(f"hub_recovery_s.{size}", time.monotonic() - began)


def measure(run: Run, lab: Lab) -> None:
    crowd = Crowd(lab)
    for size in SIZES:
        crowd.grow_to(size)
        for _ in range(ROUNDS):
            lab.hub.stop()
            lab.hub.start()
            crowd.play(lambda: asyncio.wait_for(one_round(run, lab, crowd.players), TIMEOUT))


@dataclass
class LargeFleet:
    """Simulated nodes that have the map and keep connecting, and one real node among them."""

    run: Run
    lab: Lab
    population: Population
    attached: set[str] = field(default_factory=set)
    following: set[str] = field(default_factory=set)

    async def stay_attached(self, player: Player, turns: asyncio.Semaphore) -> None:
        async def attach() -> Streams:
            async with turns:
                return await player.attach(resume=True)

        while True:
            streams = await retried(attach)
            self.attached.add(player.name)
            await linger(*streams)
            self.attached.discard(player.name)

    async def stay_following(self, player: Player, turns: asyncio.Semaphore) -> None:
        async def follow() -> None:
            self.following.discard(player.name)
            await self.population.follow(player, self.following, turns)

        await retried(follow)

    def wait_for_all(self) -> None:
        size, followers = len(self.population.crowd.players), len(self.population.pods)
        wait_for(
            "every node to be back",
            lambda: len(self.attached) == size and len(self.following) == followers,
            2 * TIMEOUT,
        )

    def wait_until_known(self, node: OverlayNode) -> None:
        def knows_all() -> bool:
            time.sleep(1)
            peers = node.status()["peers"]
            return self.attached <= {each["name"] for each in peers if each["online"]}

        wait_for("the real node to have every peer online", knows_all, TIMEOUT)

    def bytes_to_crowd(self) -> int:
        """With every header, and with the attempts that failed."""
        router = self.population.crowd.site.router
        counters = Path(f"/proc/{router.holder.pid}/net/dev").read_text()
        return int(counters.split("wan:")[1].split()[0])

    def restart(self, node: OverlayNode, suffix: str) -> None:
        add, machine, size = self.run.add, self.lab.hub.machine, len(self.attached)
        overlay = Process.of(node.machine, overlay_cluster.UNIT)
        earlier_peak = Process.of(machine, UNIT).megabytes("VmHWM")
        sent, cpu, saved = self.bytes_to_crowd(), overlay.cpu_milliseconds(), saved_files(node)
        began = time.monotonic()
        self.attached.clear()
        self.following.clear()
        machine.run("systemctl", "restart", UNIT)
        hub = Process.of(machine, UNIT)
        self.wait_for_all()
        add(f"hub_recovery_s.{suffix}", time.monotonic() - began)
        add(f"hub_recovery_cpu_s.{suffix}", hub.cpu_milliseconds() / 1000)
        add(f"node_recovery_cpu_ms.{suffix}", overlay.cpu_milliseconds() - cpu)
        self.wait_until_known(node)
        add(f"hub_restart_kb.{suffix}", (self.bytes_to_crowd() - sent) / size / 1000)
        add(f"hub_restart_real_node_kb.{suffix}", bytes_from_hub(node) / 1000)
        time.sleep(TRIM_INTERVAL)
        add(f"hub_peak_mb.{suffix}", max(earlier_peak, hub.megabytes("VmHWM")))
        add(f"hub_rss_mb.{suffix}", hub.megabytes("VmRSS"))
        add(f"node_anon_mb.{suffix}", overlay.anonymous_megabytes())
        written = saved_files(node) - saved
        add(f"node_written_kb.{suffix}", sum(length for _, length in written) / 1000)

    async def play(self, script: Callable[[], None]) -> None:
        players, turns = self.population.crowd.players, asyncio.Semaphore(DIALLING)
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self.stay_attached(each, turns)) for each in players]
            if self.population.pods:
                tasks += [group.create_task(self.stay_following(each, turns)) for each in players]
            await asyncio.to_thread(script)
            for task in tasks:
                task.cancel()

    def measure(self, node: OverlayNode, suffix: str) -> None:
        def script() -> None:
            self.wait_for_all()
            self.wait_until_known(node)
            for _ in range(LARGE_ROUNDS):
                self.restart(node, suffix)

        self.attached.clear()
        self.population.crowd.play(partial(self.play, script))
        time.sleep(TRIM_INTERVAL + 5)
        hub = Process.of(self.lab.hub.machine, UNIT)
        self.run.add(f"hub_deserted_rss_mb.{suffix}", hub.megabytes("VmRSS"))


def saved_files(node: OverlayNode) -> set[tuple[int, int]]:
    """The time and the length of each file of its map."""
    files = (node.machine.root / "var/lib/nodegraft-overlay").glob("map*.json")
    return {(each.stat().st_mtime_ns, each.stat().st_size) for each in files}


def bytes_from_hub(node: OverlayNode) -> int:
    """On the data plane's present connection, with TLS and without TCP's headers."""
    pid = Process.of(node.machine, overlay_cluster.UNIT).directory.name
    sockets = node.machine.sh("ss -HOtinp state established dport 443").splitlines()
    (own,) = (each for each in sockets if f"pid={pid}," in each)
    return int(re.findall(r"bytes_received:(\d+)", own)[0])


def measure_large(run: Run, lab: Lab) -> None:
    lab.hub.stop()
    lab.hub.configure(HubSettings(node_prefix=25))
    lab.hub.start()
    population = Population(lab)
    with machines(lab) as fleet:
        node = join_overlay(lab, fleet())
        population.crowd.grow_to(LARGE)
        # The peak of 5,000 enrolments in a row is not what is measured.
        lab.hub.machine.run("systemctl", "restart", UNIT)
        large = LargeFleet(run, lab, population)
        large.measure(node, str(LARGE))
        population.grow_to(NAMESPACES, LARGE)
        large.measure(node, f"{LARGE}_with_policies")
