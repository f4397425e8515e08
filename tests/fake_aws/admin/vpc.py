"""The VPC, and the AMIs of its instances."""

from typing import Any

from fake_aws.admin.base import Base
from fake_aws.ec2 import groups, images
from fake_aws.entities import AddressPool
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


class Network(Base):
    def put_vpc(self, **members: Any) -> None:
        self._state.vpcs.put(members["id"], Vpc(**members))

    def put_subnet(self, **members: Any) -> None:
        self._state.subnets.put(members["id"], Subnet(**members))
        self._state.tell_router()

    def put_prefix_list(self, **members: Any) -> None:
        self._state.prefix_lists.put(members["id"], PrefixList(**members))

    def put_security_group(self, **members: Any) -> None:
        groups.put(self._state, decode(SecurityGroup, members))

    def set_address_pool(self, addresses: list[str], region: str) -> None:
        self._state.address_pools.put(region, AddressPool(addresses))

    def addresses(self) -> list[Address]:
        return list(self._state.addresses.values())

    def network(self) -> Snapshot:
        return self._state.snapshot()

    def put_route_table(self, **members: Any) -> None:
        self._state.route_tables.put(members["id"], RouteTable(**members))
        self._state.tell_router()

    def routes(self, table: str) -> dict[str, str]:
        return self._state.route_tables[table].routes

    def set_route(self, table: str, destination: str, target: str | None) -> None:
        self._state.set_route(table, destination, target)

    def put_interface(self, **members: Any) -> None:
        self._state.interfaces.put(members["id"], Interface(**members))
        self._state.tell_router()

    def set_source_dest_check(self, interface: str, on: bool) -> None:
        self._state.set_source_dest_check(interface, on)

    def publish_image(self, architecture: Architecture, region: str) -> str:
        return images.publish(self._state, region, architecture).id
