"""Throughput, delay and recovery of the overlay, beside wireguard-go and Tailscale."""

import json
import re
import socket
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

from bench import contenders
from bench.contenders import TAILSCALE_BINARIES, WIREGUARD_GO, Overlay, PathKind, Tailscale, Tunnel
from bench.harness import ROUNDS, Process, Run, have, machines, milliseconds, turns
from lab import host, routers
from lab.fleet import Fleet
from lab.host import TESTS, LabError, wait_for
from lab.instance import Lab
from lab.machine import Machine
from support.overlay_cluster import OverlayNode, join_overlay
from support.streams import NetEndpoint, connected, on_lan, receive

LONG, SHORT, PINGS = 5, 2, 100
PORTS = range(5201, 5209)
POD_PORT = 5300


def iperf(client: Machine, target: str, *flags: str, inside: tuple[str, ...] = ()) -> Any:
    command = ("iperf3", "--json", f"--time={SHORT}", "--client", target, *flags)

    def finished() -> Any:
        result = json.loads(client.run(*inside, *command, check=False).stdout)
        # The end of the last run may still be on its way, after a change of path.
        if "server is busy" in result.get("error", ""):
            return None
        if "error" in result:
            raise LabError(f"iperf3 to {target} failed: {result['error']}")
        return result["end"]

    return wait_for("iperf3's server to be free", finished, 120)


def gigabits(result: Any) -> float:
    sums = ("sum_received", "sum_received_bidir_reverse")
    return sum(float(result[key]["bits_per_second"]) for key in sums if key in result) / 1e9


def ping(client: Machine, target: str) -> float:
    output = client.run("ping", f"-c{PINGS}", "-i0.02", target).stdout
    return statistics.median(float(each) for each in re.findall(r"time=([\d.]+) ms", output))


def request_times(client: Machine, server: Machine, target: str) -> list[float]:
    """Milliseconds for 64 bytes each way on an open connection, 50 times a second."""
    times = []
    with connected(on_lan(client), NetEndpoint(server.network.path, target)) as ends:
        for end in ends:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for _ in range(PINGS):
            time.sleep(0.02)
            began = time.monotonic()
            for sender, receiver in (ends, ends[::-1]):
                sender.sendall(bytes(64))
                receive(receiver, 64)
            times.append((time.monotonic() - began) * 1000)
    return times


def under_load(pair: list[Machine], target: str, *flags: str) -> tuple[float, float]:
    """The median time of a request beside 8 streams, and their Gbit/s."""
    stream_flags = ("--parallel=8", f"--time={LONG}", *flags)
    with ThreadPoolExecutor(1) as pool:
        streams = pool.submit(iperf, pair[0], target, *stream_flags)
        time.sleep(1)
        times = request_times(pair[0], pair[1], target)
    return statistics.median(times), gigabits(streams.result())


def first_answer(target: str) -> str:
    return f"ping -c1 -i0.01 -w60 {target}"


def require(path: PathKind, client: Machine, tunnel: Overlay | Tailscale) -> None:
    def settled() -> bool:
        answer = client.run("ping", "-c1", "-W1", tunnel.target, check=False)
        return "time=" in answer.stdout and tunnel.takes(path)

    wait_for(f"{tunnel.name} to take a {path} path", settled, 120)


def relays_of(tunnel: Overlay | Tailscale) -> list[PathKind]:
    if isinstance(tunnel, Tailscale) and not tunnel.may_use_peer_relay():
        print("testcontrol grants no peer relay: those results are null", file=sys.stderr)
        return ["tcp_relay"]
    return ["tcp_relay", "udp_relay"]


@contextmanager
def choosing(relay: PathKind, client: Machine, tunnel: Overlay | Tailscale) -> Iterator[None]:
    """Puts a pair that has no direct path on that relay."""
    with ExitStack() as conditions:
        if isinstance(tunnel, Tailscale) and relay == "udp_relay":
            conditions.enter_context(tunnel.peer_relay())
        if isinstance(tunnel, Overlay) and relay == "tcp_relay":
            conditions.enter_context(routers.udp_blocked(client.link.site))
        require(relay, client, tunnel)
        yield


def direct(run: Run, pair: list[Machine], tunnel: Tunnel) -> None:
    name, target, client = tunnel.name, tunnel.target, pair[0]
    run.add(f"ping_ms.{name}", ping(client, target))
    run.add(f"tcp_gbit.{name}", gigabits(iperf(client, target, f"--time={LONG}")))
    alone = iperf(client, target, "--parallel=8", f"--time={LONG}")
    run.add(f"eight_streams_gbit.{name}", gigabits(alone))
    for kind, flags in (("loaded", ()), ("loaded_cubic", ("--congestion=cubic",))):
        rtt, speed = under_load(pair, target, *flags)
        run.add(f"{kind}_rtt_ms.{name}", rtt)
        run.add(f"{kind}_gbit.{name}", speed)
    run.add(f"both_ways_gbit.{name}", gigabits(iperf(client, target, "--bidir")))
    small = iperf(client, target, "--udp", "--length=64", "--bitrate=0")["sum_received"]
    run.add(f"small_udp_kpps.{name}", small["bytes"] / 64 / small["seconds"] / 1000)


def roaming(run: Run, client: Machine, server: Machine, tunnel: Overlay | Tailscale) -> None:
    name, target = tunnel.name, tunnel.target
    require("direct", client, tunnel)
    with routers.udp_cut(client.link.site, server.link.site):
        began = time.monotonic()
        client.sh(first_answer(target))
        run.add(f"failover_s.{name}", time.monotonic() - began)
        for path in relays_of(tunnel):
            with choosing(path, client, tunnel):
                key = "relay_gbit" if path == "udp_relay" else "tcp_relay_gbit"
                run.add(f"{key}.{name}", gigabits(iperf(client, target, f"--time={LONG}")))
                rtt, _ = under_load([client, server], target)
                run.add(f"loaded_{path}_rtt_ms.{name}", rtt)
    for machine in (client, server):
        machine.run("systemctl", "restart", tunnel.unit)
    wait_for(f"{name} to connect", tunnel.is_connected)
    # A first handshake that finds the far side not yet on its relay would cost WireGuard's 5 s.
    time.sleep(2)
    run.add(f"first_packet_ms.{name}", *milliseconds(client, first_answer(target)))


def nsenter(member: OverlayNode, pod: NetEndpoint) -> tuple[str, ...]:
    return ("nsenter", f"--net={pod.namespace.removeprefix(str(member.machine.root))}")


def serve(machine: Machine, port: int, inside: tuple[str, ...] = ()) -> None:
    machine.run("systemd-run", *inside, "iperf3", "--server", f"--port={port}")
    wait_for("iperf3", lambda: machine.run(*inside, "ss", "-Hltn", "sport", str(port)).stdout)


def eight_peers(run: Run, fleet: Fleet, client: OverlayNode, server: OverlayNode) -> None:
    senders = [client]
    for port in PORTS[1:]:
        serve(server.machine, port)
        senders.append(join_overlay(fleet.lab, fleet(site="client")))
        senders[-1].machine.sh("systemctl stop nodegraft kubelet containerd")

    def send(sender: OverlayNode, port: int) -> float:
        flags = (f"--port={port}", f"--time={LONG}")
        return gigabits(iperf(sender.machine, server.address, *flags))

    for _ in range(ROUNDS):
        with ThreadPoolExecutor(len(PORTS)) as pool:
            list(pool.map(lambda sender: sender.wait_for_path(server, "direct"), senders))
            run.add("eight_peers_gbit.nodegraft", sum(pool.map(send, senders, PORTS)))


def cipher(run: Run) -> None:
    [binary] = TESTS.parent.glob("target/*/release/nodegraft-bench-cipher")
    for key, speed in zip(("encrypt", "decrypt"), host.run(binary).split(), strict=True):
        run.add(f"cipher_gbit.{key}", float(speed))


def measure(run: Run, lab: Lab) -> None:
    with machines(lab) as fleet:
        client, server = (join_overlay(lab, fleet(site=name)) for name in ("client", "server"))
        pair = [client.machine, server.machine]
        for machine in pair:
            machine.network.nft(contenders.APART)
        tunnels: list[Tunnel] = [contenders.overlay(client, server)]
        if have(WIREGUARD_GO):
            tunnels.append(contenders.wireguard_go(run, pair))
        if have(*TAILSCALE_BINARIES):
            tunnels.append(contenders.tailscale(run, pair, fleet(site="control")))
        serve(server.machine, PORTS[0])
        serve(server.machine, POD_PORT, nsenter(server, server.pod))
        from_pod = nsenter(client, client.pod)

        for tunnel in turns(tunnels):
            if isinstance(tunnel, Overlay | Tailscale):
                require("direct", client.machine, tunnel)
            direct(run, pair, tunnel)
            peaks = (Process.of(machine, tunnel.unit).megabytes("VmHWM") for machine in pair)
            run.add(f"peak_mb.{tunnel.name}", max(peaks))
            if isinstance(tunnel, Overlay):
                pods = iperf(pair[0], server.pod.address, f"--port={POD_PORT}", inside=from_pod)
                run.add("pod_to_pod_gbit.nodegraft", gigabits(pods))
                cipher(run)
            if isinstance(tunnel, Overlay | Tailscale):
                roaming(run, client.machine, server.machine, tunnel)
            else:
                # The others have restarted, so each peak of memory is that of one round.
                contenders.wireguard_go(run, pair)
        eight_peers(run, fleet, client, server)
