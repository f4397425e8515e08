"""What a test can do to a site's router."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from ipaddress import IPv6Network

from lab import addresses as at
from lab.host import LabError, write
from lab.network import Link, Site
from lab.process import Namespace

NARROW_TABLE = 100

IPV6_FIREWALL = """
table ip6 firewall {
    chain forward {
        type filter hook forward priority filter;
        iifname wan ct state != { established, related } drop
        %s
    }
}
"""


def drop_table(table: str, hook: str, *matches: str) -> str:
    rules = "".join(f"{each} drop\n" for each in matches)
    chain = f"chain {hook} {{ type filter hook {hook} priority filter;\n{rules}}}"
    return f"table inet {table} {{\n{chain}\n}}\n"


@contextmanager
def dropping(namespace: Namespace, table: str, hook: str, *matches: str) -> Iterator[None]:
    namespace.nft(drop_table(table, hook, *matches))
    try:
        yield
    finally:
        namespace.nft(f"delete table inet {table}\n")


@contextmanager
def udp_cut(one: Site, other: Site) -> Iterator[None]:
    """Drop all UDP between two sites, open flows included. Both still reach everything else."""
    with ExitStack() as cuts:
        for near, far in ((one, other), (other, one)):
            targets = [f"ip daddr {{ {far.public_address}, {far.lan} }}"]
            targets += [f"ip6 daddr {far.lan6}"] if far.lan6 else []
            matches = [f"{target} meta l4proto udp" for target in targets]
            cuts.enter_context(dropping(near.router, f"cut{far.index}", "forward", *matches))
        yield


def udp_blocked(site: Site) -> AbstractContextManager[None]:
    """Drop all UDP but DNS that leaves a site, open flows included."""
    return dropping(site.router, "noudp", "forward", "oifname wan udp dport != 53")


@contextmanager
def forwarded_port(site: Site, port: int, machine: str) -> Iterator[None]:
    """Forward a UDP port of the router to the same port at an address on its LAN."""
    table = f"ip forwarded{port}"
    rule = f"iifname wan udp dport {port} dnat to {machine}"
    chain = f"chain prerouting {{ type nat hook prerouting priority dstnat; {rule}; }}"
    site.router.nft(f"table {table} {{\n{chain}\n}}\n")
    try:
        yield
    finally:
        site.router.nft(f"delete table {table}\n")


@contextmanager
def second_uplink(machine: Namespace, link: Link) -> Iterator[None]:
    """Plug a machine into another site too, as `eth1`, and prefer that site's router."""
    router, lan = link.site.router, link.site.lan
    router.ip(f"link add {link.port} master lan up type veth peer eth1 netns {machine.holder.pid}")
    try:
        machine.ip(
            "link set eth1 up",
            f"address add {link.address}/{lan.prefixlen} dev eth1",
            f"route prepend default via {lan[1]}",
        )
        yield
    finally:
        link.disconnect()


def switch_wan(site: Site, *, on: bool) -> None:
    """Off, all that enters or leaves a site is dropped, with no ICMP. Its LAN goes on working."""
    # Declaring the table first lets it be deleted whether or not it was there.
    restore = "table inet offline\ndelete table inet offline\n"
    cut = drop_table("offline", "forward", "iifname wan", "oifname wan")
    site.router.nft(restore if on else restore + cut)


@contextmanager
def wan_cut(site: Site) -> Iterator[None]:
    switch_wan(site, on=False)
    try:
        yield
    finally:
        switch_wan(site, on=True)


def change_public_address(site: Site, address: str) -> None:
    """As a provider does: every mapping is lost, and no machine is told."""
    if site.nat == "none":
        raise LabError("only a router that translates can change its public address")
    site.router.ip(
        f"address delete {site.public_address}/{at.WAN.prefixlen} dev wan",
        f"address add {address}/{at.WAN.prefixlen} dev wan",
        f"route replace default via {at.WAN_GATEWAY}",
    )
    write(site.directory / "public-address", address)


def forget_connections(site: Site) -> None:
    """A router's NAT loses its state, as in a restart. Linux drops it with the public address."""
    [address] = site.router.run("ip", "-4", "-brief", "address", "show", "wan").split()[2:]
    site.router.ip(
        f"address delete {address} dev wan",
        f"address add {address} dev wan",
        f"route replace default via {at.WAN_GATEWAY} dev wan onlink",
    )


@contextmanager
def narrow_link(site: Site, mtu: int = 1400, *, silent: bool = False) -> Iterator[None]:
    """Limit the IPv4 packets that enter or leave a site, whose own LAN stays as wide as it was.

    The router answers a larger packet with ICMP, as both ends of such a link do. If it is `silent`
    it does so for TCP alone, and large UDP packets vanish.
    """
    # The WAN is one bridge, where a smaller MTU on a port would drop frames with no ICMP at all.
    routes = (f"default via {at.WAN_GATEWAY}", f"{at.WAN} dev wan", f"{site.lan} dev lan")
    with ExitStack() as undo:
        site.router.ip(
            *(f"route add {route} table {NARROW_TABLE} mtu lock {mtu}" for route in routes),
            f"route add throw {at.PODS} table {NARROW_TABLE}",
            f"rule add lookup {NARROW_TABLE}",
        )
        undo.callback(
            site.router.ip,
            f"rule delete lookup {NARROW_TABLE}",
            f"route flush table {NARROW_TABLE}",
        )
        if silent:
            # The quoted packet's protocol is byte 17 of the message.
            about_udp = "icmp type destination-unreachable icmp code frag-needed @th,136,8 17"
            undo.enter_context(dropping(site.router, "silence", "output", about_udp))
        yield


def give_ipv6(site: Site) -> None:
    """Route a prefix to a site, for machines that boot from now on. Servers and hubs have none.

    A router that translates IPv4 lets in only answers over IPv6 too, but does not translate it.
    """
    if site.lan6:
        return
    wan = IPv6Network((at.IPV6[0], 64))
    lan = IPv6Network((at.IPV6[(site.index + 1) << 64], 64))
    gateway, router = wan[0xFFFF], wan[site.index + 1]
    for namespace in (site.cloud, site.router):
        namespace.run("sysctl", "--write", "net.ipv6.conf.all.forwarding=1")
    site.cloud.ip(f"address replace {gateway}/64 dev wan nodad", f"route add {lan} via {router}")
    site.router.ip(
        f"address add {router}/64 dev wan nodad",
        f"address add {lan[1]}/64 dev lan nodad",
        f"route add default via {gateway}",
    )
    if site.nat != "none":
        site.router.nft(IPV6_FIREWALL % ("meta l4proto udp drop" if site.nat == "no-udp" else ""))
    write(site.directory / "ipv6", str(lan))
