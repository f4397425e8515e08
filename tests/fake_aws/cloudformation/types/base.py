"""What the engine needs of a resource type, and the check of a resource's properties."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from fake_aws import iam
from fake_aws.protocols.model import matches
from fake_aws.tags import tag_list, tags_of
from fake_aws.wire import Refusal

type Properties = dict[str, Any]
type Schema = Mapping[str, Any]
"""By property: `str`, `int`, `bool`, `dict` for any document, a schema, or a list of one."""
type Created = tuple[str, dict[str, str]]
"""The physical ID, and the attributes."""

TAGS = [{"Key": str, "Value": str}]
TAG_TEXT = r"[\p{L}\p{Z}\p{N}_.:/=+\-@]{0,256}"


class NotYet(Exception):
    """Something that the resource needs has yet to spread. The engine tries again."""


class ResourceType(ABC):
    schema: ClassVar[Schema]
    required: ClassVar[tuple[str, ...]] = ()
    create_only: ClassVar[tuple[str, ...]] = ()
    """A change of one of these replaces the resource."""
    attributes: ClassVar[tuple[str, ...]] = ()
    system_tags: ClassVar[bool] = True
    deleted_first: ClassVar[bool] = False
    """Whether it goes before its replacement is made."""

    def __init__(self, caller: iam.Caller, stack_name: str, name: str) -> None:
        self.caller = caller
        self.state = caller.state
        self._names = (stack_name, name)

    @abstractmethod
    def create(self, properties: Properties) -> Created: ...

    def update(self, physical_id: str, old: Properties, new: Properties) -> None:
        raise NotImplementedError("every property is create-only")

    @abstractmethod
    def delete(self, physical_id: str, properties: Properties) -> None: ...

    @classmethod
    def replaces(cls, old: Properties, new: Properties) -> bool:
        return any(old.get(name) != new.get(name) for name in cls.create_only)

    @staticmethod
    def with_tags(properties: Properties, tags: dict[str, str]) -> Properties:
        """The resource's own come last, and so win."""
        own = properties.get("Tags", [])
        return properties | {"Tags": tag_list(tags) + own if isinstance(own, list) else own}

    def conform(self, properties: Properties) -> Properties:
        """Checked, with scalars converted as CloudFormation does, and `Tags` as a dict."""
        result: Properties = _conform(self.schema, properties, "#")
        if absent := [name for name in self.required if name not in result]:
            raise invalid_model(f"#: required key [{absent[0]}] not found")
        if "Tags" in result:
            result["Tags"] = tags_of(result["Tags"])
        return result

    def new_name(self, longest: int) -> str:
        """`STACK-LOGICALID-RANDOM`. The first two share the room that is left."""
        stack, name = self._names
        room = longest - 14
        stack = stack[: max(room // 2, room - len(name))]
        return f"{stack}-{name[: room - len(stack)]}-{iam.unique_id('', 12)}"


def check_tags(tags: dict[str, str]) -> None:
    """EC2 takes any text. IAM, EKS and S3 do not."""
    for text in (*tags, *tags.values()):
        if not matches(TAG_TEXT, text):
            raise Refusal("InvalidTag", f"The tag {text} must satisfy the pattern {TAG_TEXT}")


def invalid_model(reason: str) -> Refusal:
    return Refusal("InvalidRequest", f"Model validation failed ({reason})")


def _conform(schema: Any, value: Any, path: str) -> Any:
    if isinstance(schema, Mapping) and isinstance(value, dict):
        if extra := value.keys() - schema.keys():
            raise invalid_model(f"{path}: extraneous key [{min(extra)}] is not permitted")
        return {key: _conform(schema[key], each, f"{path}/{key}") for key, each in value.items()}
    if isinstance(schema, list) and isinstance(value, list):
        return [_conform(schema[0], each, f"{path}/{at}") for at, each in enumerate(value)]
    if schema is dict and isinstance(value, dict):
        return value
    if not isinstance(value, dict | list):
        text = str(value).lower() if isinstance(value, bool) else str(value)
        if schema is str:
            return text
        if schema is bool and text in ("true", "false"):
            return text == "true"
        if schema is int and re.fullmatch("-?[0-9]+", text):
            return int(text)
    raise invalid_model(f"{path}: {value!r} is not of the expected type")
