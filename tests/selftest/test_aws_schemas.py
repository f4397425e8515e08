"""The fake's resource types against AWS's schemas, as cfn-lint has them."""

import json
import subprocess
from pathlib import Path
from typing import Any

import pytest

from fake_aws.cloudformation.types import TYPES
from fake_aws.testing import sample
from lab.host import CACHE, ENVIRONMENT, TESTS

PYTHON = CACHE / "env/cfn-lint/bin/python"
DUMP = """
import json, sys
from cfnlint.schema import PROVIDER_SCHEMA_MANAGER as schemas
found = {each: schemas.get_resource_schema("us-west-2", each).schema for each in sys.argv[1:]}
json.dump(found, sys.stdout)
"""
JSON_TYPES = {str: "string", int: "integer", bool: "boolean", dict: "object", list: "array"}


@pytest.fixture(scope="module")
def schemas() -> Any:
    return json.loads(subprocess.check_output([PYTHON, "-c", DUMP, *TYPES], env=ENVIRONMENT))


def compare(ours: Any, theirs: Any, definitions: dict[str, Any]) -> None:
    if "$ref" in theirs:
        theirs = definitions[theirs["$ref"].rpartition("/")[2]]
    assert JSON_TYPES[ours if isinstance(ours, type) else type(ours)] in theirs.get(
        "type", "object"
    )
    if isinstance(ours, list):
        compare(ours[0], theirs["items"], definitions)
    elif isinstance(ours, dict):
        for name, each in ours.items():
            compare(each, theirs["properties"][name], definitions)


@pytest.mark.parametrize("name", TYPES)
def test_a_resource_type_is_a_part_of_its_schema(schemas: Any, name: str) -> None:
    ours, theirs = TYPES[name], schemas[name]

    def listed(key: str) -> set[str]:
        return {each.removeprefix("/properties/") for each in theirs.get(key, [])}

    compare(ours.schema, theirs, theirs.get("definitions", {}))
    assert listed("required") <= {*ours.required}
    assert {*ours.attributes} <= theirs["properties"].keys()
    always = listed("createOnlyProperties") & ours.schema.keys()
    assert always <= {*ours.create_only} <= always | listed("conditionalCreateOnlyProperties")
    assert ours.system_tags == theirs["tagging"].get("cloudFormationSystemTags", False)
    assert ours.deleted_first == (theirs.get("replacementStrategy") == "delete_then_create")


def test_cfn_lint_passes_the_sample_and_fails_a_spoilt_one(tmp_path: Path) -> None:
    body = sample.template("ami-0123456789abcdef0")
    (tmp_path / "right.json").write_text(json.dumps(body))
    body["Resources"]["Group"]["Properties"]["GroupDescription"] = "The hubs' group"
    (tmp_path / "spoilt.json").write_text(json.dumps(body))
    command = [
        str(TESTS / "bin/tool"),
        "cfn-lint",
        "--format=json",
        "--template",
        "right.json",
        "spoilt.json",
    ]
    result = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE)
    errors = [each for each in json.loads(result.stdout) if each["Level"] == "Error"]
    assert {(each["Filename"], each["Location"]["Path"][-1]) for each in errors} == {
        ("spoilt.json", "GroupDescription")
    }
