"""EC2: route tables and network interfaces, in its dialect of the Query protocol."""

import re
from collections.abc import Callable, Mapping
from ipaddress import IPv4Network
from urllib.parse import parse_qsl

from fake_aws import iam
from fake_aws.names import ACCOUNT, arn
from fake_aws.network import LOCAL, Interface, RouteTable
from fake_aws.service import UNKNOWN_OPERATION, Service
from fake_aws.wire import Problem, Refusal, Reply, Request, Spelling, xml_reply

VERSION = "2016-11-15"
NAMESPACE = f"http://ec2.amazonaws.com/doc/{VERSION}/"

SPELLING: Spelling = {
    Problem.UNSIGNED: (401, "AuthFailure"),
    Problem.MALFORMED_SIGNATURE: (401, "AuthFailure"),
    Problem.BAD_SIGNATURE: (401, "AuthFailure"),
    Problem.UNKNOWN_KEY: (401, "AuthFailure"),
    Problem.EXPIRED_KEY: (400, "RequestExpired"),
    Problem.DENIED: (403, "UnauthorizedOperation"),
    Problem.THROTTLED: (503, "RequestLimitExceeded"),
    Problem.INTERNAL: (500, "InternalError"),
}

TARGETS = {"NetworkInterfaceId": "eni-", "TransitGatewayId": "tgw-", "GatewayId": ""}
"""The parameters that name a route's target, and how their values begin."""
ROUTE = "RouteTableId|DestinationCidrBlock"
PARAMETERS = {
    "DescribeRouteTables": r"RouteTableId\.[1-9]\d*",
    "CreateRoute": "|".join([ROUTE, *TARGETS]),
    "ReplaceRoute": "|".join([ROUTE, *TARGETS]),
    "DeleteRoute": ROUTE,
    "DescribeNetworkInterfaces": r"NetworkInterfaceId\.[1-9]\d*",
    "ModifyNetworkInterfaceAttribute": r"NetworkInterfaceId|SourceDestCheck\.Value",
}


class Form:
    def __init__(self, request: Request) -> None:
        self.region = request.region
        self.values = dict(request.parameters())
        if request.headers.get_content_type() == "application/x-www-form-urlencoded":
            self.values.update(parse_qsl(request.body.decode(errors="replace")))

    def text(self, name: str) -> str:
        if name not in self.values:
            raise Refusal("MissingParameter", f"The request must contain the parameter {name}")
        return self.values[name]

    def flag(self, name: str) -> bool:
        if self.text(name) not in ("true", "false"):
            raise self._invalid(name)
        return self.text(name) == "true"

    def items(self, name: str) -> list[str]:
        return [value for key, value in self.values.items() if key.startswith(f"{name}.")]

    def destination(self) -> str:
        text = self.text("DestinationCidrBlock")
        try:
            if "/" in text:
                return str(IPv4Network(text, strict=False))
        except ValueError:
            pass
        raise self._invalid("DestinationCidrBlock")

    def _invalid(self, name: str) -> Refusal:
        message = f"Value ({self.values[name]}) for parameter {name} is invalid."
        return Refusal("InvalidParameterValue", message)


class Ec2(Service):
    spelling = SPELLING

    def operation(self, request: Request) -> str:
        action = Form(request).values.get("Action", "")
        return action if action in PARAMETERS else UNKNOWN_OPERATION

    def answer(self, request: Request, operation: str) -> Reply:
        principal = iam.authenticate(self.state, request, "ec2")
        form = Form(request)
        if operation == UNKNOWN_OPERATION or form.text("Version") != VERSION:
            action = form.text("Action")
            raise Refusal(
                "InvalidAction", f"The action {action} is not valid for this web service."
            )
        for name in form.values:
            if not re.fullmatch(f"Action|Version|DryRun|{PARAMETERS[operation]}", name):
                raise Refusal("UnknownParameter", f"The parameter {name} is not recognized")
        table = form.values.get("RouteTableId")
        resource = arn("ec2", request.region, f"route-table/{table}")
        principal.require(f"ec2:{operation}", resource if table else "*")
        if "DryRun" in form.values and form.flag("DryRun"):
            message = "Request would have succeeded, but DryRun flag is set."
            raise Refusal("DryRunOperation", message, 412)
        handlers: dict[str, Callable[[Form], Mapping[str, object] | None]] = {
            "DescribeRouteTables": self._describe_tables,
            "CreateRoute": self._create_route,
            "ReplaceRoute": self._replace_route,
            "DeleteRoute": self._delete_route,
            "DescribeNetworkInterfaces": self._describe_interfaces,
            "ModifyNetworkInterfaceAttribute": self._modify_interface,
        }
        content = {"requestId": request.id, **(handlers[operation](form) or {"return": True})}
        return xml_reply(f"{operation}Response", content, ns=NAMESPACE)

    def error(self, request: Request, status: int, code: str, message: str) -> Reply:
        errors = {"Error": {"Code": code, "Message": message}}
        return xml_reply("Response", {"Errors": errors, "RequestID": request.id}, status)

    def _table(self, form: Form, name: str) -> RouteTable:
        table = self.state.route_tables.get(name)
        if table is None or table.region != form.region:
            message = f"The routeTable ID '{name}' does not exist"
            raise Refusal("InvalidRouteTableID.NotFound", message)
        return table

    def _interface(self, form: Form, name: str) -> Interface:
        interface = self.state.interfaces.get(name)
        if interface is None or interface.region != form.region:
            message = f"The networkInterface ID '{name}' does not exist"
            raise Refusal("InvalidNetworkInterfaceID.NotFound", message)
        return interface

    def _target(self, form: Form) -> str:
        given = [name for name in TARGETS if name in form.values]
        if len(given) != 1:
            code = "InvalidParameterCombination" if given else "MissingParameter"
            raise Refusal(code, f"The request must contain exactly one of {', '.join(TARGETS)}")
        target = form.text(given[0])
        return self._interface(form, target).id if given == ["NetworkInterfaceId"] else target

    def _route(self, form: Form) -> tuple[RouteTable, str]:
        table = self._table(form, form.text("RouteTableId"))
        destination = form.destination()
        for local in (cidr for cidr, target in table.routes.items() if target == LOCAL):
            if IPv4Network(destination).subnet_of(IPv4Network(local)):
                message = f"The destination {destination} lies in the VPC's own range {local}"
                raise Refusal("InvalidParameterValue", message)
        return table, destination

    def _create_route(self, form: Form) -> None:
        (table, destination) = self._route(form)
        target = self._target(form)
        if table.routes.get(destination, target) != target:
            message = f"The route identified by {destination} already exists."
            raise Refusal("RouteAlreadyExists", message)
        self.state.set_route(table.id, destination, target)

    def _replace_route(self, form: Form) -> None:
        (table, destination) = self._route(form)
        target = self._target(form)
        if destination not in table.routes:
            raise Refusal(
                "InvalidParameterValue",
                f"There is no route defined for '{destination}' in the route table. "
                "Use CreateRoute instead.",
            )
        self.state.set_route(table.id, destination, target)

    def _delete_route(self, form: Form) -> None:
        table, destination = self._route(form)
        if destination not in table.routes:
            message = (
                f"no route with destination-cidr-block {destination} in route table {table.id}"
            )
            raise Refusal("InvalidRoute.NotFound", message)
        self.state.set_route(table.id, destination, None)

    def _modify_interface(self, form: Form) -> None:
        interface = self._interface(form, form.text("NetworkInterfaceId"))
        self.state.set_source_dest_check(interface.id, form.flag("SourceDestCheck.Value"))

    def _describe_tables(self, form: Form) -> Mapping[str, object]:
        named = [self._table(form, each) for each in form.items("RouteTableId")]
        every = [each for each in self.state.route_tables.values() if each.region == form.region]
        return {"routeTableSet": [self._table_item(each) for each in named or every]}

    def _table_item(self, table: RouteTable) -> Mapping[str, object]:
        return {
            "routeTableId": table.id,
            "vpcId": table.vpc,
            "ownerId": ACCOUNT,
            "routeSet": [self._route_item(*each) for each in table.routes.items()],
            # This repeats the table's ID one level down, as EC2 does.
            "associationSet": [
                {
                    "routeTableAssociationId": table.id.replace("rtb", "rtbassoc"),
                    "routeTableId": table.id,
                    "subnetId": table.id.replace("rtb", "subnet"),
                    "main": False,
                    "associationState": {"state": "associated"},
                }
            ],
            "propagatingVgwSet": [],
            "tagSet": [],
        }

    def _route_item(self, destination: str, target: str) -> Mapping[str, object]:
        kind = next(name for name, start in TARGETS.items() if target.startswith(start))
        interface = self.state.interfaces.get(target)
        owner = {"instanceId": interface.instance, "instanceOwnerId": ACCOUNT} if interface else {}
        listed = destination.startswith("pl-")
        return {
            "destinationPrefixListId" if listed else "destinationCidrBlock": destination,
            **owner,
            kind[0].lower() + kind[1:]: target,
            "state": "blackhole" if kind == "NetworkInterfaceId" and not interface else "active",
            "origin": "CreateRouteTable" if target == LOCAL else "CreateRoute",
        }

    def _describe_interfaces(self, form: Form) -> Mapping[str, object]:
        named = [self._interface(form, each) for each in form.items("NetworkInterfaceId")]
        every = [each for each in self.state.interfaces.values() if each.region == form.region]
        return {"networkInterfaceSet": [_interface_item(each) for each in named or every]}


def _interface_item(interface: Interface) -> Mapping[str, object]:
    return {
        "networkInterfaceId": interface.id,
        "vpcId": interface.vpc,
        "ownerId": ACCOUNT,
        "status": "in-use",
        "macAddress": interface.mac,
        "privateIpAddress": interface.address,
        "sourceDestCheck": interface.source_dest_check,
        "attachment": {"instanceId": interface.instance, "deviceIndex": 0, "status": "attached"},
        "privateIpAddressesSet": [{"privateIpAddress": interface.address, "primary": True}],
        "ipv4PrefixSet": [{"ipv4Prefix": each} for each in interface.prefixes],
        "interfaceType": "interface",
        "tagSet": [],
    }
