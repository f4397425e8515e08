"""What the fake AWS is told of the VPC, in a lab that is prepared for nodes and in a bare one."""

from dataclasses import dataclass, replace
from ipaddress import IPv4Network

from fake_aws.control import Control
from fake_aws.network import Interface, RouteTable, Rule, SecurityGroup, Subnet, Vpc
from lab import addresses as at
from lab.vpc import plan

ANYWHERE = "0.0.0.0/0"
REMOTE_NETWORKS = (str(at.NODES), str(at.PODS))

ROUTES = {
    str(plan.NETWORK): "local",
    ANYWHERE: plan.INTERNET_GATEWAY,
    str(plan.SITES): plan.TRANSIT_GATEWAY,
    str(plan.SITE_PODS): plan.TRANSIT_GATEWAY,
    "pl-68a54001": "vpce-0123456789abcdef0",
}
"""What a public subnet's table holds before any hub has started."""
PRIVATE_ROUTES = ROUTES | {ANYWHERE: plan.NAT_GATEWAY}


@dataclass(frozen=True)
class Layout:
    tables: list[RouteTable]
    groups: list[SecurityGroup]
    interfaces: dict[str, Interface]
    """Those of the lab's own machines, by name."""
    overlay: tuple[IPv4Network, ...]
    """Where the overlay's ranges may lie."""

    def describe(self, aws: Control) -> None:
        aws.put_vpc(Vpc(plan.ID, [str(plan.NETWORK)]))
        for network, zone in plan.ZONES.items():
            pool = str(IPv4Network((network[5 << 8], 24)))
            aws.put_subnet(Subnet(plan.subnet_id(network), plan.ID, str(network), zone, pool))
        for table in self.tables:
            aws.put_route_table(table)
        for group in self.groups:
            aws.put_security_group(group)
        for interface in self.interfaces.values():
            aws.put_interface(interface)
        aws.set_address_pool([str(each) for each in plan.ELASTIC_ADDRESSES])
        aws.change_cluster(
            at.CLUSTER,
            vpc=plan.ID,
            subnets=[plan.subnet_id(each) for each in plan.CLUSTER_SUBNETS],
            security_group=plan.CLUSTER_GROUP,
            addons=["kube-proxy"],
        )


def own_interface(index: int, subnet: IPv4Network, *groups: str) -> Interface:
    number = f"0c0ffee{index:010x}"
    return Interface(
        id=f"eni-{number}",
        vpc=plan.ID,
        instance=f"i-{number}",
        mac=f"02:00:00:01:00:{index:02x}",
        address=str(subnet[1024 + index]),
        subnet=plan.subnet_id(subnet),
        groups=list(groups),
        public_address=str(plan.PUBLIC[10 + index]),
    )


def table(name: str, routes: dict[str, str], *subnets: IPv4Network) -> RouteTable:
    associated = [plan.subnet_id(each) for each in subnets]
    return RouteTable(name, plan.ID, routes, associated, main=name == plan.MAIN_TABLE)


def cluster_group(*more: Rule) -> SecurityGroup:
    """As EKS makes it, its members reach each other."""
    rules = [Rule(group=plan.CLUSTER_GROUP), *more]
    return SecurityGroup(plan.CLUSTER_GROUP, plan.ID, f"eks-cluster-sg-{at.CLUSTER}", rules)


CLOUD_NODE = replace(
    own_interface(2, plan.MAIN_SUBNET, plan.CLUSTER_GROUP), prefixes=[str(plan.CLOUD_PODS)]
)
BALANCER = own_interface(3, plan.BALANCER_SUBNET, plan.BALANCER_GROUP)
BALANCER_GROUP = SecurityGroup(
    plan.BALANCER_GROUP, plan.ID, "balancer", [Rule("tcp", 0, 65535, str(plan.NETWORK))]
)

HUB_RULES = [
    Rule("tcp", 443, 443, ANYWHERE),
    Rule("udp", 3478, 3479, ANYWHERE),
    # Routed sites are among `gateway.networks` in some scenarios.
    *(Rule(cidr=str(each)) for each in (plan.NETWORK, plan.SITES, plan.SITE_PODS)),
]
CLOUD_NODE_RULES = [
    *(Rule("udp", 53, 53, each) for each in REMOTE_NETWORKS),
    *(Rule("tcp", 53, 53, each) for each in REMOTE_NETWORKS),
    *(Rule("tcp", 1024, 65535, each) for each in REMOTE_NETWORKS),
]

PREPARED = Layout(
    tables=[
        table(plan.MAIN_TABLE, ROUTES),
        table(plan.BALANCER_TABLE, ROUTES, plan.BALANCER_SUBNET, plan.PUBLIC_SUBNET),
    ],
    groups=[
        cluster_group(
            Rule("tcp", 443, 443, group=plan.HUB_GROUP),
            *(Rule("tcp", 443, 443, each) for each in REMOTE_NETWORKS),
        ),
        SecurityGroup(plan.HUB_GROUP, plan.ID, "hubs", HUB_RULES),
        SecurityGroup(plan.CLOUD_NODE_GROUP, plan.ID, "cloud-nodes", CLOUD_NODE_RULES),
        BALANCER_GROUP,
    ],
    interfaces={
        **{
            name: replace(
                own_interface(index, plan.MAIN_SUBNET, plan.HUB_GROUP), source_dest_check=False
            )
            for index, name in enumerate(at.HUB_NAMES)
        },
        plan.CLOUD_NODE: replace(CLOUD_NODE, groups=[plan.CLUSTER_GROUP, plan.CLOUD_NODE_GROUP]),
        plan.BALANCER: BALANCER,
    },
    overlay=(at.OVERLAY_NODES, at.OVERLAY_PODS),
)

BARE = Layout(
    tables=[
        table(plan.MAIN_TABLE, PRIVATE_ROUTES),
        table(plan.SECOND_TABLE, PRIVATE_ROUTES, plan.SECOND_SUBNET),
        table(plan.BALANCER_TABLE, ROUTES, plan.BALANCER_SUBNET, plan.PUBLIC_SUBNET),
    ],
    groups=[cluster_group(), BALANCER_GROUP],
    interfaces={
        plan.CLOUD_NODE: replace(CLOUD_NODE, public_address=None),
        plan.BALANCER: BALANCER,
    },
    overlay=plan.PRIVATE_RANGES,
)
