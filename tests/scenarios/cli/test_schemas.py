"""A real validator takes the JSON Schemas and the examples, and finds mistakes."""

import json
import re
from pathlib import Path
from typing import Any

import pytest
import yaml
from jsonschema import Draft7Validator

from lab.host import TESTS
from support.local import run_locally

FILES = [*(TESTS.parent / "examples").glob("*.yaml"), *TESTS.glob("formats/*/*.yaml")]
CONFIGS = [each for each in FILES if re.search("kind: (Node|Hub)Config", each.read_text())]


def mistakes_in(document: dict[str, Any]) -> list[str]:
    flags = ["--hub"] if document.get("kind") == "HubConfig" else []
    schema = json.loads(run_locally("config", "schema", *flags).stdout)
    Draft7Validator.check_schema(schema)
    return [f"{it.json_path}: {it.message}" for it in Draft7Validator(schema).iter_errors(document)]


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_valid_file_has_no_mistake(path: Path) -> None:
    documents = list(yaml.safe_load_all(path.read_text()))
    assert documents
    assert [mistake for each in documents for mistake in mistakes_in(each)] == []


def test_a_misspelt_key_and_a_wrong_value_are_found() -> None:
    spec = {"overlay": {"hubs": "a"}, "repair": {"mode": "off"}}
    key, value = sorted(mistakes_in({"kind": "NodeConfig", "spec": spec}))
    assert re.match(r"\$.spec.overlay: .*hubs", key)
    assert value.startswith("$.spec.repair.mode:")
