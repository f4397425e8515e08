"""What scripts and later releases rely on: the JSON fields, and files of a newer format."""

import json
from collections.abc import Iterator
from typing import Any

import pytest

from lab.host import CLUSTER_VERSION, TESTS
from lab.machine import Machine
from lab.nodeconfig import CONFIG_PATH
from support.driver import STATE_DIRECTORY, pause_repair
from support.node import outage
from support.overlay_cluster import OverlayCluster, OverlayNode, join_overlay
from support.uninstall import SKIP_CHECKS

FIELDS = TESTS / "formats/1/fields.txt"
# Their keys are data.
COUNTS = ("dropped",)


@pytest.fixture(scope="module")
def node(mesh: OverlayCluster) -> OverlayNode:
    """The last test uninstalls it."""
    member = join_overlay(mesh.lab, mesh.fleet(nat="easy", preinstalled=CLUSTER_VERSION), "ssm")
    pause_repair(member.machine)
    return member


def fields(value: Any, path: str) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from fields(item, f"{path}[]")
    elif isinstance(value, dict) and not path.endswith(COUNTS):
        for key, item in value.items():
            yield from fields(item, f"{path}.{key}")
    else:
        yield f"{path} {type(value).__name__.removesuffix('Type')}"


def printed(machine: Machine, command: str, *flags: str) -> set[str]:
    result = machine.run("nodegraft", *command.split(), *flags, check=False)
    assert result.stdout, result.stderr
    return set(fields(json.loads(result.stdout), f"{command}: "))


@pytest.mark.parametrize("name", ["ledger*", "identity/ssm-*", "identity/overlay", "spare/ssm-*"])
def test_a_file_of_a_newer_format_is_refused_and_left_as_it_is(
    node: OverlayNode, name: str
) -> None:
    machine = node.machine
    files = f"{STATE_DIRECTORY}/{name}.json"
    current = 2 if name == "ledger*" else 1
    machine.sh(f"""sed -i 's/"format": {current}/"format": 99/' {files}""")
    before = machine.sh(f"cksum {files}")
    try:
        result = machine.run("nodegraft", "init", check=False)
        machine.run("nodegraft", "repair", check=False)
        assert (result.returncode, "format 99" in result.stderr) == (1, True), result.stderr
        assert machine.sh(f"cksum {files}") == before
    finally:
        machine.sh(f"""sed -i 's/"format": 99/"format": {current}/' {files}""")


def test_json_keeps_its_fields_and_their_types(node: OverlayNode) -> None:
    """A change may add lines to the file, and take none away."""
    machine = node.machine
    hub = node.lab.hub
    as_json = "--output-format=json"
    machine.sh("rm /usr/local/bin/kubectl")
    found = printed(machine, "token") | printed(machine, "credentials")
    for command in ("status", "init --dry-run", "repair", "init", "debug", "upgrade 1.34"):
        found |= printed(machine, command, as_json)
    found |= printed(machine, "overlay ping", hub.name, as_json)
    for command in ("overlay status", "overlay netcheck"):
        found |= printed(machine, command, as_json)
    for command in ("hub status", "hub peers", "hub check"):
        found |= printed(hub.machine, command, as_json)
    found |= printed(machine, "remove", "--host=127.0.0.1", "--ssh-port=1", as_json)
    found |= printed(machine, "add", "--host=127.0.0.1", "--ssh-port=1", "-c", CONFIG_PATH, as_json)
    with outage(node.lab, "api"):
        found |= printed(machine, "status", as_json)
    found |= printed(machine, "uninstall", SKIP_CHECKS, as_json)

    def has(line: str) -> bool:
        """A line without a type is a field that may be null."""
        return line in found or any(each.rpartition(" ")[0] == line for each in found)

    print("\n".join(sorted(found)))
    assert [line for line in FIELDS.read_text().splitlines() if not has(line)] == []
