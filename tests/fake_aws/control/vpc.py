"""The VPC, and the AMIs of its instances."""

from collections.abc import Sequence
from dataclasses import asdict

from fake_aws.control.connection import Connection
from fake_aws.names import DEFAULT_REGION
from fake_aws.network import (
    Address,
    Architecture,
    Interface,
    PrefixList,
    RouteTable,
    SecurityGroup,
    Snapshot,
    Subnet,
    Vpc,
)
from fake_aws.records import decode


class Network(Connection):
    def put_vpc(self, vpc: Vpc) -> None:
        self._call("put_vpc", **asdict(vpc))

    def put_subnet(self, subnet: Subnet) -> None:
        self._call("put_subnet", **asdict(subnet))

    def put_prefix_list(self, prefixes: PrefixList) -> None:
        self._call("put_prefix_list", **asdict(prefixes))

    def put_security_group(self, group: SecurityGroup) -> None:
        self._call("put_security_group", **asdict(group))

    def set_address_pool(self, addresses: Sequence[str], *, region: str = DEFAULT_REGION) -> None:
        """A new Elastic IP is the first of these that is free."""
        self._call("set_address_pool", addresses=list(addresses), region=region)

    def addresses(self) -> list[Address]:
        """The Elastic IPs that are allocated."""
        return [Address(**each) for each in self._call("addresses")]

    def network(self) -> Snapshot:
        """What the router was last told, or would have been."""
        return decode(Snapshot, self._call("network"))

    def put_route_table(self, table: RouteTable) -> None:
        self._call("put_route_table", **asdict(table))

    def routes(self, table: str) -> dict[str, str]:
        return dict(self._call("routes", table=table))

    def set_route(self, table: str, destination: str, target: str | None) -> None:
        """Create, replace or, with no target, delete a route. The call log does not show it."""
        self._call("set_route", table=table, destination=destination, target=target)

    def put_interface(self, interface: Interface) -> None:
        self._call("put_interface", **asdict(interface))

    def set_source_dest_check(self, interface: str, on: bool) -> None:
        self._call("set_source_dest_check", interface=interface, on=on)

    def publish_image(self, architecture: Architecture, *, region: str = DEFAULT_REGION) -> str:
        """Make a new AMI the one that SSM's public parameter names, and return its ID."""
        return str(self._call("publish_image", architecture=architecture, region=region))
