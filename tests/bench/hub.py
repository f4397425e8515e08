"""What a fleet costs the hub: CPU time for each node, memory, and the time to recover."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from bench.crowd import Crowd, Player, Streams, keep_alive, linger, next_message
from bench.harness import ROUNDS, Process, Run
from lab.hub import UNIT
from lab.instance import Lab

SIZES = (100, 1000)
AT_ONCE = 16
TIMEOUT = 300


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
