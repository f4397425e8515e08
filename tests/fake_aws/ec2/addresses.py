"""Elastic IPs."""

from fake_aws.ec2.lookup import find, new_id
from fake_aws.entities import AddressPool
from fake_aws.iam import Caller
from fake_aws.network import Address
from fake_aws.wire import Refusal


def allocate(caller: Caller, tags: dict[str, str]) -> Address:
    state = caller.state
    taken = {each.address for each in state.addresses.values()}
    for each in state.address_pools.get(caller.region, AddressPool([])).addresses:
        if each not in taken:
            address = Address(new_id("eipalloc"), each, tags=tags, region=caller.region)
            return state.addresses.put(address.id, address)
    raise Refusal("AddressLimitExceeded", "The maximum number of addresses has been reached.")


def release(caller: Caller, allocation_id: str) -> None:
    address = find(caller, caller.state.addresses, "eipalloc", allocation_id)
    if address.association:
        raise Refusal("InvalidIPAddress.InUse", f"Address {address.address} is in use.")
    caller.state.addresses.discard(allocation_id)


def associate(caller: Caller, allocation_id: str, interface_id: str) -> str:
    state = caller.state
    address = find(caller, state.addresses, "eipalloc", allocation_id)
    interface = find(caller, state.interfaces, "eni", interface_id)
    if address.association or interface.public_address:
        taken = allocation_id if address.association else interface_id
        raise Refusal("Resource.AlreadyAssociated", f"resource {taken} is already associated")
    tables = [each for each in state.route_tables.values() if each.vpc == interface.vpc]
    if not any(target.startswith("igw-") for each in tables for target in each.routes.values()):
        message = f"Network {interface.vpc} is not attached to any internet gateway"
        raise Refusal("Gateway.NotAttached", message)
    association = new_id("eipassoc")
    state.addresses.change(allocation_id, association=association, interface=interface_id)
    state.interfaces.change(interface_id, public_address=address.address)
    state.tell_router()
    return association


def disassociate(caller: Caller, association: str) -> None:
    state = caller.state
    for each in list(state.addresses.values()):
        if each.association == association and each.interface:
            state.addresses.change(each.id, association=None, interface=None)
            state.interfaces.change(each.interface, public_address=None)
            state.tell_router()
