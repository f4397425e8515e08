"""EC2's endpoint, and its dialect of the Query protocol."""

from types import MappingProxyType
from typing import Any

from fake_aws.ec2 import describe, groups, interfaces, routes
from fake_aws.ec2.lookup import require
from fake_aws.iam import Caller
from fake_aws.protocols.model import Invalid, Shape
from fake_aws.protocols.modelled import Output
from fake_aws.protocols.query import QueryService
from fake_aws.wire import Problem, Refusal, Reply, Request, Spelling, xml_reply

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
SUBJECTS = {
    "RouteTableId": "rtb",
    "GroupId": "sg",
    "NetworkInterfaceId": "eni",
    "PrefixListId": "pl",
}
"""The first of these members that a request has names the resource that it needs permission on."""


class Ec2(QueryService):
    name = "ec2"
    spelling = SPELLING
    handlers = MappingProxyType(
        {
            "DescribeVpcs": describe.vpcs,
            "DescribeSubnets": describe.subnets,
            "DescribeRouteTables": describe.route_tables,
            "DescribeNetworkInterfaces": describe.interfaces,
            "DescribeSecurityGroupRules": describe.rules,
            "DescribeImages": describe.images,
            "DescribeInstanceTypeOfferings": describe.offerings,
            "GetManagedPrefixListEntries": describe.prefix_list_entries,
            "CreateRoute": routes.create,
            "ReplaceRoute": routes.replace,
            "DeleteRoute": routes.delete,
            "ModifyNetworkInterfaceAttribute": interfaces.modify,
            "AuthorizeSecurityGroupIngress": groups.authorize,
            "RevokeSecurityGroupIngress": groups.revoke,
            "DeleteSecurityGroup": groups.delete,
        }
    )

    def before(self, caller: Caller, operation: str, members: dict[str, Any]) -> None:
        if subject := next((name for name in SUBJECTS if name in members), None):
            require(caller, operation, SUBJECTS[subject], members[subject])
        else:
            caller.require(f"ec2:{operation}")
        if members.pop("DryRun", False):
            message = "Request would have succeeded, but DryRun flag is set."
            raise Refusal("DryRunOperation", message, 412)

    def parameter(self, name: str, reference: Shape) -> str:
        located = super().parameter(name, reference)
        return str(reference.get("queryName", located[0].upper() + located[1:]))

    def item_prefix(self, path: str) -> str:
        return path

    def write(self, request: Request, operation: str, output: Output) -> Reply:
        elements = self.elements(self.model.part(operation, "output"), output)
        content = {"requestId": request.id, **(elements or {"return": True})}
        return xml_reply(
            f"{operation}Response", content, ns=f"{self.model.metadata['xmlNamespace']}/"
        )

    def unknown(self, request: Request) -> Refusal:
        action = request.form().get("Action", "")
        return Refusal("InvalidAction", f"The action {action} is not valid for this web service.")

    def refusal(self, invalid: Invalid) -> Refusal:
        name = invalid.member
        if invalid.kind == "unknown":
            return Refusal("UnknownParameter", f"The parameter {name} is not recognized")
        if invalid.kind == "missing":
            return Refusal("MissingParameter", f"The request must contain the parameter {name}")
        return Refusal("InvalidParameterValue", f"Value for {name} is invalid. {invalid.rule}")

    def error(self, request: Request, status: int, code: str, message: str) -> Reply:
        errors = {"Error": {"Code": code, "Message": message}}
        return xml_reply("Response", {"Errors": errors, "RequestID": request.id}, status)
