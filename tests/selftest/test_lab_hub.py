"""The lab's hub, through tests/bin/lab."""

import os
import subprocess

import yaml

from lab.fleet import Fleet
from lab.host import TESTS
from lab.instance import Lab
from lab.nodeconfig import CNI_PATH, CONFIG_PATH


def command(lab: Lab, *words: str) -> str:
    variables = os.environ | {"LAB": lab.name}
    return subprocess.check_output([f"{TESTS}/bin/lab", *words], env=variables, text=True)


def test_an_overlay_config_names_a_hub_that_can_be_stopped(lab: Lab, new_machine: Fleet) -> None:
    machine = new_machine(nat="hard")
    command(lab, "config", machine.name, "--provider", "ssm", "--overlay")
    spec = yaml.safe_load(machine.read(CONFIG_PATH) + "  node: {zone: a}\n")["spec"]
    assert (spec["overlay"], spec["node"]) == ({"hub": lab.hub.endpoint}, {"zone": "a"})
    assert not machine.exists(CNI_PATH)

    call = ("nc", "-vz", *spec["overlay"]["hub"].split(":"))
    try:
        command(lab, "stop", "hub")
        assert "Connection refused" in machine.run(*call, check=False).stderr
    finally:
        command(lab, "start", "hub")
    machine.run(*call)
    assert "hub" in command(lab, "exec", "hub", "--", "nodegraft", "hub", "peers")
