"""How often a hard NAT and an easy one get a direct path, beside Tailscale."""

import time

from bench import contenders
from bench.contenders import TAILSCALE_BINARIES, Overlay, Tailscale
from bench.harness import ROUNDS, Run, have, machines
from lab import routers
from lab.host import wait_for
from lab.instance import Lab
from lab.machine import Machine
from support.overlay_cluster import join_overlay

TRIES, LIMIT_SECONDS = 20, 30


def seconds_to_direct(pair: list[Machine], tunnel: Overlay | Tailscale) -> float | None:
    """From the first packet, with both ends and both routers knowing nothing of an earlier try."""
    for machine in pair:
        routers.forget_connections(machine.link.site)
    for machine in pair:
        machine.run("systemctl", "restart", tunnel.unit)
    wait_for(f"{tunnel.name} to connect", tunnel.is_connected)
    began = time.monotonic()
    while time.monotonic() - began < LIMIT_SECONDS:
        pair[0].run("ping", "-c3", "-i0.1", "-W1", tunnel.target, check=False)
        if tunnel.takes("direct") and (taken := time.monotonic() - began) < LIMIT_SECONDS:
            return taken
    return None


def try_often(run: Run, pair: list[Machine], tunnel: Overlay | Tailscale, tries: int) -> None:
    outcomes = (seconds_to_direct(pair, tunnel) for _ in range(tries))
    found = [seconds for seconds in outcomes if seconds is not None]
    for seconds in found:
        run.add(f"hard_nat_direct_s.{tunnel.name}", seconds)
    run.add(f"hard_nat_direct_share.{tunnel.name}", len(found) / tries)


def measure(run: Run, lab: Lab) -> None:
    with machines(lab) as fleet:
        nodes = [join_overlay(lab, fleet(nat="hard")), join_overlay(lab, fleet(nat="easy"))]
        pair = [node.machine for node in nodes]
        for node in nodes:
            node.configure("portProbing: true")
            node.machine.network.nft(contenders.APART)
        try_often(run, pair, contenders.overlay(*nodes), TRIES)
        if have(*TAILSCALE_BINARIES):
            try_often(run, pair, contenders.tailscale(run, pair, fleet(site="control")), ROUNDS)
