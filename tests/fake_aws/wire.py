"""Requests, replies, and how AWS's common protocols spell an error."""

import json
import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.message import Message
from enum import Enum, auto
from typing import Any
from urllib.parse import parse_qsl
from xml.sax.saxutils import escape

STS_NAMESPACE = "https://sts.amazonaws.com/doc/2011-06-15/"


@dataclass
class Request:
    method: str
    path: str
    """As it was sent, still percent-encoded."""
    query: str
    headers: Message
    body: bytes
    client: str
    region: str
    arrived: float
    """The true time, by which lifetimes are measured."""
    skew: float
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    principal: str = ""
    """Set by whoever authenticates the request, for the call log."""

    @property
    def now(self) -> float:
        """The time on the clock that this client sees."""
        return self.arrived + self.skew

    @property
    def host(self) -> str:
        return self.header("Host").partition(":")[0].lower()

    def header(self, name: str) -> str:
        return ",".join(self.headers.get_all(name, []))

    def parameters(self) -> list[tuple[str, str]]:
        return parse_qsl(self.query, keep_blank_values=True)

    def form(self) -> dict[str, str]:
        """The Query protocol's parameters, from the URL and the body."""
        form = dict(self.parameters())
        if self.headers.get_content_type() == "application/x-www-form-urlencoded":
            form.update(parse_qsl(self.body.decode(errors="replace"), keep_blank_values=True))
        return form


@dataclass
class Reply:
    status: int
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)


class Problem(Enum):
    """A refusal that every service can give, under a name that depends on its protocol."""

    UNSIGNED = auto()
    MALFORMED_SIGNATURE = auto()
    BAD_SIGNATURE = auto()
    UNKNOWN_KEY = auto()
    EXPIRED_KEY = auto()
    DENIED = auto()
    THROTTLED = auto()
    INTERNAL = auto()


type Spelling = Mapping[Problem, tuple[int, str]]

JSON_RPC: Spelling = {
    Problem.UNSIGNED: (400, "MissingAuthenticationTokenException"),
    Problem.MALFORMED_SIGNATURE: (400, "IncompleteSignatureException"),
    Problem.BAD_SIGNATURE: (400, "InvalidSignatureException"),
    Problem.UNKNOWN_KEY: (400, "UnrecognizedClientException"),
    Problem.EXPIRED_KEY: (400, "ExpiredTokenException"),
    Problem.DENIED: (400, "AccessDeniedException"),
    Problem.THROTTLED: (400, "ThrottlingException"),
    Problem.INTERNAL: (500, "InternalServerError"),
}
REST_JSON: Spelling = {
    **{problem: (403, code) for problem, (_, code) in JSON_RPC.items()},
    Problem.THROTTLED: (429, "TooManyRequestsException"),
    Problem.INTERNAL: (500, "ServerException"),
}
QUERY: Spelling = {
    Problem.UNSIGNED: (403, "MissingAuthenticationToken"),
    Problem.MALFORMED_SIGNATURE: (400, "IncompleteSignature"),
    Problem.BAD_SIGNATURE: (403, "SignatureDoesNotMatch"),
    Problem.UNKNOWN_KEY: (403, "InvalidClientTokenId"),
    Problem.EXPIRED_KEY: (403, "ExpiredToken"),
    Problem.DENIED: (403, "AccessDenied"),
    Problem.THROTTLED: (400, "Throttling"),
    Problem.INTERNAL: (500, "InternalFailure"),
}


class Refusal(Exception):
    """Ends a call with a common problem, or with an error code of the service's own."""

    def __init__(self, reason: Problem | str, message: str = "", status: int = 400) -> None:
        super().__init__(message)
        self.reason = reason
        self.message = message
        self.status = status

    def spell(self, spelling: Spelling) -> tuple[int, str]:
        if isinstance(self.reason, Problem):
            return spelling[self.reason]
        return self.status, self.reason


def json_reply(document: object, status: int = 200, kind: str = "application/json") -> Reply:
    return Reply(status, json.dumps(document).encode(), {"Content-Type": kind})


def xml_reply(root: str, content: Mapping[str, object], status: int = 200, ns: str = "") -> Reply:
    attribute = f' xmlns="{ns}"' if ns else ""
    body = f"<{root}{attribute}>{_elements(content)}</{root}>\n"
    return Reply(status, body.encode(), {"Content-Type": "text/xml"})


def _elements(content: object) -> str:
    """A list repeats its element, and None leaves it out."""
    if isinstance(content, Mapping):
        return "".join(
            f"<{tag}>{_elements(each)}</{tag}>"
            for tag, inner in content.items()
            for each in (inner if isinstance(inner, list) else [inner])
            if each is not None
        )
    return str(content).lower() if isinstance(content, bool) else escape(str(content))


def rfc3339(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class Input:
    """The JSON body of a call that botocore has no model of. Its members are checked when read."""

    def __init__(self, body: bytes) -> None:
        try:
            members = json.loads(body)
        except ValueError:
            members = None
        if not isinstance(members, dict):
            raise Refusal("SerializationException", "The body is not a JSON object")
        self.members: dict[str, Any] = members

    def optional_text(self, name: str, pattern: str = ".*") -> str | None:
        value = self.members.get(name)
        if value is None:
            return None
        if not isinstance(value, str):
            raise Refusal("SerializationException", f"{name} is not a string")
        if not re.fullmatch(pattern, value, re.DOTALL | re.ASCII):
            raise violation(name, f"Member must satisfy regular expression pattern: {pattern}")
        return value

    def text(self, name: str, pattern: str = ".*") -> str:
        value = self.optional_text(name, pattern)
        if value is None:
            raise violation(name, "Member must not be null")
        return value

    def number(self, name: str, low: float, high: float, default: float) -> float:
        value: object = self.members.get(name)
        if value is None:
            return default
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise Refusal("SerializationException", f"{name} is not a number")
        if value < low:
            raise violation(name, f"Member must have value greater than or equal to {low}")
        if value > high:
            raise violation(name, f"Member must have value less than or equal to {high}")
        return value


def violation(member: str, constraint: str) -> Refusal:
    name = member[0].lower() + member[1:]
    return Refusal(
        "ValidationException",
        f"1 validation error detected: Value at '{name}' failed to satisfy constraint: "
        + constraint,
    )
