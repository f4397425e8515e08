"""The Query protocol of STS, IAM and CloudFormation, and EC2's dialect of it."""

import re
from datetime import UTC, datetime
from typing import Any

from fake_aws.protocols.model import Invalid, Shape, mistyped, unknown
from fake_aws.protocols.modelled import ModelledService, Output
from fake_aws.service import UNKNOWN_OPERATION
from fake_aws.wire import QUERY, Refusal, Reply, Request, xml_reply


class QueryService(ModelledService):
    spelling = QUERY

    def operation(self, request: Request) -> str:
        action = request.form().get("Action", "")
        return action if action in self.handlers else UNKNOWN_OPERATION

    def read(self, request: Request, operation: str) -> dict[str, Any]:
        form = {name: text for name, text in request.form().items() if "X-Amz-" not in name}
        del form["Action"]
        if form.pop("Version", None) != self.model.metadata["apiVersion"]:
            raise self.unknown(request)
        members: dict[str, Any] = self._take(self.model.part(operation, "input"), "", form) or {}
        if form:
            raise unknown(min(form))
        return members

    def parameter(self, name: str, reference: Shape) -> str:
        return str(reference.get("locationName", name))

    def item_prefix(self, path: str) -> str:
        return f"{path}.member"

    def _take(self, shape: Shape, path: str, form: dict[str, str]) -> Any:
        """Remove the parameters at and below `path` from the form, and return their value."""
        if shape["type"] not in ("structure", "list", "map"):
            return scalar(shape, form.pop(path), path) if path in form else None
        if shape["type"] == "list" and form.get(path) == "":
            del form[path]
            return []
        prefix = f"{path}." if path else ""
        if shape["type"] == "map" or not any(name.startswith(prefix) for name in form):
            return None
        if shape["type"] == "structure":
            members = {
                name: self._take(self.model.shape(each), prefix + self.parameter(name, each), form)
                for name, each in shape["members"].items()
            }
            return {name: value for name, value in members.items() if value is not None}
        items: list[Any] = []
        member = self.model.shape(shape["member"])
        while True:
            item = self._take(member, f"{self.item_prefix(path)}.{len(items) + 1}", form)
            if item is None:
                return items
            items.append(item)

    def write(self, request: Request, operation: str, output: Output) -> Reply:
        shape = self.model.part(operation, "output")
        content = {
            f"{operation}Result": self.elements(shape, output) if shape["members"] else None,
            "ResponseMetadata": {"RequestId": request.id},
        }
        return xml_reply(f"{operation}Response", content, ns=self.model.metadata["xmlNamespace"])

    def elements(self, shape: Shape, value: Any) -> Any:
        """The value as `xml_reply` takes it."""
        match shape["type"]:
            case "structure":
                given = [
                    (name, shape["members"][name]) for name in value if value[name] is not None
                ]
                return {
                    each.get("locationName", name): self.elements(
                        self.model.shape(each), value[name]
                    )
                    for name, each in given
                }
            case "list":
                member = self.model.shape(shape["member"])
                items = [self.elements(member, each) for each in value]
                return {member.get("locationName", "member"): items}
            case "timestamp":
                moment = datetime.fromtimestamp(value, UTC).isoformat(timespec="milliseconds")
                return moment.replace("+00:00", "Z")
        return value

    def unknown(self, request: Request) -> Refusal:
        form = request.form()
        action, version = form.get("Action", ""), form.get("Version", "NO_VERSION_SPECIFIED")
        return Refusal("InvalidAction", f"Could not find operation {action} for version {version}")

    def refusal(self, invalid: Invalid) -> Refusal:
        code = "MalformedInput" if invalid.kind == "type" else "ValidationError"
        return Refusal(code, invalid.message)

    def error(self, request: Request, status: int, code: str, message: str) -> Reply:
        content = error_content(request, status, code, message)
        return xml_reply("ErrorResponse", content, status, self.model.metadata["xmlNamespace"])


def error_content(request: Request, status: int, code: str, message: str) -> Output:
    fault = "Receiver" if status >= 500 else "Sender"
    return {"Error": {"Type": fault, "Code": code, "Message": message}, "RequestId": request.id}


def scalar(shape: Shape, text: str, path: str) -> str | int | bool:
    """A value that was sent as text, in a form, a URL or a header."""
    if shape["type"] == "string":
        return text
    if shape["type"] == "boolean" and text in ("true", "false"):
        return text == "true"
    if shape["type"] in ("integer", "long") and re.fullmatch("-?[0-9]+", text):
        return int(text)
    raise mistyped(path, shape)
