"""The wiring: machines on a site's LAN, its router on a WAN, and the servers beyond that."""

import json
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network
from pathlib import Path
from typing import Literal

from lab import addresses as at
from lab.process import Daemon, Namespace

Nat = Literal["none", "easy", "hard", "no-udp"]

SITE_PREFIX = 20
MAX_SITES = 250
MAX_MACHINES = 4000

CLOUD_RULES = f"""
table ip lab {{
    set metadata_clients {{ type ipv4_addr; }}
    chain overlay_only_through_a_hub {{
        type filter hook prerouting priority raw;
        iifname wan ip saddr {{ {at.OVERLAY_NODES}, {at.OVERLAY_PODS} }} drop
        iifname wan ip daddr {{ {at.OVERLAY_NODES}, {at.OVERLAY_PODS} }} drop
    }}
    chain input {{
        type filter hook input priority filter;
        ip daddr {at.SILENT} drop
        ip daddr {at.UNREACHABLE} reject with icmp type host-unreachable
        ip daddr {at.METADATA} ip saddr != @metadata_clients drop
    }}
}}
"""

ROUTER_RULES = f"""
table ip lab {{
    set metadata_senders {{ type ipv4_addr; flags dynamic; size 65535; }}
    chain count {{
        type filter hook prerouting priority raw;
        ip daddr {at.METADATA} update @metadata_senders {{ ip saddr counter }}
    }}
}}
"""

# Unsolicited input is dropped before conntrack confirms it, or it would take the mapping's port.
NAT_RULES = """
table ip translation {{
    chain postrouting {{ type nat hook postrouting priority srcnat; oifname wan {masquerade}; }}
    chain input {{ type filter hook input priority filter; iifname wan ct state new drop; }}
    chain forward {{
        type filter hook forward priority filter;
        iifname wan ct status dnat accept
        iifname wan ct state != {{ established, related }} drop
        {extra}
    }}
}}
"""


def subnet(network: IPv4Network, prefix: int, index: int) -> IPv4Network:
    return IPv4Network((network[index << (32 - prefix)], prefix))


def tune(namespace: Namespace, *, forward: bool) -> None:
    """A new namespace starts with the host's IPv4 settings, which must not matter."""
    settings = [f"net.ipv4.ip_forward={int(forward)}"]
    settings += [f"net.ipv4.conf.{each}.rp_filter=0" for each in ("all", "default")]
    if forward:
        settings += ["net.bridge.bridge-nf-call-iptables=0", "net.ipv4.icmp_ratemask=0"]
    namespace.run("sysctl", "--ignore", "--write", *settings)


def create_cloud(cloud: Namespace) -> None:
    cloud.create()
    tune(cloud, forward=True)
    cloud.ip(
        "link set lo up",
        *(f"address add {address}/32 dev lo" for address in at.SERVERS),
        "link add wan address 02:00:00:00:00:01 up type bridge",
        f"address add {at.WAN_GATEWAY}/{at.WAN.prefixlen} dev wan",
        "link add lan address 02:00:00:00:00:03 up type bridge",
        f"address add {at.CONTROL_PLANE}/{at.VPC.prefixlen} dev lan",
    )
    cloud.nft(CLOUD_RULES)


@dataclass(frozen=True)
class Site:
    directory: Path
    cloud: Namespace
    index: int
    nat: Nat
    network: str | None = None
    """A /20 for its LAN, in place of one that no other network has."""

    @property
    def router(self) -> Namespace:
        return Namespace(Daemon(self.directory / "router.pid"))

    @property
    def lan(self) -> IPv4Network:
        return IPv4Network(self.network or subnet(at.NODES, SITE_PREFIX, self.index))

    @property
    def public_address(self) -> str:
        moved = self.directory / "public-address"
        return moved.read_text() if moved.exists() else str(at.WAN[self.index + 1])

    @property
    def lan6(self) -> IPv6Network | None:
        """Set by `routers.give_ipv6`."""
        record = self.directory / "ipv6"
        return IPv6Network(record.read_text()) if record.exists() else None

    def route_pods(self, pods: IPv4Network, machine: str) -> None:
        self.router.ip(f"route replace {pods} via {machine}")
        if self.nat == "none":
            self.cloud.ip(f"route replace {pods} via {self.public_address}")

    def create(self) -> None:
        router = self.router
        port = f"site{self.index}"
        router.create()
        tune(router, forward=True)
        self.cloud.ip(
            f"link add {port} master wan up type veth peer name wan netns {router.holder.pid}"
        )
        router.ip(
            "link set lo up",
            "link set wan up",
            f"address add {self.public_address}/{at.WAN.prefixlen} dev wan",
            f"route add default via {at.WAN_GATEWAY}",
            "link add lan address 02:00:00:00:00:02 up type bridge",
            f"address add {self.lan[1]}/{SITE_PREFIX} dev lan",
        )
        router.nft(ROUTER_RULES)
        if self.nat == "none":
            self.cloud.ip(f"route add {self.lan} via {self.public_address}")
            return
        masquerade = "masquerade fully-random" if self.nat == "hard" else "masquerade"
        no_udp = f"oifname wan ip protocol udp ip daddr != {at.DNS} drop"
        extra = no_udp if self.nat == "no-udp" else ""
        router.nft(NAT_RULES.format(masquerade=masquerade, extra=extra))


@dataclass(frozen=True)
class Vpc(Site):
    """The hubs' network, whose router is the control plane itself. It has no pods."""

    index: int = 0
    nat: Nat = "none"

    @property
    def router(self) -> Namespace:
        return self.cloud

    @property
    def lan(self) -> IPv4Network:
        return at.VPC

    def route_pods(self, pods: IPv4Network, machine: str) -> None:
        pass


@dataclass(frozen=True)
class Link:
    """A machine's attachment to its LAN. `index` is never used twice in a lab."""

    site: Site
    index: int

    @property
    def address(self) -> str:
        return str(self.site.lan[10 + self.index])

    @property
    def address6(self) -> str | None:
        lan = self.site.lan6
        return str(lan[10 + self.index]) if lan else None

    @property
    def source_address(self) -> str:
        return self.address if self.site.nat == "none" else self.site.public_address

    @property
    def pod_network(self) -> IPv4Network:
        return subnet(at.PODS, 24, self.index)

    @property
    def port(self) -> str:
        return f"machine{self.index}"

    @property
    def mac(self) -> str:
        return "02:00:00:01:" + self.index.to_bytes(2).hex(":")

    def plug_in(self, holder: int) -> None:
        self.site.router.ip(
            f"link add {self.port} master lan up type veth"
            f" peer name eth0 address {self.mac} netns {holder}"
        )

    def connect(self, machine: Namespace) -> None:
        site = self.site
        tune(machine, forward=False)
        self.plug_in(machine.holder.pid)
        machine.ip(
            "link set lo up",
            "link set eth0 up",
            f"address add {self.address}/{site.lan.prefixlen} dev eth0",
            f"route add default via {site.lan[1]}",
        )
        if site.lan6:
            machine.ip(
                f"address add {self.address6}/{site.lan6.prefixlen} dev eth0 nodad",
                f"route add default via {site.lan6[1]}",
            )
        site.route_pods(self.pod_network, self.address)

    def disconnect(self) -> None:
        links = json.loads(self.site.router.run("ip", "-json", "link"))
        if any(link["ifname"] == self.port for link in links):
            self.site.router.ip(f"link delete {self.port}")

    def metadata_packets(self) -> int:
        listing = self.site.router.run("nft", "--json", "list set ip lab metadata_senders")
        senders = [
            each["elem"] for each in json.loads(listing)["nftables"][1]["set"].get("elem", [])
        ]
        return sum(each["counter"]["packets"] for each in senders if each["val"] == self.address)
