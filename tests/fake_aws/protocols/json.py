"""The awsJson1.1 protocol of SSM and ECR, and the restJson1 protocol of EKS."""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from fake_aws.protocols.model import Invalid, unknown
from fake_aws.protocols.modelled import ModelledService, Output
from fake_aws.protocols.query import scalar
from fake_aws.service import UNKNOWN_OPERATION
from fake_aws.wire import JSON_RPC, REST_JSON, Input, Refusal, Reply, Request, json_reply

JSON_1_1 = "application/x-amz-json-1.1"


class JsonRpcService(ModelledService):
    spelling = JSON_RPC

    def target(self, request: Request) -> str:
        """The operation that a well-formed request names."""
        prefix, _, name = request.header("X-Amz-Target").partition(".")
        sent = (request.method, request.path, request.headers.get_content_type(), prefix)
        return name if sent == ("POST", "/", JSON_1_1, self.model.metadata["targetPrefix"]) else ""

    def operation(self, request: Request) -> str:
        name = self.target(request)
        return name if name in self.handlers else UNKNOWN_OPERATION

    def read(self, request: Request, operation: str) -> dict[str, Any]:
        return Input(request.body).members

    def write(self, request: Request, operation: str, output: Output) -> Reply:
        given = {name: value for name, value in output.items() if value is not None}
        return json_reply(given, kind=JSON_1_1)

    def unknown(self, request: Request) -> Refusal:
        return Refusal("UnknownOperationException")

    def refusal(self, invalid: Invalid) -> Refusal:
        code = "SerializationException" if invalid.kind == "type" else "ValidationException"
        return Refusal(code, invalid.message)

    def error(self, request: Request, status: int, code: str, message: str) -> Reply:
        document = {"__type": code, "message": message} if message else {"__type": code}
        return json_reply(document, status, JSON_1_1)


class RestJsonService(ModelledService):
    spelling = REST_JSON

    def operation(self, request: Request) -> str:
        served = (name for name in self.handlers if self._match(request, name))
        return next(served, UNKNOWN_OPERATION)

    def _match(self, request: Request, operation: str) -> re.Match[str] | None:
        http = self.model.operations[operation]["http"]
        path = re.sub(r"\{(\w+)\}", r"(?P<\1>[^/]+)", http["requestUri"])
        return re.fullmatch(f"{http['method']} {path}", f"{request.method} {request.path}")

    def read(self, request: Request, operation: str) -> dict[str, Any]:
        route = self._match(request, operation)
        assert route
        places = {
            "uri": {name: unquote(value) for name, value in route.groupdict().items()},
            "querystring": dict(request.parameters()),
        }
        members = Input(request.body or b"{}").members
        for name, reference in self.model.part(operation, "input")["members"].items():
            if "location" in reference:
                if name in members:
                    raise unknown(name)
                with suppress(KeyError):
                    text = places[reference["location"]].pop(reference["locationName"])
                    members[name] = scalar(self.model.shape(reference), text, name)
        if places["querystring"]:
            raise unknown(min(places["querystring"]))
        return members

    def write(self, request: Request, operation: str, output: Output) -> Reply:
        return json_reply(output)

    def unknown(self, request: Request) -> Refusal:
        return Refusal("UnknownOperationException", status=404)

    def refusal(self, invalid: Invalid) -> Refusal:
        return Refusal("InvalidParameterException", invalid.message)

    def error(self, request: Request, status: int, code: str, message: str) -> Reply:
        return rest_json_error(status, code, message)


def rest_json_error(status: int, code: str, message: str) -> Reply:
    reply = json_reply({"message": message}, status)
    reply.headers["x-amzn-ErrorType"] = code
    return reply
