"""The intrinsic functions: Ref, Fn::GetAtt, Fn::Join, Fn::Sub and Fn::Base64."""

import base64
import re
from collections.abc import Callable
from typing import Any

from fake_aws.wire import Refusal

type Lookup = Callable[[str, str | None], str]
"""The value of a resource or a pseudo parameter, or of a resource's attribute."""


def invalid(message: str) -> Refusal:
    return Refusal("ValidationError", message)


def resolve(value: Any, lookup: Lookup) -> Any:
    if value is None:
        raise invalid("Template format error: 'null' values are not allowed in templates")
    if isinstance(value, str) and "{{resolve:" in value:
        raise invalid("The fake serves no dynamic references")
    if isinstance(value, list):
        return [resolve(each, lookup) for each in value]
    if not isinstance(value, dict):
        return value
    if not any(key == "Ref" or key.startswith("Fn::") for key in value):
        return {key: resolve(each, lookup) for key, each in value.items()}
    match list(value.items()):
        case [("Ref", str(name))]:
            return lookup(name, None)
        case [("Fn::GetAtt", [str(name), str(attribute)])]:
            return lookup(name, attribute)
        case [("Fn::Join", [str(separator), list(parts)])]:
            return separator.join(_text(each, lookup) for each in parts)
        case [("Fn::Sub", str(text))]:
            return re.sub(
                r"\$\{([^}]*)\}", lambda found: _variable(found[1], lookup), _text(text, lookup)
            )
        case [("Fn::Base64", inner)]:
            return base64.b64encode(_text(inner, lookup).encode()).decode()
    raise invalid(f"Template error: {', '.join(value)} is malformed, or the fake does not serve it")


def _text(value: Any, lookup: Lookup) -> str:
    text = resolve(value, lookup)
    if not isinstance(text, str):
        raise invalid(f"Template error: {text} is not a string")
    return text


def _variable(name: str, lookup: Lookup) -> str:
    if name.startswith("!"):
        return f"${{{name[1:]}}}"
    if not re.fullmatch(r"[\w.:]+", name, re.ASCII):
        raise invalid(
            "Template error: variable names in Fn::Sub syntax must contain only alphanumeric "
            "characters, underscores, periods, and colons"
        )
    resource, _, attribute = name.partition(".")
    return lookup(resource, attribute or None)
