"""AWS::EC2::NetworkInterface, AWS::EC2::EIP and AWS::EC2::EIPAssociation."""

from typing import ClassVar

from fake_aws.cloudformation.types.base import TAGS, Created, Properties, Schema, invalid_model
from fake_aws.cloudformation.types.ec2 import Ec2Resource
from fake_aws.ec2 import addresses, interfaces
from fake_aws.ec2.lookup import find
from fake_aws.tags import resource_tags


class NetworkInterface(Ec2Resource):
    schema: ClassVar[Schema] = {
        "Description": str,
        "GroupSet": [str],
        "SourceDestCheck": bool,
        "SubnetId": str,
        "Tags": TAGS,
    }
    required = ("SubnetId",)
    create_only = required
    attributes = ("Id", "PrimaryPrivateIpAddress", "VpcId")

    def create(self, properties: Properties) -> Created:
        caller, subnet, groups = self.caller, properties["SubnetId"], properties.get("GroupSet", [])
        self.require_new("CreateNetworkInterface", "eni", properties)
        self.require("CreateNetworkInterface", subnet, *groups)
        caller.require("ec2:DescribeNetworkInterfaces")
        if not (check := properties.get("SourceDestCheck", True)):
            resource = caller.arn("ec2", "network-interface/*")
            caller.require(
                "ec2:ModifyNetworkInterfaceAttribute",
                resource,
                resource_tags("ec2", properties["Tags"]),
            )
        made = interfaces.create(
            caller, subnet, groups, check, properties.get("Description", ""), properties["Tags"]
        )
        return made.id, {"Id": made.id, "PrimaryPrivateIpAddress": made.address, "VpcId": made.vpc}

    def update(self, physical_id: str, old: Properties, new: Properties) -> None:
        self.caller.require("ec2:DescribeNetworkInterfaces")
        self.require_tagging(physical_id, old, new)
        if {**old, "Tags": None} != {**new, "Tags": None}:
            self.require("ModifyNetworkInterfaceAttribute", physical_id)
        interface = find(self.caller, self.state.interfaces, "eni", physical_id)
        interfaces.check_groups(self.caller, interface.vpc, new.get("GroupSet", []))
        self.state.interfaces.change(
            physical_id,
            groups=new.get("GroupSet", []),
            source_dest_check=new.get("SourceDestCheck", True),
            description=new.get("Description", ""),
            tags=new["Tags"],
        )
        self.state.tell_router()

    def delete(self, physical_id: str, properties: Properties) -> None:
        self.caller.require("ec2:DescribeNetworkInterfaces")
        self.require("DeleteNetworkInterface", physical_id)
        interfaces.delete(self.caller, physical_id)


class Eip(Ec2Resource):
    """Its physical ID is the address itself."""

    schema: ClassVar[Schema] = {"Domain": str, "Tags": TAGS}
    attributes = ("AllocationId", "PublicIp")

    def create(self, properties: Properties) -> Created:
        if properties.get("Domain", "vpc") != "vpc":
            raise invalid_model("#/Domain: it must be vpc")
        self.require_new("AllocateAddress", "eipalloc", properties)
        self.caller.require("ec2:DescribeAddresses")
        made = addresses.allocate(self.caller, properties["Tags"])
        return made.address, {"AllocationId": made.id, "PublicIp": made.address}

    def update(self, physical_id: str, old: Properties, new: Properties) -> None:
        allocation = self._allocation(physical_id)
        self.require_tagging(allocation, old, new)
        self.state.addresses.change(allocation, tags=new["Tags"])

    def delete(self, physical_id: str, properties: Properties) -> None:
        allocation = self._allocation(physical_id)
        self.require("ReleaseAddress", allocation)
        addresses.release(self.caller, allocation)

    def _allocation(self, address: str) -> str:
        self.caller.require("ec2:DescribeAddresses")
        return next(each.id for each in self.state.addresses.values() if each.address == address)


class EipAssociation(Ec2Resource):
    schema: ClassVar[Schema] = {"AllocationId": str, "NetworkInterfaceId": str}
    required = create_only = tuple(schema)
    attributes = ("Id",)
    system_tags = False
    deleted_first = True

    def create(self, properties: Properties) -> Created:
        pair = (properties["AllocationId"], properties["NetworkInterfaceId"])
        self.caller.require("ec2:DescribeAddresses")
        self.require("AssociateAddress", *pair)
        association = addresses.associate(self.caller, *pair)
        return association, {"Id": association}

    def delete(self, physical_id: str, properties: Properties) -> None:
        self.caller.require("ec2:DescribeAddresses")
        self.require("DisassociateAddress", *properties.values())
        addresses.disassociate(self.caller, physical_id)
