"""A principal at work in a region, by a call of its own or through a stack."""

from dataclasses import dataclass

from fake_aws.iam.keys import Principal
from fake_aws.iam.policy import Context
from fake_aws.names import WORLD, arn, global_arn
from fake_aws.state import State


@dataclass(frozen=True)
class Caller:
    state: State
    principal: Principal
    region: str
    skew: float = 0
    via: str | None = None
    """The service that makes the calls on the principal's behalf."""

    @property
    def partition(self) -> str:
        return WORLD[self.region].partition

    def arn(self, service: str, resource: str) -> str:
        if service == "iam":
            return global_arn(service, self.partition, resource)
        return arn(service, self.region, resource)

    def require(self, actions: str, resource: str = "*", context: Context | None = None) -> None:
        """`actions` is like `ec2:CreateTags DeleteTags`: several of one service."""
        service, _, names = actions.partition(":")
        keys: Context = {
            "aws:RequestedRegion": "us-east-1" if service == "iam" else self.region,
            "aws:ViaAWSService": "true" if self.via else "false",
            **dict.fromkeys(
                ("aws:CalledVia", "aws:CalledViaFirst", "aws:CalledViaLast"), self.via or []
            ),
            **(context or {}),
        }
        for name in names.split():
            self.principal.require(f"{service}:{name}", resource, keys)

    def pass_role(self, role_arn: str, service: str) -> None:
        self.require("iam:PassRole", role_arn, {"iam:PassedToService": f"{service}.amazonaws.com"})
