"""Three tunnels between the same two machines."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from bench.harness import Run
from lab.host import LabError, wait_for
from lab.machine import Machine
from support.aws_tools import copy_binaries
from support.overlay_cluster import PORT, UNIT, OverlayNode

PathKind = Literal["direct", "udp_relay", "tcp_relay"]

WIREGUARD_GO = "wireguard-go"
TAILSCALE_BINARIES = ("tailscaled", "tailscale", "testcontrol")
TAILSCALE_PORT = PORT + 1
PEER_RELAY_PORT = PORT + 2

# Each would take another's tunnel for a LAN, and run inside it.
APART = f"""
table inet apart {{
    chain output {{
        type filter hook output priority filter;
        oifname != eth0 oifname != lo udp dport {{ {PORT}, {TAILSCALE_PORT} }} drop
    }}
}}
"""


@dataclass(frozen=True)
class Tunnel:
    name: str
    unit: str
    target: str
    """The server's address inside it."""


@dataclass(frozen=True)
class Overlay(Tunnel):
    pair: tuple[OverlayNode, OverlayNode]

    def _views(self) -> list[dict[str, object]]:
        return [near.peer(far.name) or {} for near, far in (self.pair, self.pair[::-1])]

    def takes(self, path: PathKind) -> bool:
        ways = {(view.get("path"), view.get("relay_protocol")) for view in self._views()}
        return ways == {(path, None) if path == "direct" else ("relay", path.split("_")[0])}

    def is_connected(self) -> bool:
        return all("no hub" not in str(view.get("reason", "no hub")) for view in self._views())


def overlay(client: OverlayNode, server: OverlayNode) -> Overlay:
    return Overlay("nodegraft", UNIT, server.address, (client, server))


def wireguard_go(run: Run, pair: list[Machine]) -> Tunnel:
    """Starts it, or starts it anew."""
    addresses, port, control = ("192.168.77.1", "192.168.77.2"), 51820, "/run/wireguard/wg0.sock"
    keys = [X25519PrivateKey.generate() for _ in pair]
    for own, other in ((0, 1), (1, 0)):
        machine = pair[own]
        machine.run("systemctl", "stop", WIREGUARD_GO, check=False)
        machine.run("rm", "-f", control)
        copy_binaries(machine, WIREGUARD_GO)
        unit = ("--collect", f"--unit={WIREGUARD_GO}")
        machine.run("systemd-run", *unit, WIREGUARD_GO, "--foreground", "wg0")
        wait_for("wireguard-go to start", (machine.root / control.lstrip("/")).exists)
        settings = (
            "set=1",
            f"private_key={keys[own].private_bytes_raw().hex()}",
            f"listen_port={port}",
            f"public_key={keys[other].public_key().public_bytes_raw().hex()}",
            f"endpoint={pair[other].address}:{port}",
            f"allowed_ip={addresses[other]}/32",
        )
        answer = machine.run("nc", "-NU", control, stdin="\n".join(settings) + "\n\n").stdout
        if "errno=0" not in answer:
            raise LabError(f"wireguard-go refused its settings: {answer}")
        machine.sh(f"ip address add {addresses[own]}/24 dev wg0; ip link set wg0 mtu 1420 up")
    run.identify(pair[0], WIREGUARD_GO, "--version")
    return Tunnel("wireguard_go", WIREGUARD_GO, addresses[1])


@dataclass(frozen=True)
class Tailscale(Tunnel):
    pair: list[Machine]
    control: Machine

    def _views(self) -> list[dict[str, object]]:
        views = []
        for near, far in (self.pair, self.pair[::-1]):
            text = near.run("tailscale", "status", "--json", check=False).stdout
            peers = json.loads(text or "{}").get("Peer") or {}
            by_name = {peer["HostName"]: peer for peer in peers.values()}
            views.append(by_name.get(far.name, {}))
        return views

    def takes(self, path: PathKind) -> bool:
        def path_of(view: dict[str, object]) -> PathKind:
            if view.get("PeerRelay"):
                return "udp_relay"
            return "direct" if view.get("CurAddr") else "tcp_relay"

        return all(path_of(view) == path for view in self._views())

    def may_use_peer_relay(self) -> bool:
        """Only if the control server grants it."""
        servers = self.pair[0].sh("tailscale debug peer-relay-servers")
        return self.control.sh("tailscale ip -4") in servers

    @contextmanager
    def peer_relay(self) -> Iterator[None]:
        endpoint = f"--relay-server-static-endpoints={self.control.address}:{PEER_RELAY_PORT}"
        self.control.run("tailscale", "set", f"--relay-server-port={PEER_RELAY_PORT}", endpoint)
        try:
            yield
        finally:
            self.control.run("tailscale", "set", "--relay-server-port=")

    def is_connected(self) -> bool:
        return all(view.get("Relay") for view in self._views())


def translate(machine: Machine, hook: str, ports: str, to: str) -> None:
    """Tailscale's test server is always at 127.0.0.1, so the kernel takes its ports elsewhere."""
    machine.network.run("sysctl", "--write", "net.ipv4.conf.all.route_localnet=1")
    machine.network.nft(f"""
table ip control {{
    chain there {{
        type nat hook {hook} priority -100;
        fib daddr type local meta l4proto {{ tcp, udp }} th dport {{ {ports} }} dnat to {to}
    }}
    chain back {{
        type nat hook postrouting priority 100;
        ip saddr 127.0.0.1 oifname eth0 masquerade
    }}
}}
""")


def tailscale(run: Run, pair: list[Machine], control: Machine) -> Tailscale:
    """`control` gets the control server, STUN and both kinds of relay."""
    copy_binaries(control, "testcontrol")
    control.run("systemd-run", "-ETS_DEBUG_DERP_PER_CLIENT_SEND_QUEUE_DEPTH=1024", "testcontrol")
    wait_for("the control server", lambda: control.sh("ss -Hltn sport 9911"))
    ports = ", ".join(re.findall(r":(\d+) .*testcontrol", control.sh("ss -Hltunp")))
    translate(control, "prerouting", ports, "127.0.0.1")
    for machine in pair:
        translate(machine, "output", ports, control.address)
    for machine in (control, *pair):
        copy_binaries(machine, "tailscaled", "tailscale")
        flags = (
            f"--port={TAILSCALE_PORT}",
            "--no-logs-no-support",
            "--statedir=/var/lib/tailscale",
        )
        unit = ("--unit=tailscaled", "-pType=notify", "-ETS_DEBUG_MTU=1420")
        machine.run("systemd-run", *unit, "tailscaled", *flags)
        machine.sh(
            "tailscale up --login-server=http://127.0.0.1:9911 --timeout=60s"
            f" --netfilter-mode=off --accept-dns=false --hostname={machine.name}"
        )
    run.identify(pair[0], "tailscaled", "--version")
    return Tailscale("tailscale", "tailscaled", pair[1].sh("tailscale ip -4"), pair, control)
