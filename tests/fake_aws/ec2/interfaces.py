"""Network interfaces."""

from ipaddress import IPv4Address, IPv4Network

from fake_aws.ec2.lookup import find, new_id
from fake_aws.iam import Caller
from fake_aws.network import Interface, Subnet
from fake_aws.protocols.model import missing
from fake_aws.state import State
from fake_aws.wire import Refusal


def create(
    caller: Caller,
    subnet_id: str,
    groups: list[str],
    source_dest_check: bool,
    description: str,
    tags: dict[str, str],
) -> Interface:
    state = caller.state
    subnet = find(caller, state.subnets, "subnet", subnet_id)
    check_groups(caller, subnet.vpc, groups)
    address = _free_address(state, subnet)
    interface = Interface(
        id=new_id("eni"),
        vpc=subnet.vpc,
        instance="",
        mac=f"06:00:{address.packed.hex(':')}",
        address=str(address),
        source_dest_check=source_dest_check,
        subnet=subnet.id,
        groups=groups,
        description=description,
        tags=tags,
        region=caller.region,
    )
    state.interfaces.put(interface.id, interface)
    state.tell_router()
    return interface


def check_groups(caller: Caller, vpc: str, groups: list[str]) -> None:
    for each in groups:
        if find(caller, caller.state.groups, "sg", each).vpc != vpc:
            message = "You have specified two resources that belong to different networks."
            raise Refusal("InvalidGroup.NotFound", message)


def modify(caller: Caller, network_interface_id: str, source_dest_check: dict[str, bool]) -> None:
    find(caller, caller.state.interfaces, "eni", network_interface_id)
    if "Value" not in source_dest_check:
        raise missing("SourceDestCheck.Value")
    caller.state.set_source_dest_check(network_interface_id, source_dest_check["Value"])


def delete(caller: Caller, network_interface_id: str) -> None:
    """Routes to it stay, as black holes."""
    state = caller.state
    interface = find(caller, state.interfaces, "eni", network_interface_id)
    if interface.instance:
        raise Refusal(
            "InvalidNetworkInterface.InUse",
            f"Network interface '{interface.id}' is currently in use.",
        )
    for each in list(state.addresses.values()):
        if each.interface == interface.id:
            state.addresses.change(each.id, association=None, interface=None)
    state.interfaces.discard(interface.id)
    state.tell_router()


def _free_address(state: State, subnet: Subnet) -> IPv4Address:
    whole = IPv4Network(subnet.cidr)
    taken = {
        IPv4Address(each.address) for each in state.interfaces.values() if each.vpc == subnet.vpc
    }
    reserved = {whole[index] for index in (0, 1, 2, 3, -1)}
    for address in IPv4Network(subnet.pool or subnet.cidr):
        if address not in taken and address not in reserved:
            return address
    message = "The specified subnet does not have enough free addresses to satisfy the request."
    raise Refusal("InsufficientFreeAddressesInSubnet", message)
