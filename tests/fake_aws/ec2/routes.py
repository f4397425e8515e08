"""Changes to route tables."""

from ipaddress import IPv4Network

from fake_aws.ec2.lookup import find, network
from fake_aws.iam import Caller
from fake_aws.network import LOCAL, RouteTable
from fake_aws.protocols.modelled import Output
from fake_aws.wire import Refusal


def create(
    caller: Caller,
    route_table_id: str,
    destination_cidr_block: str,
    network_interface_id: str | None = None,
    transit_gateway_id: str | None = None,
    gateway_id: str | None = None,
) -> Output:
    table, destination = _route(caller, route_table_id, destination_cidr_block)
    target = _target(caller, network_interface_id, transit_gateway_id, gateway_id)
    if table.routes.get(destination, target) != target:
        raise Refusal(
            "RouteAlreadyExists", f"The route identified by {destination} already exists."
        )
    caller.state.set_route(table.id, destination, target)
    return {"Return": True}


def replace(
    caller: Caller,
    route_table_id: str,
    destination_cidr_block: str,
    network_interface_id: str | None = None,
    transit_gateway_id: str | None = None,
    gateway_id: str | None = None,
) -> None:
    table, destination = _route(caller, route_table_id, destination_cidr_block)
    target = _target(caller, network_interface_id, transit_gateway_id, gateway_id)
    if destination not in table.routes:
        raise Refusal(
            "InvalidParameterValue",
            f"There is no route defined for '{destination}' in the route table. "
            "Use CreateRoute instead.",
        )
    caller.state.set_route(table.id, destination, target)


def delete(caller: Caller, route_table_id: str, destination_cidr_block: str) -> None:
    table, destination = _route(caller, route_table_id, destination_cidr_block)
    if destination not in table.routes:
        message = f"no route with destination-cidr-block {destination} in route table {table.id}"
        raise Refusal("InvalidRoute.NotFound", message)
    caller.state.set_route(table.id, destination, None)


def _refuse_terminated_instance(caller: Caller) -> None:
    """On AWS it is off by now. The lab's is still shutting down, and must change no route."""
    session = caller.principal.arn.rpartition("/")[2]
    attached = {each.instance for each in caller.state.interfaces.values()}
    if session.startswith("i-") and session not in attached:
        raise Refusal("AuthFailure", f"The instance {session} has been terminated.", 401)


def _route(caller: Caller, table_id: str, cidr: str) -> tuple[RouteTable, str]:
    _refuse_terminated_instance(caller)
    table = find(caller, caller.state.route_tables, "rtb", table_id)
    destination = network(cidr, "DestinationCidrBlock")
    for local in (cidr for cidr, target in table.routes.items() if target == LOCAL):
        if IPv4Network(destination).subnet_of(IPv4Network(local)):
            message = f"The destination {destination} lies in the VPC's own range {local}"
            raise Refusal("InvalidParameterValue", message)
    return table, destination


def _target(caller: Caller, interface: str | None, *gateways: str | None) -> str:
    given = [each for each in (interface, *gateways) if each is not None]
    if len(given) != 1:
        code = "InvalidParameterCombination" if given else "MissingParameter"
        raise Refusal(code, "The request must contain exactly one target")
    if interface is not None:
        find(caller, caller.state.interfaces, "eni", interface)
    return given[0]
