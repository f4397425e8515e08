"""A service whose requests and replies are all checked against botocore's model."""

import inspect
import re
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from fake_aws import iam
from fake_aws.protocols.model import Invalid, Model, load, missing
from fake_aws.service import UNKNOWN_OPERATION, Service
from fake_aws.wire import Refusal, Reply, Request

type Output = dict[str, Any]
type Handler = Callable[..., Output | None]
"""Takes an `iam.Caller`, and the request's members as keywords in snake case."""


class ModelledService(Service):
    name: ClassVar[str]
    """In botocore, and in a signature's scope."""
    handlers: ClassVar[Mapping[str, Handler]]

    @property
    def model(self) -> Model:
        return load(self.name)

    @abstractmethod
    def read(self, request: Request, operation: str) -> dict[str, Any]:
        """The members, under the model's names."""

    @abstractmethod
    def write(self, request: Request, operation: str, output: Output) -> Reply: ...

    @abstractmethod
    def unknown(self, request: Request) -> Refusal: ...

    @abstractmethod
    def refusal(self, invalid: Invalid) -> Refusal: ...

    def before(self, caller: iam.Caller, operation: str, members: dict[str, Any]) -> None:
        """Take care of the members that all of a service's operations treat alike."""

    def answer(self, request: Request, operation: str) -> Reply:
        principal = iam.authenticate(self.state, request, self.name)
        if operation == UNKNOWN_OPERATION:
            raise self.unknown(request)
        caller = iam.Caller(self.state, principal, request.region, request.skew)
        handler = self.handlers[operation]
        try:
            members = self.members(request, operation)
            self.before(caller, operation, members)
            output = handler(caller, **_keywords(handler, members)) or {}
        except Invalid as invalid:
            raise self.refusal(invalid) from None
        self.model.check(self.model.part(operation, "output"), output, limits=False)
        return self.write(request, operation, output)

    def members(self, request: Request, operation: str) -> dict[str, Any]:
        members = self.read(request, operation)
        self.model.check(self.model.part(operation, "input"), members)
        return {name: value for name, value in members.items() if value is not None}


def _keywords(handler: Handler, members: Mapping[str, Any]) -> dict[str, Any]:
    """A member that the handler has no parameter for is refused, not ignored."""
    parameters = list(inspect.signature(handler).parameters.values())[1:]
    names = {_snake_case(name): name for name in members}
    if extra := names.keys() - {each.name for each in parameters}:
        raise Invalid("unknown", names[min(extra)], "Member must be one that the fake serves")
    for each in parameters:
        if each.default is each.empty and each.name not in names:
            raise missing(each.name.title().replace("_", ""))
    return {keyword: members[name] for keyword, name in names.items()}


def _snake_case(name: str) -> str:
    return re.sub("(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()
