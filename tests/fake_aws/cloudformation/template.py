"""A template, and the faults for which CloudFormation refuses it before it makes anything."""

import json
import re
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import Any

from fake_aws.cloudformation.functions import invalid, resolve
from fake_aws.cloudformation.types import TYPES
from fake_aws.entities import Stack
from fake_aws.names import ACCOUNT, WORLD

MOST_BYTES = 51200
SECTIONS = {"AWSTemplateFormatVersion", "Description", "Metadata", "Resources", "Outputs"}
RESOURCE_KEYS = {"Type", "Properties", "Metadata", "DependsOn"}
PSEUDO_PARAMETERS = ("AccountId", "Partition", "Region", "StackId", "StackName", "URLSuffix")


@dataclass(frozen=True)
class Declaration:
    type: str
    properties: Any
    metadata: Any
    needs: list[str] = field(compare=False)


@dataclass(frozen=True)
class Template:
    """Two are equal if an update from one to the other would have nothing to do."""

    resources: dict[str, Declaration]
    outputs: dict[str, Any]
    description: str | None = field(compare=False)


def pseudo_parameters(stack: Stack) -> dict[str, str]:
    place = WORLD[stack.region]
    values = (ACCOUNT, place.partition, stack.region, stack.id, stack.name, place.dns_suffix)
    return {f"AWS::{name}": value for name, value in zip(PSEUDO_PARAMETERS, values, strict=True)}


def stored(body: str) -> str:
    """CloudFormation keeps a template in ASCII, with `?` for any other character."""
    if len(body.encode()) > MOST_BYTES:
        raise invalid(
            "1 validation error detected: Value at 'templateBody' failed to satisfy constraint: "
            f"Member must have length less than or equal to {MOST_BYTES}"
        )
    return body.encode("ascii", "replace").decode()


def parse(body: str) -> Template:
    try:
        document = json.loads(body)
    except ValueError as error:
        raise _format_error(f"JSON not well-formed. ({error})") from None
    _check_keys(document, SECTIONS, "the template")
    if document.get("AWSTemplateFormatVersion", "2010-09-09") != "2010-09-09":
        raise _format_error("2010-09-09 is the only supported value for AWSTemplateFormatVersion.")
    if len(document.get("Description", "")) > 1024:
        raise _format_error("'Description' length is greater than 1024.")
    declared, outputs = document.get("Resources"), document.get("Outputs", {})
    if not declared:
        raise _format_error("At least one Resources member must be defined.")
    for name in (*declared, *outputs):
        if not re.fullmatch("[A-Za-z0-9]+", name):
            raise _format_error(f"Resource name {name} is non alphanumeric.")
    for name, each in declared.items():
        _check_keys(each, RESOURCE_KEYS, name)
    types = {name: str(each.get("Type")) for name, each in declared.items()}
    if unknown := set(types.values()) - TYPES.keys():
        raise _format_error(f"Unrecognized resource types: [{', '.join(sorted(unknown))}]")
    for name, each in outputs.items():
        _check_keys(each, {"Value", "Description"}, name)
        if not isinstance(resolve(each.get("Value"), lambda *_: ""), str):
            raise _format_error(
                "The Value field of every Outputs member must evaluate to a String."
            )
        _references(each, types, "Outputs")
    resources = {name: _declaration(each, types) for name, each in declared.items()}
    try:
        TopologicalSorter({name: each.needs for name, each in resources.items()}).prepare()
    except CycleError as cycle:
        raise invalid(
            f"Circular dependency between resources: [{', '.join(cycle.args[1][1:])}]"
        ) from None
    return Template(resources, outputs, document.get("Description"))


def _declaration(members: dict[str, Any], types: dict[str, str]) -> Declaration:
    properties, metadata = members.get("Properties", {}), members.get("Metadata", {})
    depends_on = members.get("DependsOn", [])
    explicit = [
        {"Ref": each} for each in (depends_on if isinstance(depends_on, list) else [depends_on])
    ]
    needs = _references([properties, metadata, explicit], types, "Resources")
    return Declaration(members["Type"], properties, metadata, needs)


def _references(value: Any, types: dict[str, str], block: str) -> list[str]:
    """The resources that a value's functions name."""
    found = set()

    def note(name: str, attribute: str | None) -> str:
        if attribute is None and name in [f"AWS::{each}" for each in PSEUDO_PARAMETERS]:
            return ""
        if name not in types:
            raise _format_error(
                f"Unresolved resource dependencies [{name}] in the {block} block of the template"
            )
        if attribute is not None and attribute not in TYPES[types[name]].attributes:
            raise invalid(
                f"Template error: resource {name} does not support attribute type "
                f"{attribute} in Fn::GetAtt"
            )
        found.add(name)
        return ""

    resolve(value, note)
    return sorted(found)


def _check_keys(members: object, known: set[str], where: str) -> None:
    if not isinstance(members, dict):
        raise _format_error(f"{where} must be an object.")
    if extra := members.keys() - known:
        raise _format_error(f"{min(extra)} in {where} is invalid, or the fake does not serve it.")


def _format_error(message: str) -> Exception:
    return invalid(f"Template format error: {message}")
