"""The VPC's router, through which every packet between two of its machines passes too."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from ipaddress import IPv4Network

from fake_aws.network import Interface
from lab import addresses as at
from lab.network import Link, Site, tune
from lab.routers import dropping
from lab.vpc import plan
from lab.vpc.rules import MAX_TABLES, kernel_table, listed

# A site behind a NAT arrives under its public address, and so has no way in.
OUTSIDE_RULES = """
flush chain ip lab overlay_only_through_a_hub
table ip lab {{
    chain overlay_only_through_a_hub {{
        iifname wan ip saddr {overlay} ip saddr != {sites} drop
    }}
    chain forward {{
        type filter hook forward priority filter;
        oifname transit ip saddr != {sites} drop
    }}
}}
"""

# The metadata service tells instances apart by their private addresses.
RULES = f"""
table ip vpc {{
    map endpoints {{ type ipv4_addr : ipv4_addr; }}
    chain endpoint {{ type filter hook prerouting priority raw; }}
    chain public_access_cidrs {{ type filter hook prerouting priority raw; }}
    chain forward {{
        type filter hook forward priority filter;
        iifname internet oifname internet drop
        oifname internet ip daddr {listed(plan.PRIVATE_RANGES)} ct status ! dnat drop
        oifname internet ip saddr != {plan.NETWORK} drop
    }}
    chain arrive {{
        type nat hook prerouting priority dstnat;
        iifname internet dnat to ip daddr map @endpoints
    }}
    chain leave {{
        type nat hook postrouting priority srcnat;
        oifname internet ip daddr != {at.METADATA} snat to {plan.NAT_ADDRESS}
    }}
    chain silence {{
        type filter hook output priority filter;
        icmp type destination-unreachable icmp code != frag-needed drop
    }}
}}
"""


@dataclass(frozen=True)
class Subnet(Site):
    """All subnets are on one bridge, whose ports can reach nothing but the router."""

    @property
    def lan(self) -> IPv4Network:
        return plan.SUBNETS[self.index]

    def route_pods(self, pods: IPv4Network, machine: str) -> None:
        pass


@dataclass(frozen=True)
class Attachment(Link):
    """An instance's network interface."""

    interface: Interface

    @property
    def address(self) -> str:
        return self.interface.address

    @property
    def source_address(self) -> str:
        return self.interface.public_address or plan.NAT_ADDRESS

    @property
    def mac(self) -> str:
        return self.interface.mac

    @property
    def pod_network(self) -> IPv4Network:
        return plan.CLOUD_PODS

    def plug_in(self, holder: int) -> None:
        super().plug_in(holder)
        self.site.router.ip(f"link set {self.port} type bridge_slave isolated on")

    @contextmanager
    def partitioned(self, *others: str) -> Iterator[None]:
        """Lose what passes between it and these addresses, or with none, all its packets."""
        matches = [f"ether saddr {self.mac}", f"rt ip nexthop {self.address}"]
        if others:
            peers = listed(others)
            matches = [f"{matches[0]} ip daddr {peers}", f"{matches[1]} ip saddr {peers}"]
        with dropping(self.site.router, f"partition{self.index}", "forward", *matches):
            yield


def create_router(subnet: Subnet, overlay: Sequence[IPv4Network]) -> None:
    """`overlay` covers what routed sites send through the transit gateway, besides the VPC."""
    cloud = subnet.cloud
    router = subnet.router
    router.create()
    tune(router, forward=True)
    cloud.ip(
        *(
            f"link add {name} up type veth peer name {name} netns {router.holder.pid}"
            for name in ("internet", "transit")
        ),
        f"address add {plan.INTERNET_LINK[1]}/30 dev internet",
        f"address add {plan.TRANSIT_LINK[1]}/30 dev transit",
    )
    router.ip(
        *(f"link set {name} up" for name in ("lo", "internet", "transit")),
        f"address add {plan.INTERNET_LINK[2]}/30 dev internet",
        f"address add {plan.TRANSIT_LINK[2]}/30 dev transit",
        "link add lan address 02:00:00:00:00:04 up type bridge",
        *(f"address add {each[1]}/{each.prefixlen} dev lan" for each in plan.SUBNETS),
        *(f"route add {each} via {plan.INTERNET_LINK[1]}" for each in plan.AMAZON_SERVICES),
        *(
            f"rule add priority 10 to {to} lookup main"
            for to in (plan.NETWORK, *plan.AMAZON_SERVICES)
        ),
        *(
            f"rule add priority 11 fwmark {mark}/0xff lookup {kernel_table(mark)}"
            for mark in range(MAX_TABLES)
        ),
        "ntable change name arp_cache dev lan proxy_delay 0",
    )
    settings = ["lan.proxy_arp=1", "lan.proxy_arp_pvlan=1"]
    settings += ("all.send_redirects=0", "lan.send_redirects=0")
    router.run("sysctl", "--write", *(f"net.ipv4.conf.{each}" for each in settings))
    router.nft(RULES)
    # What the VPC sends to one of its own public addresses goes out, and turns round here.
    cloud.run(
        "sysctl",
        "--write",
        *(f"net.ipv4.conf.{each}.send_redirects=0" for each in ("all", "internet")),
    )
    sites = (plan.SITES, plan.SITE_PODS)
    cloud.ip(
        f"route add {plan.PUBLIC} via {plan.INTERNET_LINK[2]}",
        *(f"route add {each} via {plan.TRANSIT_LINK[2]}" for each in (plan.NETWORK, *overlay)),
        *(f"route add unreachable {each}" for each in sites),
    )
    cloud.nft(OUTSIDE_RULES.format(overlay=listed(overlay), sites=listed(sites)))
