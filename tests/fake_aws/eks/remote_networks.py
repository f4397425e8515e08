"""EKS's rules for remote networks, and the inbound rules that it keeps for them."""

from dataclasses import replace
from ipaddress import IPv4Network
from itertools import combinations
from typing import Any

from fake_aws.ec2 import groups
from fake_aws.eks.clusters import REMOTE, invalid
from fake_aws.entities import Cluster
from fake_aws.network import Rule
from fake_aws.state import State

MOST_CIDRS = 15
ALLOWED = [
    IPv4Network(each) for each in ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10")
]
RULE_DESCRIPTION = "Added by EKS for a remote network"


def changes(state: State, cluster: Cluster, given: dict[str, Any]) -> dict[str, list[str]]:
    """A list that is given replaces the cluster's, and one that is left out stays."""
    if cluster.ip_family != "ipv4":
        raise invalid("Remote networks need a cluster whose ipFamily is ipv4")
    if cluster.authentication_mode == "CONFIG_MAP":
        raise invalid(
            "AccessConfig AuthMode must be API_AND_CONFIG_MAP or API "
            "when remoteNetworkConfig is specified"
        )
    before = {field: getattr(cluster, field) for field in REMOTE.values()}
    lists = dict(before)
    for member, field in REMOTE.items():
        if (networks := given.get(member)) is not None:
            lists[field] = networks[0].get("cidrs") or [] if networks else []
            if networks and not 1 <= len(lists[field]) <= MOST_CIDRS:
                raise invalid(f"An item of {member} must have from 1 to {MOST_CIDRS} CIDRs")
    if lists["remote_pod_cidrs"] and not lists["remote_node_cidrs"]:
        raise invalid("remotePodNetworks cannot be set without remoteNodeNetworks")
    _check_ranges(state, cluster, [_network(cidr) for cidrs in lists.values() for cidr in cidrs])
    if all(sorted(lists[field]) == sorted(before[field]) for field in lists):
        raise invalid("No changes detected for remoteNetworkConfig")
    return lists


def keep_rules(state: State, cluster: Cluster) -> None:
    """Make the cluster's group admit TCP 443 from each remote network. No rule is taken back."""
    group = state.groups.get(cluster.security_group or "")
    if group is None:
        return
    cidrs = cluster.remote_node_cidrs + cluster.remote_pod_cidrs
    wanted = [Rule("tcp", 443, 443, each, description=RULE_DESCRIPTION) for each in cidrs]
    ingress = group.ingress + [each for each in wanted if each not in group.ingress]
    if ingress != group.ingress:
        groups.put(state, replace(group, ingress=ingress))


def _network(cidr: str) -> IPv4Network:
    try:
        network = IPv4Network(cidr)
    except ValueError:
        network = None
    if network is None or str(network) != cidr:
        raise invalid(f"Invalid remote network: {cidr} is not an IPv4 CIDR")
    if not any(network.subnet_of(each) for each in ALLOWED):
        raise invalid(f"Invalid remote network: CIDR {cidr} is not in a private or CGNAT range")
    return network


def _check_ranges(state: State, cluster: Cluster, ranges: list[IPv4Network]) -> None:
    vpc = state.vpcs.get(cluster.vpc or "")
    taken = dict.fromkeys(vpc.cidrs if vpc else [], "VPC") | {cluster.service_cidr: "service"}
    for each in ranges:
        for cidr, owner in taken.items():
            if each.overlaps(IPv4Network(cidr)):
                raise invalid(
                    f"Invalid remote network: CIDR {each} overlaps with {owner} CIDR {cidr}"
                )
    for one, other in combinations(ranges, 2):
        if one.overlaps(other):
            raise invalid(f"Invalid remote network: CIDR {one} overlaps with CIDR {other}")
