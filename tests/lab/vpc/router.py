"""The VPC's router, through which every packet between two of its machines passes too."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from ipaddress import IPv4Network
from pathlib import Path
from socketserver import StreamRequestHandler, UnixStreamServer

from fake_aws.network import Interface, RouteTable, Snapshot
from lab import addresses as at
from lab.network import Link, Site, tune
from lab.routers import dropping
from lab.vpc import plan

KERNEL_TABLES = {plan.MAIN_TABLE: 100, plan.BALANCER_TABLE: 101}
INTERNET = str(plan.PUBLIC[1])
NAT_GATEWAY = str(plan.PUBLIC[2])
TRANSIT = IPv4Network("169.254.100.0/30")
GATEWAYS = {plan.INTERNET_GATEWAY: INTERNET, plan.TRANSIT_GATEWAY: str(TRANSIT[1])}

# A site behind a NAT arrives under its public address, and so has no way in.
OUTSIDE_RULES = f"""
flush chain ip lab overlay_only_through_a_hub
table ip lab {{
    chain overlay_only_through_a_hub {{
        iifname wan ip saddr {{ {at.OVERLAY_NODES}, {at.OVERLAY_PODS} }} drop
    }}
    chain forward {{
        type filter hook forward priority filter;
        oifname transit ip saddr != {{ {plan.SITES}, {plan.SITE_PODS} }} drop
    }}
}}
"""

RULES = f"""
table ip vpc {{
    map inward {{ type ipv4_addr : ipv4_addr; }}
    map outward {{ type ipv4_addr : ipv4_addr; }}
    chain checks {{ type filter hook forward priority filter - 1; }}
    chain endpoint {{ type filter hook prerouting priority raw; }}
    chain forward {{
        type filter hook forward priority filter;
        oifname internet ip daddr 10.0.0.0/8 ct status ! dnat drop
        oifname internet ip saddr != {plan.NETWORK} drop
    }}
    chain arrive {{ type nat hook prerouting priority dstnat; dnat to ip daddr map @inward; }}
    chain leave {{
        type nat hook postrouting priority srcnat;
        oifname internet snat to ip saddr map @outward
        oifname internet masquerade
    }}
    chain silence {{
        type filter hook output priority filter;
        icmp type destination-unreachable icmp code != frag-needed drop
    }}
}}
"""


@dataclass(frozen=True)
class Subnet(Site):
    """Both subnets are on one bridge, whose ports can reach nothing but the router."""

    @property
    def lan(self) -> IPv4Network:
        return (plan.MAIN_SUBNET, plan.BALANCER_SUBNET)[self.index]

    def route_pods(self, pods: IPv4Network, machine: str) -> None:
        pass


@dataclass(frozen=True)
class Attachment(Link):
    """An instance's network interface, which has a public address too."""

    @property
    def address(self) -> str:
        return str(self.site.lan[1024 + self.index])

    @property
    def source_address(self) -> str:
        return str(plan.PUBLIC[10 + self.index])

    @property
    def pod_network(self) -> IPv4Network:
        return plan.CLOUD_PODS

    @property
    def interface(self) -> Interface:
        number = f"0c0ffee{self.index:010x}"
        return Interface(f"eni-{number}", plan.ID, f"i-{number}", self.mac, self.address)

    def plug_in(self, holder: int) -> None:
        super().plug_in(holder)
        self.site.router.ip(f"link set {self.port} type bridge_slave isolated on")
        pair = (self.source_address, self.address)
        self.site.router.nft(
            f"add element ip vpc inward {{ {' : '.join(pair)} }}\n"
            f"add element ip vpc outward {{ {' : '.join(pair[::-1])} }}\n"
        )

    @contextmanager
    def partitioned(self, *others: str) -> Iterator[None]:
        """Lose what passes between it and these addresses, or with none, all its packets."""
        matches = [f"ether saddr {self.mac}", f"rt ip nexthop {self.address}"]
        if others:
            listed = f"{{ {', '.join(others)} }}"
            matches = [f"{matches[0]} ip daddr {listed}", f"{matches[1]} ip saddr {listed}"]
        with dropping(self.site.router, f"partition{self.index}", "forward", *matches):
            yield


def create_router(subnet: Subnet) -> None:
    cloud = subnet.cloud
    router = subnet.router
    router.create()
    tune(router, forward=True)
    cloud.ip(
        *(
            f"link add {name} up type veth peer name {name} netns {router.holder.pid}"
            for name in ("internet", "transit")
        ),
        f"address add {INTERNET}/30 dev internet",
        f"address add {TRANSIT[1]}/30 dev transit",
    )
    router.ip(
        *(f"link set {name} up" for name in ("lo", "internet", "transit")),
        f"address add {NAT_GATEWAY}/30 dev internet",
        f"address add {TRANSIT[2]}/30 dev transit",
        "link add lan address 02:00:00:00:00:04 up type bridge",
        *(f"address add {each[1]}/20 dev lan" for each in (plan.MAIN_SUBNET, plan.BALANCER_SUBNET)),
        f"rule add priority 10 to {plan.NETWORK} lookup main",
        f"rule add priority 11 from {plan.BALANCER_SUBNET} lookup 101",
        "rule add priority 12 lookup 100",
        "ntable change name arp_cache dev lan proxy_delay 0",
    )
    settings = ["lan.proxy_arp=1", "lan.proxy_arp_pvlan=1"]
    settings += ("all.send_redirects=0", "lan.send_redirects=0")
    router.run("sysctl", "--write", *(f"net.ipv4.conf.{each}" for each in settings))
    router.nft(RULES)
    private = (plan.NETWORK, at.OVERLAY_NODES, at.OVERLAY_PODS)
    cloud.ip(
        f"route add {plan.PUBLIC} via {NAT_GATEWAY}",
        *(f"route add {each} via {TRANSIT[2]}" for each in private),
    )
    cloud.nft(OUTSIDE_RULES)


class Follower(UnixStreamServer):
    """Makes the router's routes and checks those that the fake AWS tells it of."""

    def __init__(self, path: Path, subnet: Subnet) -> None:
        super().__init__(str(path), Change)
        self.subnet = subnet
        self.routes: dict[str, str] = {}
        self.checks = ""

    def follow(self, tables: list[RouteTable], interfaces: list[Interface]) -> None:
        hops = GATEWAYS | {each.id: each.address for each in interfaces}
        routes = {prefix: each.address for each in interfaces for prefix in each.prefixes}
        for table in tables:
            for destination, target in table.routes.items():
                if target != "local" and "/" in destination:
                    routes[f"{destination} table {KERNEL_TABLES[table.id]}"] = hops.get(target, "")
        changes = [f"route delete {each}" for each in self.routes.keys() - routes.keys()]
        changes += [
            f"route replace {route} via {hop}" if hop else f"route replace blackhole {route}"
            for route, hop in routes.items() - self.routes.items()
        ]
        if changes:
            self.subnet.router.ip(*changes)
        checks = "".join(check(each) for each in interfaces if each.source_dest_check)
        if checks != self.checks:
            self.subnet.router.nft(f"flush chain ip vpc checks\n{checks}")
        self.routes = routes
        self.checks = checks


def check(interface: Interface) -> str:
    own = f"{{ {', '.join([interface.address, *interface.prefixes])} }}"
    return (
        f"add rule ip vpc checks ether saddr {interface.mac} ip saddr != {own} drop\n"
        f"add rule ip vpc checks rt nexthop {interface.address} ip daddr != {own} drop\n"
    )


class Change(StreamRequestHandler):
    server: Follower

    def handle(self) -> None:
        snapshot = Snapshot.from_json(self.rfile.readline())
        self.server.follow(snapshot.route_tables, snapshot.interfaces)
        self.wfile.write(b"\n")
