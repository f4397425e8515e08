"""One stream over a long link that loses packets: direct, and by the relay over UDP and TCP."""

from collections.abc import Iterator
from contextlib import contextmanager

from bench import contenders
from bench.contenders import TAILSCALE_BINARIES, Overlay, PathKind, Tailscale
from bench.harness import Run, have, machines, turns
from bench.tunnel import PORTS, choosing, gigabits, iperf, ping, relays_of, require, serve
from lab import routers
from lab.instance import Lab
from lab.long_link import long_link
from lab.machine import Machine
from support.overlay_cluster import UNIT, join_overlay

ROUND_TRIP_MS, LOSS_PERCENT = 40, 1
# CUBIC's start is left out, and so many seconds see about fifty losses.
STREAM = ("--congestion=cubic", "--omit=3", "--time=20")


def use_cubic(machine: Machine) -> None:
    """For the TCP relay's own connection, since the host's default may be BBR."""
    machine.network.ip(f"route change default via {machine.link.site.lan[1]} congctl cubic")
    # Tailscale dials its relay at this address.
    machine.network.ip("route replace local 127.0.0.1 dev lo table local congctl cubic")


@contextmanager
def taking(path: PathKind, pair: list[Machine], tunnel: Overlay | Tailscale) -> Iterator[None]:
    client, server = pair
    if path == "direct":
        require(path, client, tunnel)
        yield
    else:
        with routers.udp_cut(client.link.site, server.link.site), choosing(path, client, tunnel):
            yield


def stream(run: Run, client: Machine, target: str, key: str) -> None:
    run.add(f"lossy_ping_ms.{key}", ping(client, target))
    result = iperf(client, target, *STREAM)
    run.add(f"lossy_mbit.{key}", 1000 * gigabits(result))
    [sender] = (each["sender"] for each in result["streams"])
    run.add(f"lossy_loaded_rtt_ms.{key}", sender["mean_rtt"] / 1000)


def measure(run: Run, lab: Lab) -> None:
    with machines(lab) as fleet:
        client, server = (join_overlay(lab, fleet(site=name)) for name in ("client", "server"))
        for machine in (client.machine, server.machine, lab.hub.machine):
            use_cubic(machine)
        lab.hub.machine.run("systemctl", "restart", "nodegraft-hub")
        for node in (client, server):
            node.machine.run("systemctl", "restart", UNIT)
            node.wait_for_hub()
            node.machine.network.nft(contenders.APART)
        pair = [client.machine, server.machine]
        tunnels: dict[str, Overlay | Tailscale] = {"": contenders.overlay(client, server)}
        if have(*TAILSCALE_BINARIES):
            control = fleet(site="control")
            use_cubic(control)
            tunnels["tailscale_"] = contenders.tailscale(run, pair, control)
        serve(server.machine, PORTS[0])
        with long_link(client.site, ROUND_TRIP_MS, LOSS_PERCENT):
            for prefix, tunnel in tunnels.items():
                paths: list[PathKind] = ["direct", *relays_of(tunnel)]
                for path in turns(paths):
                    with taking(path, pair, tunnel):
                        stream(run, client.machine, tunnel.target, prefix + path)
