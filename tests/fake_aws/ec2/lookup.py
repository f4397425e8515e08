"""EC2's IDs, and the objects that they name in the caller's region."""

import secrets
from collections.abc import Mapping
from ipaddress import IPv4Network
from typing import Protocol

from fake_aws.iam import Caller
from fake_aws.tags import resource_tags
from fake_aws.wire import Refusal

KINDS = {
    "vpc": ("vpc", "InvalidVpcID.NotFound"),
    "subnet": ("subnet", "InvalidSubnetID.NotFound"),
    "rtb": ("route-table", "InvalidRouteTableID.NotFound"),
    "pl": ("prefix-list", "InvalidPrefixListID.NotFound"),
    "eni": ("network-interface", "InvalidNetworkInterfaceID.NotFound"),
    "sg": ("security-group", "InvalidGroup.NotFound"),
    "eipalloc": ("elastic-ip", "InvalidAllocationID.NotFound"),
    "i": ("instance", "InvalidInstanceID.NotFound"),
    "ami": ("image", "InvalidAMIID.NotFound"),
}
"""By an ID's prefix: the type in its ARN, and the error if it is unknown."""


class Regional(Protocol):
    @property
    def region(self) -> str: ...


def new_id(prefix: str) -> str:
    return f"{prefix}-0{secrets.token_hex(8)}"


def find[T: Regional](caller: Caller, table: Mapping[str, T], prefix: str, name: str) -> T:
    found = table.get(name)
    if found is None or found.region != caller.region:
        kind, code = KINDS[prefix]
        raise Refusal(code, f"The {kind} ID '{name}' does not exist")
    return found


def require(caller: Caller, actions: str, prefix: str, name: str) -> None:
    """Permission to act on an object, which need not exist."""
    state = caller.state
    tables = (state.subnets, state.interfaces, state.groups, state.addresses, state.ec2_instances)
    tags = next((table[name].tags for table in tables if name in table), {})
    if prefix not in KINDS:
        raise Refusal("InvalidID", f"The ID '{name}' is not valid")
    resource = caller.arn("ec2", f"{KINDS[prefix][0]}/{name}")
    caller.require(f"ec2:{actions}", resource, resource_tags("ec2", tags))


def network(text: str, parameter: str) -> str:
    """EC2 clears the host bits."""
    try:
        if "/" in text:
            return str(IPv4Network(text, strict=False))
    except ValueError:
        pass
    raise Refusal("InvalidParameterValue", f"Value ({text}) for parameter {parameter} is invalid.")
