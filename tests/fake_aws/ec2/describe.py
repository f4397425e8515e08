"""EC2's descriptions, with their filters and pages."""

from collections.abc import Callable, Mapping, Sequence
from ipaddress import IPv4Network
from typing import Any

from fake_aws.ec2.lookup import Regional, find
from fake_aws.iam import Caller
from fake_aws.names import ACCOUNT
from fake_aws.network import (
    LOCAL,
    Interface,
    PrefixList,
    RouteTable,
    Rule,
    SecurityGroup,
    Subnet,
    Vpc,
)
from fake_aws.paging import page
from fake_aws.protocols.model import load
from fake_aws.protocols.modelled import Output
from fake_aws.state import State
from fake_aws.tags import tag_list
from fake_aws.wire import Refusal

type Filters = Sequence[Mapping[str, Any]]

FILTERS = {
    "Vpcs": {"vpc-id": "VpcId"},
    "Subnets": {"vpc-id": "VpcId", "subnet-id": "SubnetId"},
    "RouteTables": {"vpc-id": "VpcId", "route-table-id": "RouteTableId"},
    "NetworkInterfaces": {
        "vpc-id": "VpcId",
        "subnet-id": "SubnetId",
        "network-interface-id": "NetworkInterfaceId",
        "description": "Description",
    },
    "InstanceTypeOfferings": {"instance-type": "InstanceType"},
    "SecurityGroupRules": {"group-id": "GroupId"},
}
"""For each list, the member that each filter tests."""
S3_PREFIXES = PrefixList("pl-68a54001", ["52.92.128.0/17", "52.218.128.0/17"])
"""AWS's own list, which a gateway endpoint's route names."""
TARGETS = {
    "eni": "NetworkInterfaceId",
    "tgw": "TransitGatewayId",
    "nat": "NatGatewayId",
    "pcx": "VpcPeeringConnectionId",
}


def vpcs(
    caller: Caller,
    vpc_ids: Sequence[str] = (),
    filters: Filters = (),
    max_results: int | None = None,
    next_token: str | None = None,
) -> Output:
    items = _chosen(caller, caller.state.vpcs, "vpc", vpc_ids, max_results, _vpc)
    return _listing(caller, "Vpcs", items, filters, max_results, next_token)


def subnets(
    caller: Caller,
    subnet_ids: Sequence[str] = (),
    filters: Filters = (),
    max_results: int | None = None,
    next_token: str | None = None,
) -> Output:
    items = _chosen(caller, caller.state.subnets, "subnet", subnet_ids, max_results, _subnet)
    return _listing(caller, "Subnets", items, filters, max_results, next_token)


def route_tables(
    caller: Caller,
    route_table_ids: Sequence[str] = (),
    filters: Filters = (),
    max_results: int | None = None,
    next_token: str | None = None,
) -> Output:
    items = _chosen(caller, caller.state.route_tables, "rtb", route_table_ids, max_results, _table)
    return _listing(caller, "RouteTables", items, filters, max_results, next_token)


def interfaces(
    caller: Caller,
    network_interface_ids: Sequence[str] = (),
    filters: Filters = (),
    max_results: int | None = None,
    next_token: str | None = None,
) -> Output:
    items = _chosen(
        caller, caller.state.interfaces, "eni", network_interface_ids, max_results, _interface
    )
    return _listing(caller, "NetworkInterfaces", items, filters, max_results, next_token)


def rules(
    caller: Caller,
    filters: Filters = (),
    max_results: int | None = None,
    next_token: str | None = None,
) -> Output:
    items = {
        rule.id: _rule(group, rule, egress)
        for group in caller.state.groups.values()
        if group.region == caller.region
        for egress, listed in ((False, group.ingress), (True, group.egress))
        for rule in listed
    }
    return _listing(caller, "SecurityGroupRules", items, filters, max_results, next_token)


def images(caller: Caller, image_ids: Sequence[str]) -> Output:
    found = (find(caller, caller.state.images, "ami", each) for each in image_ids)
    return {"Images": [{"ImageId": each.id, "Architecture": each.architecture} for each in found]}


def offerings(
    caller: Caller, location_type: str, filters: Filters, next_token: str | None = None
) -> Output:
    known = load("ec2").shape({"shape": "InstanceType"})["enum"]
    zones = {each.zone for each in caller.state.subnets.values() if each.region == caller.region}
    items: dict[str, Output] = {
        f"{name} {zone}": {"InstanceType": name, "LocationType": location_type, "Location": zone}
        for name in known
        for zone in sorted(zones)
    }
    return _listing(caller, "InstanceTypeOfferings", items, filters, None, next_token)


def prefix_list_entries(
    caller: Caller, prefix_list_id: str, max_results: int = 100, next_token: str | None = None
) -> Output:
    lists = {S3_PREFIXES.id: S3_PREFIXES, **caller.state.prefix_lists}
    entries = {each: {"Cidr": each} for each in find(caller, lists, "pl", prefix_list_id).cidrs}
    shown, more = page(caller.state, entries, next_token, max_results, "InvalidPaginationToken")
    return {"Entries": shown, "NextToken": more}


def _chosen[T: Regional](
    caller: Caller,
    table: Mapping[str, T],
    prefix: str,
    ids: Sequence[str],
    size: int | None,
    describe: Callable[[State, T], Output],
) -> dict[str, Output]:
    if ids and size:
        raise Refusal("InvalidParameterCombination", "IDs cannot be used with maxResults")
    every = [key for key, each in table.items() if each.region == caller.region]
    return {key: describe(caller.state, find(caller, table, prefix, key)) for key in ids or every}


def _listing(
    caller: Caller,
    name: str,
    items: dict[str, Output],
    filters: Filters,
    size: int | None,
    token: str | None,
) -> Output:
    for each in filters:
        member = FILTERS[name].get(each.get("Name", ""))
        if member is None or not each.get("Values"):
            raise Refusal("InvalidParameterValue", f"The filter '{each.get('Name')}' is invalid")
        items = {key: item for key, item in items.items() if item[member] in each["Values"]}
    if size is None and not filters:
        return {name: list(items.values())}
    shown, more = page(caller.state, items, token, size or 1000, "InvalidPaginationToken")
    return {name: shown, "NextToken": more}


def _vpc(state: State, vpc: Vpc) -> Output:
    return {
        "VpcId": vpc.id,
        "OwnerId": ACCOUNT,
        "State": "available",
        "CidrBlock": vpc.cidrs[0],
        "CidrBlockAssociationSet": [
            {
                "AssociationId": f"vpc-cidr-assoc-{index:017x}",
                "CidrBlock": cidr,
                "CidrBlockState": {"State": "associated"},
            }
            for index, cidr in enumerate(vpc.cidrs)
        ],
        "IsDefault": False,
    }


def _subnet(state: State, subnet: Subnet) -> Output:
    used = sum(each.subnet == subnet.id for each in state.interfaces.values())
    return {
        "SubnetId": subnet.id,
        "VpcId": subnet.vpc,
        "OwnerId": ACCOUNT,
        "State": "available",
        "CidrBlock": subnet.cidr,
        "AvailabilityZone": subnet.zone,
        "AvailableIpAddressCount": IPv4Network(subnet.cidr).num_addresses - 5 - used,
        "MapPublicIpOnLaunch": subnet.map_public_ip,
        "Ipv6CidrBlockAssociationSet": [],
        "Tags": tag_list(subnet.tags) or None,
    }


def _table(state: State, table: RouteTable) -> Output:
    # The main table's own association names no subnet.
    associated = [*table.subnets, *([None] if table.main else [])]
    return {
        "RouteTableId": table.id,
        "VpcId": table.vpc,
        "OwnerId": ACCOUNT,
        "Routes": [_route(state, *each) for each in table.routes.items()],
        "Associations": [
            {
                "RouteTableAssociationId": f"rtbassoc-{(subnet or table.id).partition('-')[2]}",
                "RouteTableId": table.id,
                "SubnetId": subnet,
                "Main": subnet is None,
                "AssociationState": {"State": "associated"},
            }
            for subnet in associated
        ],
        "PropagatingVgws": [],
        "Tags": [],
    }


def _route(state: State, destination: str, target: str) -> Output:
    """A route to an interface is active only while a running instance has that."""
    kind = TARGETS.get(target.partition("-")[0], "GatewayId")
    interface = state.interfaces.get(target)
    instance = interface.instance if interface else ""
    stopped = instance in state.ec2_instances and state.ec2_instances[instance].state == "stopped"
    dead = kind == "NetworkInterfaceId" and (stopped or not instance)
    listed = destination.startswith("pl-")
    return {
        "DestinationPrefixListId" if listed else "DestinationCidrBlock": destination,
        **({"InstanceId": instance, "InstanceOwnerId": ACCOUNT} if instance else {}),
        kind: target,
        "State": "blackhole" if dead else "active",
        "Origin": "CreateRouteTable" if target == LOCAL else "CreateRoute",
    }


def _interface(state: State, interface: Interface) -> Output:
    attachment = {"InstanceId": interface.instance, "DeviceIndex": 0, "Status": "attached"}
    public = {"PublicIp": interface.public_address} if interface.public_address else None
    return {
        "NetworkInterfaceId": interface.id,
        "SubnetId": interface.subnet or None,
        "VpcId": interface.vpc,
        "Description": interface.description,
        "OwnerId": ACCOUNT,
        "Status": "in-use" if interface.instance else "available",
        "MacAddress": interface.mac,
        "PrivateIpAddress": interface.address,
        "SourceDestCheck": interface.source_dest_check,
        "Groups": [{"GroupId": each} for each in interface.groups],
        "Attachment": attachment if interface.instance else None,
        "Association": public,
        "PrivateIpAddresses": [
            {"PrivateIpAddress": interface.address, "Primary": True, "Association": public}
        ],
        "Ipv4Prefixes": [{"Ipv4Prefix": each} for each in interface.prefixes],
        "InterfaceType": "interface",
        "TagSet": tag_list(interface.tags),
    }


def _rule(group: SecurityGroup, rule: Rule, egress: bool) -> Output:
    return {
        "SecurityGroupRuleId": rule.id,
        "GroupId": group.id,
        "GroupOwnerId": ACCOUNT,
        "IsEgress": egress,
        "IpProtocol": rule.protocol,
        "FromPort": rule.from_port,
        "ToPort": rule.to_port,
        "CidrIpv4": rule.cidr,
        "ReferencedGroupInfo": {"GroupId": rule.group, "UserId": ACCOUNT} if rule.group else None,
        "Description": rule.description or None,
        "Tags": [],
    }
