"""Dataclasses from JSON. This module needs only the standard library."""

from collections.abc import Callable
from dataclasses import is_dataclass
from functools import cache
from typing import Any, get_args, get_origin, get_type_hints


def decode[T](kind: Callable[..., T], members: dict[str, Any]) -> T:
    """The reverse of `dataclasses.asdict`, for members that are lists or dicts of records too."""
    hints = _hints(kind)
    return kind(**{name: _member(hints.get(name), value) for name, value in members.items()})


@cache
def _hints(kind: object) -> dict[str, Any]:
    return get_type_hints(kind)


def _member(hint: Any, value: Any) -> Any:
    if isinstance(hint, type) and is_dataclass(hint):
        return decode(hint, value)
    if get_origin(hint) is list:
        return [_member(get_args(hint)[0], each) for each in value]
    if get_origin(hint) is dict:
        return {key: _member(get_args(hint)[1], each) for key, each in value.items()}
    return value
