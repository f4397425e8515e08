"""`remove --node` retires a machine from a workstation."""

import re
import time
from collections.abc import Iterator, Mapping

import pytest
import yaml
from driver import init, refusal
from joined import join
from meshed import Member, join_overlay
from refusing import diagnosis_of, edit_config, fix_of, lasting_machine
from streams import control_plane
from upgrading import status_of

from lab import addresses as at
from lab.fleet import Fleet
from lab.host import wait_for
from lab.instance import Lab
from lab.machine import USER, Machine

HOME = f"/home/{USER}"


def write_as_user(machine: Machine, path: str, text: str) -> None:
    machine.write(f"{HOME}/{path}", text, 0o600)
    machine.run("chown", "-R", USER, HOME)


@pytest.fixture(scope="module")
def workstation(lab: Lab) -> Iterator[Machine]:
    """Its user has a kubeconfig, and AWS keys only in the profile `admin`."""
    keys = lab.aws.admin_credentials().environment()
    profile = "".join(f"{name.lower()} = {value}\n" for name, value in keys.items())
    with lasting_machine(lab) as machine:
        write_as_user(machine, ".kube/config", lab.cluster.login("operator", "system:masters"))
        write_as_user(machine, ".aws/credentials", f"[admin]\n{profile}")
        yield machine
        assert machine.traffic.metadata_packets() == 0


def remove(
    workstation: Machine, name: str, *flags: str, env: Mapping[str, str] | None = None
) -> str:
    command = ("nodegraft", "remove", "--node", name, *flags)
    return workstation.run(*command, user=USER, env=env).stdout


def test_a_dead_ssm_node_is_gone_from_ssm_the_overlay_and_the_cluster(
    lab: Lab, new_machine: Fleet, workstation: Machine
) -> None:
    dead, neighbour = (join_overlay(lab, new_machine(), "ssm") for _ in range(2))
    wait_for("the map", lambda: neighbour.peer(dead.name))
    dead.machine.power_off()

    remove(workstation, dead.name, env=lab.aws.admin_credentials().environment())

    assert not lab.aws.instance(dead.name).registered
    assert lab.cluster.find("node", dead.name) is None
    wait_for("its peers to forget it", lambda: not neighbour.peer(dead.name))
    assert lab.hub.peers().get(dead.name, {}).get("state") != "enrolled"
    assert lab.aws.instance(neighbour.name).registered
    assert lab.hub.peers()[neighbour.name]["state"] == "enrolled"


@pytest.mark.full
def test_without_aws_credentials_it_says_so_and_a_profile_then_serves(
    lab: Lab, machine: Machine, workstation: Machine
) -> None:
    name = join(lab, machine, "ssm").name
    machine.power_off()

    message = refusal(workstation, "remove", "--node", name, user=USER)
    assert "credentials" in diagnosis_of(message)
    assert "--profile" in fix_of(message)
    assert "absent" in refusal(workstation, "remove", "--node", name, "--profile=absent", user=USER)
    assert workstation.traffic.metadata_packets() == 0
    assert "region" in refusal(
        workstation, "remove", "--node", name, "--region=eu-west-1", user=USER
    )
    assert lab.aws.instance(name).registered
    assert lab.cluster.find("node", name)

    remove(workstation, name, "--profile=admin")
    assert not lab.aws.instance(name).registered
    assert lab.cluster.find("node", name) is None


@pytest.mark.full
def test_an_instance_whose_node_is_gone_needs_its_region(
    lab: Lab, machine: Machine, workstation: Machine
) -> None:
    name, profile = join(lab, machine, "ssm").name, {"AWS_PROFILE": "admin"}
    machine.power_off()
    lab.kubectl("delete", "node", name)

    assert "--region" in fix_of(
        refusal(workstation, "remove", "--node", name, user=USER, env=profile)
    )
    assert "Deregistered" in remove(workstation, name, f"--region={at.REGION}", env=profile)
    assert not lab.aws.instance(name).registered
    assert "does not know" in remove(workstation, name, f"--region={at.REGION}", env=profile)


def test_an_unknown_name_is_refused(lab: Lab, workstation: Machine) -> None:
    assert "stranger" in diagnosis_of(refusal(workstation, "remove", "--node=stranger", user=USER))
    assert "stranger" not in lab.hub.peers()


def test_a_hub_is_not_removed_as_a_node(lab: Lab, workstation: Machine) -> None:
    assert "hub" in fix_of(refusal(workstation, "remove", "--node", lab.hub.name, user=USER))
    assert lab.hub.peers()[lab.hub.name]["state"] == "enrolled"


def test_a_kubeconfig_that_acts_as_another_user_is_obeyed(lab: Lab, workstation: Machine) -> None:
    login = yaml.safe_load(lab.cluster.login("operator", "system:masters"))
    login["users"][0]["user"]["as"] = "nobody"
    write_as_user(workstation, "other", yaml.safe_dump(login))
    command = ("nodegraft", "remove", "--node=stranger", f"--kubeconfig={HOME}/other")
    said = workstation.run(*command, user=USER, check=False).stderr
    assert 'User "nobody" cannot' in said


def last_pass(machine: Machine) -> float:
    metrics = machine.run("curl", "--silent", "http://127.0.0.1:9641/metrics", check=False).stdout
    found = re.search(r"^nodegraft_last_pass_timestamp_seconds (\S+)", metrics, re.MULTILINE)
    return float(found[1]) if found else 0


def wait_for_passes(machine: Machine, count: int) -> None:
    for _ in range(count):
        asked = time.time()
        machine.run("touch", "/etc/nodegraft/config.yaml")
        wait_for("a pass", lambda: last_pass(machine) > asked, 120)  # noqa: B023


@pytest.mark.full
def test_a_machine_that_still_runs_stays_out_and_a_replacement_takes_its_name(
    lab: Lab, new_machine: Fleet, workstation: Machine
) -> None:
    stolen = join_overlay(lab, new_machine(nat="easy"))
    name, address = stolen.name, stolen.address
    serial = int((stolen.machine.directory / "serial").read_text())

    advice = remove(workstation, name)
    assert re.search(r"revoke.*certificate|certificate.*revoke", advice, re.IGNORECASE | re.DOTALL)
    assert "crl" in advice.lower()

    wait_for("the hub to reject it", lambda: stolen.status()["hubs"][0]["rejected"], 120)
    wait_for_passes(stolen.machine, 3)
    (problem,) = status_of(stolen.machine)["problems"]
    assert "has been removed" in problem["what"]
    assert lab.cluster.find("node", name) is None
    assert name not in lab.hub.status()["connected"]
    assert control_plane(lab).dial(address, 10250, timeout=1) is None

    lab.aws.revoke_certificate(serial)
    stolen.machine.power_off()
    machine = new_machine(nat="hard")
    certificate = lab.aws.issue_certificate(lab.account.arns.trust_anchor, name)
    lab.config(machine, "iam-ra", overlay=True, certificate=certificate)
    edit_config(machine, f"nodeName: {machine.name}", f"nodeName: {name}")
    summary = init(machine)
    assert (summary["name"], summary["status"]) == (name, "Ready")
    assert lab.hub.peers()[name]["address"] == Member(lab, machine, name).address
    lab.cluster.wait_until_serving(name)
