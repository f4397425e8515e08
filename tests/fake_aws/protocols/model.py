"""botocore's description of a service, and the check of a value against one of its shapes."""

import json
import re
import unicodedata
from collections.abc import Mapping
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

type Shape = Mapping[str, Any]

TYPES: dict[str, tuple[type, ...]] = {
    "structure": (dict,),
    "map": (dict,),
    "list": (list,),
    "string": (str,),
    "boolean": (bool,),
    **dict.fromkeys(("integer", "long"), (int,)),
    **dict.fromkeys(("double", "float", "timestamp"), (int, float)),
}


class Invalid(Exception):
    """A member that the model, or the fake, does not allow."""

    def __init__(
        self, kind: Literal["unknown", "missing", "type", "value"], member: str, rule: str
    ) -> None:
        super().__init__(f"{member}: {rule}")
        self.kind = kind
        self.member = member
        self.rule = rule

    @property
    def message(self) -> str:
        name = self.member[:1].lower() + self.member[1:]
        return (
            f"1 validation error detected: Value at '{name}' failed to satisfy constraint: "
            + self.rule
        )


def unknown(member: str) -> Invalid:
    return Invalid("unknown", member, "Member must be one that the operation has")


def missing(member: str) -> Invalid:
    return Invalid("missing", member, "Member must not be null")


def mistyped(member: str, shape: Shape) -> Invalid:
    return Invalid("type", member, f"Member must be of type {shape['type']}")


class Model:
    def __init__(self, document: Mapping[str, Any]) -> None:
        self.metadata: Mapping[str, str] = document["metadata"]
        self.operations: Mapping[str, Shape] = document["operations"]
        self._shapes: Mapping[str, Shape] = document["shapes"]

    def shape(self, reference: Shape) -> Shape:
        """The shape that a member names, with the member's own traits."""
        return {**self._shapes[reference["shape"]], **reference}

    def part(self, operation: str, part: Literal["input", "output"]) -> Shape:
        reference = self.operations[operation].get(part)
        return self.shape(reference) if reference else {"type": "structure", "members": {}}

    def check(self, shape: Shape, value: Any, path: str = "", *, limits: bool = True) -> None:
        """None stands for an absent member. AWS's own replies do not keep to the `limits`."""
        kind = shape["type"]
        if type(value) not in TYPES[kind]:
            raise mistyped(path, shape)
        if "enum" in shape and value not in shape["enum"]:
            raise Invalid("value", path, f"Member must satisfy enum value set: {shape['enum']}")
        if limits:
            _check_limits(shape, value, path)
        for name, reference, inner in _children(shape, value, f"{path}." if path else ""):
            self.check(self.shape(reference), inner, name, limits=limits)


@cache
def load(service: str) -> Model:
    """From the files of the AWS CLI. Importing its botocore would slow every start."""
    spec = find_spec("awscli")
    assert spec, "the AWS CLI is not installed"
    assert spec.origin
    newest = max(Path(spec.origin).parent.glob(f"botocore/data/{service}/*/service-2.json"))
    document = json.loads(newest.read_bytes(), object_hook=_without_prose)
    if service == "cloudformation":
        # A stack's own events have the stack's statuses, some of which the model's list lacks.
        document["shapes"]["ResourceStatus"]["enum"] += document["shapes"]["StackStatus"]["enum"]
    return Model(document)


def _without_prose(members: dict[str, Any]) -> dict[str, Any]:
    if isinstance(members.get("documentation"), str):
        del members["documentation"]
    return members


def _children(shape: Shape, value: Any, prefix: str) -> list[tuple[str, Shape, Any]]:
    match shape["type"]:
        case "list":
            return [(f"{prefix}{at}", shape["member"], each) for at, each in enumerate(value, 1)]
        case "map":
            keys = [(prefix + key, shape["key"], key) for key in value]
            return keys + [(prefix + key, shape["value"], each) for key, each in value.items()]
        case "structure":
            if extra := value.keys() - shape["members"].keys():
                raise unknown(prefix + min(extra))
            given = {name: each for name, each in value.items() if each is not None}
            if absent := set(shape.get("required", [])) - given.keys():
                raise missing(prefix + min(absent))
            return [(prefix + name, shape["members"][name], each) for name, each in given.items()]
    return []


def _check_limits(shape: Shape, value: Any, path: str) -> None:
    what, size = ("value", value) if isinstance(value, int | float) else ("length", len(value))
    if size < shape.get("min", size):
        rule = f"have {what} greater than or equal to {shape['min']}"
    elif size > shape.get("max", size):
        rule = f"have {what} less than or equal to {shape['max']}"
    elif "pattern" in shape and not matches(shape["pattern"], value):
        rule = f"satisfy regular expression pattern: {shape['pattern']}"
    else:
        return
    raise Invalid("value", path, f"Member must {rule}")


def matches(pattern: str, text: str) -> bool:
    r"""The patterns are Java's. A class such as `\p{L}` becomes those of the text's that it has."""

    def members(category: re.Match[str]) -> str:
        found = {each for each in text if unicodedata.category(each).startswith(category[1])}
        return re.escape("".join(found)) or "\uffff"

    return re.fullmatch(re.sub(r"\\p\{(\w\w?)\}", members, pattern), text, re.ASCII) is not None
