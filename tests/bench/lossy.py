"""One stream over a long link that loses packets: direct, and by the relay over UDP and TCP."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from bench.harness import Run, machines, turns
from bench.tunnel import PORTS, gigabits, iperf, ping, serve
from lab import routers
from lab.instance import Lab
from lab.long_link import long_link
from lab.machine import Machine
from support.overlay_cluster import UNIT, OverlayNode, join_overlay

ROUND_TRIP_MS, LOSS_PERCENT = 40, 1
PATHS = ("direct", "udp_relay", "tcp_relay")
# CUBIC's start is left out, and so many seconds see about fifty losses.
STREAM = ("--congestion=cubic", "--omit=3", "--time=20")


def use_cubic(machine: Machine) -> None:
    """For the TCP relay's own connection, since the host's default may be BBR."""
    machine.network.ip(f"route change default via {machine.link.site.lan[1]} congctl cubic")


@contextmanager
def taking(path: str, client: OverlayNode, server: OverlayNode) -> Iterator[None]:
    with ExitStack() as cuts:
        if path == "direct":
            client.wait_for_path(server, "direct")
        else:
            cuts.enter_context(routers.udp_cut(client.site, server.site))
            if path == "tcp_relay":
                cuts.enter_context(routers.udp_blocked(client.site))
            client.wait_for_relay(server, "udp" if path == "udp_relay" else "tcp")
        yield


def measure(run: Run, lab: Lab) -> None:
    with machines(lab) as fleet:
        client, server = (join_overlay(lab, fleet(site=name)) for name in ("client", "server"))
        for machine in (client.machine, server.machine, lab.hub.machine):
            use_cubic(machine)
        lab.hub.machine.run("systemctl", "restart", "nodegraft-hub")
        for node in (client, server):
            node.machine.run("systemctl", "restart", UNIT)
            node.wait_for_hub()
        serve(server.machine, PORTS[0])
        with long_link(client.site, ROUND_TRIP_MS, LOSS_PERCENT):
            for path in turns(PATHS):
                with taking(path, client, server):
                    run.add(f"lossy_ping_ms.{path}", ping(client.machine, server.address))
                    stream = iperf(client.machine, server.address, *STREAM)
                    run.add(f"lossy_mbit.{path}", 1000 * gigabits(stream))
                    [sender] = (each["sender"] for each in stream["streams"])
                    run.add(f"lossy_loaded_rtt_ms.{path}", sender["mean_rtt"] / 1000)
