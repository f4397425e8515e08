"""The routes and the nftables rules that make the VPC's router obey a snapshot of EC2."""

from collections.abc import Iterable
from typing import Literal

from fake_aws.network import ANY_PROTOCOL, Interface, RouteTable, Rule, Snapshot
from lab import addresses as at
from lab.vpc import plan

MAX_TABLES = 16
GATEWAYS = {
    plan.INTERNET_GATEWAY: str(plan.INTERNET_LINK[1]),
    plan.NAT_GATEWAY: str(plan.INTERNET_LINK[1]),
    plan.TRANSIT_GATEWAY: str(plan.TRANSIT_LINK[1]),
}

Direction = Literal["ingress", "egress"]


def listed(members: Iterable[object]) -> str:
    return f"{{ {', '.join(map(str, members))} }}"


def kernel_table(mark: int) -> int:
    """A packet's mark is the place of its route table in `tables_of`."""
    return 100 + mark


def tables_of(snapshot: Snapshot) -> list[RouteTable]:
    """The main one is first, and so serves what comes from outside, which has no mark."""
    return sorted(snapshot.route_tables, key=lambda table: not table.main)


def routes_of(snapshot: Snapshot) -> dict[str, str]:
    """The next hop of each route, as `ip route` names them. A black hole has none."""
    hops = GATEWAYS | {each.id: each.address for each in snapshot.interfaces}
    routes = {prefix: each.address for each in snapshot.interfaces for prefix in each.prefixes}
    for mark, table in enumerate(tables_of(snapshot)):
        for destination, target in table.routes.items():
            if target != "local" and "/" in destination:
                routes[f"{destination} table {kernel_table(mark)}"] = hops.get(target, "")
    return routes


def ruleset_of(snapshot: Snapshot) -> str:
    """A script that replaces the table `ec2` in one step."""
    tables = tables_of(snapshot)
    marks = {subnet: mark for mark, table in enumerate(tables) for subnet in table.subnets}
    chains: dict[str, list[str]] = {
        "tables": ["type filter hook prerouting priority mangle;"],
        "arrive": ["type nat hook prerouting priority dstnat - 1;"],
        "leave": ["type nat hook postrouting priority srcnat - 1;"],
        "checks": ["type filter hook forward priority filter - 2;"],
        "groups": [
            "type filter hook forward priority filter - 1;",
            "ct state established,related accept",
            f"ip daddr {listed(plan.AMAZON_SERVICES)} accept",
            f"ct original ip daddr {plan.PUBLIC_ENDPOINTS} iifname internet accept",
        ],
    }
    for number, interface in enumerate(snapshot.interfaces):
        sent = f"ether saddr {interface.mac}"
        received = f"rt nexthop {interface.address}"
        mark = marks.get(interface.subnet, 0)
        chains["tables"].append(f"{sent} meta mark set {mark}")
        if tables and tables[mark].routes.get("0.0.0.0/0") == plan.INTERNET_GATEWAY:
            for chain, rule in internet_gateway(interface).items():
                chains[chain].append(rule)
        if interface.source_dest_check:
            # The control plane's interfaces are all on one cable.
            cable = [each for each in snapshot.interfaces if each.mac == interface.mac]
            own = listed(addresses_of(cable))
            chains["checks"] += (
                f"{sent} ip saddr != {own} drop",
                f"{received} ip daddr != {own} drop",
            )
        chains["groups"] += (f"{sent} jump egress{number}", f"{received} jump ingress{number}")
        chains[f"egress{number}"] = admitted(snapshot, interface, "egress")
        chains[f"ingress{number}"] = admitted(snapshot, interface, "ingress")
    lines = [line for name, rules in chains.items() for line in (f"chain {name} {{", *rules, "}")]
    return "\n".join(["table ip ec2", "delete table ip ec2", "table ip ec2 {", *lines, "}", ""])


def addresses_of(interfaces: Iterable[Interface]) -> list[str]:
    return [address for each in interfaces for address in (each.address, *each.prefixes)]


def internet_gateway(interface: Interface) -> dict[str, str]:
    """By chain. It translates public addresses, and an instance that has none cannot use it."""
    private, public = interface.address, interface.public_address
    outward = f"oifname internet ip saddr {private}"
    if public:
        return {
            "arrive": f"iifname internet ip daddr {public} dnat to {private}",
            "leave": f"{outward} ip daddr != {at.METADATA} snat to {public}",
        }
    if interface.instance:
        return {"checks": f"{outward} ip daddr != {listed(plan.AMAZON_SERVICES)} drop"}
    return {}


def admitted(snapshot: Snapshot, interface: Interface, direction: Direction) -> list[str]:
    """A chain that returns what any of the interface's groups allows, and drops the rest.

    A rule that names a group covers its interfaces' own addresses, and not what they forward.
    """
    far_end = "saddr" if direction == "ingress" else "daddr"
    lines = []
    for group in snapshot.security_groups:
        if group.id not in interface.groups:
            continue
        for rule in group.ingress if direction == "ingress" else group.egress:
            members = (each for each in snapshot.interfaces if rule.group in each.groups)
            if peers := [rule.cidr] if rule.cidr else addresses_of(members):
                lines.append(f"ip {far_end} {listed(peers)} {traffic_of(rule)} return")
    return [*lines, "drop"]


def traffic_of(rule: Rule) -> str:
    if rule.protocol == ANY_PROTOCOL:
        return ""
    match = f"ip protocol {rule.protocol}"
    if rule.protocol in ("tcp", "udp", "6", "17"):
        return f"{match} th dport >= {rule.from_port} th dport <= {rule.to_port}"
    if rule.protocol in ("icmp", "1"):
        fields = {"type": rule.from_port, "code": rule.to_port}
        return " ".join([match, *(f"icmp {key} {n}" for key, n in fields.items() if n != -1)])
    return match
