"""What the gateway needs of a service, and the parts that a protocol's services share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import ClassVar

from fake_aws.state import State
from fake_aws.wire import JSON_RPC, REST_JSON, Input, Refusal, Reply, Request, Spelling, json_reply

UNKNOWN_OPERATION = "Unknown"
JSON_1_1 = "application/x-amz-json-1.1"


class Service(ABC):
    spelling: ClassVar[Spelling]

    def __init__(self, state: State) -> None:
        self.state = state

    @abstractmethod
    def operation(self, request: Request) -> str:
        """Name the call for faults and the log, without judging or applying it."""

    @abstractmethod
    def answer(self, request: Request, operation: str) -> Reply:
        """Apply the call, or raise a `Refusal`. The state's lock is held."""

    @abstractmethod
    def error(self, request: Request, status: int, code: str, message: str) -> Reply: ...

    def serve(self, request: Request, operation: str) -> Reply:
        with self.state.lock:
            return self.answer(request, operation)


type JsonOperation = Callable[[Request, Input], Mapping[str, object]]


class JsonRpcService(Service):
    """The awsJson1.1 protocol, which SSM and ECR speak."""

    spelling = JSON_RPC
    target: ClassVar[str]

    @abstractmethod
    def operations(self) -> Mapping[str, JsonOperation]: ...

    def operation(self, request: Request) -> str:
        target, _, name = request.header("X-Amz-Target").partition(".")
        known = (
            (request.method, request.path, target) == ("POST", "/", self.target)
            and request.headers.get_content_type() == JSON_1_1
            and name in self.operations()
        )
        return name if known else UNKNOWN_OPERATION

    def answer(self, request: Request, operation: str) -> Reply:
        if operation == UNKNOWN_OPERATION:
            raise Refusal("UnknownOperationException")
        output = self.operations()[operation](request, Input(request.body))
        return json_reply(output, kind=JSON_1_1)

    def error(self, request: Request, status: int, code: str, message: str) -> Reply:
        document = {"__type": code, "message": message} if message else {"__type": code}
        return json_reply(document, status, JSON_1_1)


class RestJsonService(Service):
    """The restJson1 protocol, which EKS and Roles Anywhere speak."""

    spelling = REST_JSON

    def error(self, request: Request, status: int, code: str, message: str) -> Reply:
        reply = json_reply({"message": message}, status)
        reply.headers["x-amzn-ErrorType"] = code
        return reply
