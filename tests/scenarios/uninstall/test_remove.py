"""`remove --node` retires a machine from a workstation."""

import json
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

import pytest
import yaml

from lab import addresses as at
from lab import gpu
from lab.fleet import Fleet
from lab.host import wait_for
from lab.instance import Lab
from lab.machine import USER, Machine
from lab.nodeconfig import CONFIG_PATH, Provider
from support import ssmagent
from support.assertions import booted_machine, diagnosis_of, edit_config, fix_of
from support.aws_tools import SSM_AGENT
from support.credential_clients import keys_of, process_output
from support.driver import init, refusal
from support.enrolment import CsrClient, call_api
from support.gpu_node import FLAG
from support.joined import join
from support.node import outage, words
from support.overlay_cluster import OverlayNode, join_overlay
from support.streams import control_plane
from support.upgrade import status_of, wait_until_healthy

HOME = f"/home/{USER}"


def write_as_user(machine: Machine, path: str, text: str) -> None:
    machine.write(f"{HOME}/{path}", text, 0o600)
    machine.run("chown", "-R", USER, HOME)


@pytest.fixture(scope="module")
def workstation(lab: Lab) -> Iterator[Machine]:
    """Its user has a kubeconfig, and AWS keys only in the profile `admin`."""
    keys = lab.aws.admin_credentials().environment()
    profile = "".join(f"{name.lower()} = {value}\n" for name, value in keys.items())
    with booted_machine(lab) as machine:
        write_as_user(
            machine, ".kube/config", lab.cluster.kubeconfig_for("operator", "system:masters")
        )
        write_as_user(machine, ".aws/credentials", f"[admin]\n{profile}")
        yield machine
        assert machine.traffic.metadata_packets() == 0


def remove(
    workstation: Machine, name: str, *flags: str, env: Mapping[str, str] | None = None
) -> str:
    command = ("nodegraft", "remove", "--node", name, *flags)
    return workstation.run(*command, user=USER, env=env).stdout


@pytest.mark.preinstalled
def test_a_dead_ssm_node_is_gone_from_ssm_the_overlay_and_the_cluster(
    lab: Lab, new_machine: Fleet, workstation: Machine
) -> None:
    dead, other = (join_overlay(lab, new_machine(), "ssm") for _ in range(2))
    wait_for("the map", lambda: other.peer(dead.name))
    assert other.ask("ping", dead.machine.name)["name"] == dead.name
    dead.machine.power_off()

    keys = lab.aws.admin_credentials().environment()
    printed = remove(workstation, dead.machine.name.upper(), env=keys)

    assert f"is the Node {dead.name}." in printed
    assert not lab.aws.instance(dead.name).registered
    assert lab.cluster.find("node", dead.name) is None
    wait_for("its peers to forget it", lambda: not other.peer(dead.name))
    assert lab.hub.peers()[dead.name]["state"] == "revoked"
    assert lab.aws.instance(other.name).registered
    assert lab.hub.peers()[other.name]["state"] == "enrolled"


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
    name = join(lab, machine, "ssm").name
    profile = {"AWS_PROFILE": "admin"}
    machine.power_off()
    lab.kubectl("delete", "node", name)

    assert "--region" in fix_of(
        refusal(workstation, "remove", "--node", name, user=USER, env=profile)
    )
    assert "Deregistered" in remove(workstation, name, f"--region={at.REGION}", env=profile)
    assert not lab.aws.instance(name).registered
    assert "does not know" in remove(workstation, name, f"--region={at.REGION}", env=profile)


def test_an_unknown_name_is_refused(lab: Lab, workstation: Machine) -> None:
    assert "unknown" in diagnosis_of(refusal(workstation, "remove", "--node=unknown", user=USER))
    assert "unknown" not in lab.hub.peers()


def test_a_hub_is_not_removed_as_a_node(lab: Lab, workstation: Machine) -> None:
    assert "hub" in fix_of(refusal(workstation, "remove", "--node", lab.hub.name, user=USER))
    assert lab.hub.peers()[lab.hub.name]["state"] == "enrolled"


def test_a_kubeconfig_that_acts_as_another_user_is_obeyed(lab: Lab, workstation: Machine) -> None:
    admin = yaml.safe_load(lab.cluster.kubeconfig_for("operator", "system:masters"))
    admin["users"][0]["user"]["as"] = "nobody"
    write_as_user(workstation, "other", yaml.safe_dump(admin))
    command = ("nodegraft", "remove", "--node=unknown", f"--kubeconfig={HOME}/other")
    said = workstation.run(*command, user=USER, check=False).stderr
    assert 'User "nobody" cannot' in said


def last_reconcile(machine: Machine) -> float:
    metrics = machine.run("curl", "--silent", "http://127.0.0.1:9641/metrics", check=False).stdout
    found = re.search(r"^nodegraft_last_pass_timestamp_seconds (\S+)", metrics, re.MULTILINE)
    return float(found[1]) if found else 0


def wait_for_reconciles(machine: Machine, count: int) -> None:
    for _ in range(count):
        asked = time.time()
        machine.run("touch", "/etc/nodegraft/config.yaml")
        wait_for("a reconcile", lambda: last_reconcile(machine) > asked, 120)  # noqa: B023


@pytest.mark.full
def test_a_machine_that_still_runs_stays_out_and_a_replacement_takes_its_name_once_allowed(
    lab: Lab, new_machine: Fleet, workstation: Machine
) -> None:
    stolen = join_overlay(lab, new_machine(nat="easy"))
    name = stolen.name
    address = stolen.address
    serial = int((stolen.machine.directory / "serial").read_text())

    advice = remove(workstation, name)
    assert re.search(r"revoke.*certificate|certificate.*revoke", advice, re.IGNORECASE | re.DOTALL)
    assert "crl" in advice.lower()

    wait_for("the hub to reject it", lambda: stolen.status()["hubs"][0]["rejected"], 120)
    wait_for_reconciles(stolen.machine, 3)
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
    assert f"hub allow {name}" in fix_of(refusal(machine, "init", "-c", CONFIG_PATH))
    lab.hub.run("allow", name)
    summary = init(machine)
    assert (summary["name"], summary["status"]) == (name, "Ready")
    assert lab.hub.peers()[name]["address"] == OverlayNode(lab, machine, name).address
    lab.cluster.wait_until_serving(name)


@pytest.mark.full
def test_a_machine_that_returns_after_its_replacement_has_joined_stays_out(
    lab: Lab, new_machine: Fleet, workstation: Machine
) -> None:
    old = join_overlay(lab, new_machine(nat="easy"))
    name = old.name
    old.machine.power_off()
    remove(workstation, name)
    lab.hub.run("allow", name)
    machine = new_machine(nat="easy")
    certificate = lab.aws.issue_certificate(lab.account.arns.trust_anchor, name)
    lab.config(machine, "iam-ra", overlay=True, certificate=certificate)
    edit_config(machine, f"nodeName: {machine.name}", f"nodeName: {name}")
    assert init(machine)["name"] == name
    record = lab.cluster.find("overlaypeer", name)["spec"]

    # While the replacement is not connected, nothing else would keep its place for it.
    machine.power_off()
    old.machine.boot()
    assert "hub" in wait_until_out(old.machine)["cause"]
    assert lab.cluster.find("overlaypeer", name)["spec"] == record


@pytest.mark.full
def test_with_the_records_lost_remove_does_the_rest_and_says_what_is_left(
    lab: Lab, machine: Machine, workstation: Machine
) -> None:
    name = join_overlay(lab, machine, "ssm").name

    def annotations() -> Any:
        return lab.cluster.find("node", name)["metadata"]["annotations"]

    wait_for("the Node's mark", lambda: "nodegraft.io/overlay" in annotations())
    machine.power_off()
    # As with `podNetwork: external`.
    lab.kubectl("label", "node", name, "nodegraft.io/pod-network-")
    with outage(lab, "hub"):
        lab.kubectl("delete", "overlaypeers", "--all")
        lab.kubectl("delete", "-n", "nodegraft-system", "configmap", "nodegraft-overlay-backup")
        command = ("nodegraft", "remove", "--node", name, "--profile=admin")
        result = workstation.run(*command, user=USER, check=False)
    assert result.returncode == 1
    assert f"has not revoked {name}" in diagnosis_of(result.stderr)
    assert f"--node {name} --region {at.REGION}" in fix_of(result.stderr)
    assert not lab.aws.instance(name).registered
    assert lab.cluster.find("node", name) is None

    remove(workstation, name, "--profile=admin", f"--region={at.REGION}")
    assert lab.hub.peers()[name]["state"] == "revoked"


@pytest.mark.full
def test_the_daemon_does_not_finish_the_join_of_a_removed_node(
    lab: Lab, machine: Machine, workstation: Machine
) -> None:
    name = join_overlay(lab, machine).name
    machine.sh("systemctl stop nodegraft")
    # As if the join had been cut off after kubelet's start.
    for file in ("ledger.json", "ledger.copy.json"):
        ledger = json.loads(machine.read(f"/var/lib/nodegraft/{file}"))
        machine.write(f"/var/lib/nodegraft/{file}", json.dumps(ledger | {"reached": None}), 0o600)
    assert status_of(machine)["state"] == "joining"
    remove(workstation, name)
    machine.sh("systemctl start nodegraft")
    wait_until_out(machine)

    lab.hub.run("allow", name)
    errors = machine.journal("nodegraft").count("removed from its cluster")
    machine.sh("systemctl restart nodegraft")
    wait_for(
        "the daemon's next reconcile",
        lambda: machine.journal("nodegraft").count("removed from its cluster") > errors,
    )
    assert machine.run("nodegraft", "repair", check=False).returncode == 1
    wait_until_out(machine)
    assert init(machine)["status"] == "Ready"


@contextmanager
def offline(machine: Machine) -> Iterator[None]:
    route = machine.sh("ip route show default")
    # Without the restart, the watch's connection would deliver what it has missed.
    machine.sh("ip link set eth0 down; systemctl restart nodegraft")
    try:
        yield
    finally:
        machine.sh(f"ip link set eth0 up; ip route replace {route}")


def kubelet_state(machine: Machine) -> list[str]:
    show = "systemctl show --value kubelet --property"
    return machine.sh(f"{show}=ActiveState; {show}=UnitFileState").split()


def wait_until_out(machine: Machine) -> Any:
    """Returns the one problem that `status` reports."""
    wait_for("kubelet to stop", lambda: kubelet_state(machine) == ["inactive", "disabled"], 120)
    status = status_of(machine)
    (problem,) = status["problems"]
    assert "has been removed" in problem["what"]
    assert (status["healthy"], status["drift"]) == (False, [])
    return problem


def assert_stays_out_after_a_reboot(lab: Lab, machine: Machine, name: str) -> None:
    problem = wait_until_out(machine)
    machine.reboot()
    wait_for_reconciles(machine, 1)
    assert machine.run("nodegraft", "repair", check=False).returncode == 1
    refusal(machine, "upgrade", "1.33", "--allow-downgrade", "--wait-timeout=20s")
    assert machine.sh("systemctl show --value --property=ExecMainPID kubelet") == "0"
    assert wait_until_out(machine) == problem
    assert lab.cluster.find("node", name) is None


def has_pod_processes(machine: Machine) -> bool:
    return "sleep infinity" in machine.sh("ps -eww -o args")


@pytest.mark.preinstalled
@pytest.mark.full
def test_a_node_removed_while_offline_stays_out_until_it_is_allowed_and_joins_again(
    lab: Lab, new_machine: Fleet, workstation: Machine
) -> None:
    node = join_overlay(lab, new_machine(nat="easy"))
    machine = node.machine
    name = node.name
    address = node.address
    pod = node.pod_name
    assert has_pod_processes(machine)
    with offline(machine):
        assert f"hub allow {name}" in remove(workstation, name)

    problem = wait_until_out(machine)
    assert "hub" in problem["cause"]
    assert "hub allow" in problem["fix"]
    wait_for("its pods to end", lambda: not has_pod_processes(machine))
    assert f"deleted the Node {name}" not in lab.hub.journal(), "it never registered"
    assert_stays_out_after_a_reboot(lab, machine, name)
    assert f"hub allow {name}" in fix_of(refusal(machine, "init", "-c", CONFIG_PATH))
    assert "revoked" in CsrClient(name).enrol(lab).denial

    lab.kubectl("delete", "pod", pod, "--force", "--ignore-not-found")
    lab.hub.run("allow", name)
    assert init(machine)["status"] == "Ready"
    wait_until_healthy(machine)
    assert kubelet_state(machine) == ["active", "enabled"]
    assert node.status()["address"] == address


@pytest.mark.full
@pytest.mark.parametrize(("provider", "overlay"), [("iam-ra", True), ("ssm", False)])
def test_a_node_removed_while_switched_off_registers_at_boot_and_is_put_out(
    lab: Lab, machine: Machine, workstation: Machine, provider: Provider, overlay: bool
) -> None:
    lab.config(machine, provider, overlay=overlay)
    name = init(machine)["name"]
    # Nothing on the machine is asked before kubelet starts.
    machine.sh("systemctl disable nodegraft")
    machine.power_off()
    remove(workstation, name, "--profile=admin")

    machine.boot()
    wait_for("the hub to delete it", lambda: f"deleted the Node {name}" in lab.hub.journal(), 120)
    assert lab.cluster.find("node", name) is None
    machine.sh("systemctl enable --now nodegraft")
    assert ("hub" if overlay else "SSM") in wait_until_out(machine)["cause"]
    assert_stays_out_after_a_reboot(lab, machine, name)


@pytest.mark.full
def test_an_ssm_node_without_the_overlay_asks_aws_and_returns_only_with_a_new_identity(
    lab: Lab, machine: Machine, workstation: Machine
) -> None:
    name = join(lab, machine, "ssm").name
    with outage(lab, "hub"):
        with offline(machine):
            remove(workstation, name, "--profile=admin")
        problem = wait_until_out(machine)
        assert "deregistered" in problem["cause"]
        assert lab.cluster.find("node", name) is None

        # With no hub to delete it, a Node that kubelet has registered by itself is left behind.
        machine.sh("systemctl stop nodegraft; rm /var/lib/nodegraft/retired.json")
        machine.sh("systemctl start kubelet")
        lab.cluster.wait_until_ready("node", name)
        machine.sh("systemctl start nodegraft")
        assert "deregistered" in wait_until_out(machine)["cause"]

    assert "--new-identity" in problem["fix"]
    assert "--new-identity" in fix_of(refusal(machine, "init"))
    assert init(machine, "--new-identity")["name"] != name
    wait_until_healthy(machine)


def stand_in_for_the_ssm_agent(machine: Machine, name: str, shared: Any) -> None:
    """Leave the files of an agent that is registered as `name`, and shares these credentials."""
    machine.write(f"/usr/bin/{SSM_AGENT}", "#!/bin/sh\nexec sleep 1d\n", 0o755)
    machine.write(f"/etc/systemd/system/{SSM_AGENT}.service", ssmagent.UNIT)
    registration = {"ManagedInstanceID": name, "Region": at.REGION}
    machine.write(ssmagent.REGISTRATION, json.dumps(registration))
    keys = "".join(
        f"{key.lower()} = {value}\n" for key, value in keys_of(shared).environment().items()
    )
    machine.write(ssmagent.CREDENTIALS, f"[default]\n{keys}", 0o600)
    sharing = {
        "InstanceId": name,
        "ShareFile": ssmagent.CREDENTIALS,
        "ShareProfile": "",
        "CredentialsRetrievedAt": datetime.now(UTC).isoformat(),
        "CredentialsExpiresAt": shared["Expiration"],
    }
    machine.write(f"{ssmagent.DATA}/runtimeconfig/identity_config.json", json.dumps(sharing))
    machine.sh(f"systemctl enable --now {SSM_AGENT}")


@pytest.mark.full
def test_a_node_whose_key_the_ssm_agent_holds_asks_aws_too(
    lab: Lab, new_machine: Fleet, workstation: Machine
) -> None:
    donor = join(lab, new_machine(), "ssm")
    name = donor.name
    shared = process_output(donor.machine)
    donor.machine.power_off()
    lab.kubectl("delete", "node", name)
    machine = new_machine()
    stand_in_for_the_ssm_agent(machine, name, shared)
    assert join(lab, machine, "ssm").name == name

    lab.kubectl("delete", "node", name)
    wait_for("the Node", lambda: lab.cluster.find("node", name), 120)
    with offline(machine):
        remove(workstation, name, "--profile=admin")
    assert "deregistered" in wait_until_out(machine)["cause"]
    assert lab.cluster.find("node", name) is None


@pytest.mark.full
@pytest.mark.parametrize("provider", ["iam-ra", "token"])
def test_with_nobody_to_ask_remove_says_what_to_revoke(
    lab: Lab, machine: Machine, workstation: Machine, provider: Provider
) -> None:
    name = join(lab, machine, provider).name
    wait_for_reconciles(machine, 1)
    advice = remove(workstation, name)
    assert "neither SSM nor the overlay" in advice
    assert (f"CN={name}" if provider == "iam-ra" else "bootstrap token") in advice
    assert name not in lab.hub.peers()
    assert_stays_out_after_a_reboot(lab, machine, name)
    assert init(machine)["status"] == "Ready"
    wait_until_healthy(machine)


@pytest.mark.full
def test_a_deleted_node_is_registered_again_whether_or_not_anybody_answers(
    lab: Lab, machine: Machine
) -> None:
    name = join_overlay(lab, machine, "ssm").name

    def delete_and_wait() -> None:
        lab.kubectl("delete", "node", name)
        wait_for("the Node", lambda: lab.cluster.find("node", name), 120)

    delete_and_wait()
    with outage(lab, "hub"):
        delete_and_wait()
    fault = lab.aws.add_fault(
        "RequestManagedInstanceRoleToken", "hold", client=machine.source_address
    )
    try:
        delete_and_wait()
    finally:
        lab.aws.remove_fault(fault)
    machine.run("nodegraft", "repair", check=False)
    lab.kubectl("delete", "overlaypeer", name)
    delete_and_wait()
    wait_until_healthy(machine)
    assert "has been removed" not in machine.journal("nodegraft")


@pytest.mark.full
def test_a_node_that_joins_again_without_its_gpus_is_no_longer_taken_for_removed(
    lab: Lab, machine: Machine, workstation: Machine
) -> None:
    gpu.fit(machine, [gpu.L4])
    name = join(lab, machine).name
    wait_for_reconciles(machine, 1)
    remove(workstation, name)
    wait_until_out(machine)

    no_headers = "Package: linux-headers-*\nPin: version *\nPin-Priority: -1\n"
    machine.write("/etc/apt/preferences.d/no-headers", no_headers)
    assert "without its GPUs" in refusal(machine, "init", "-c", CONFIG_PATH, FLAG)
    wait_for_reconciles(machine, 1)
    assert "has been removed" not in words(status_of(machine)["problems"])
    assert kubelet_state(machine) == ["active", "enabled"]
    lab.cluster.wait_until_ready("node", name)


def register(lab: Lab, name: str) -> str:
    """Create a Node as its kubelet would, and return its UID."""
    node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}}
    who = {"Impersonate_User": f"system:node:{name}", "Impersonate_Group": "system:nodes"}
    return str(call_api(lab, "/api/v1/nodes", node, **who)["metadata"]["uid"])


def test_the_hub_deletes_only_a_node_that_returns_under_a_revoked_name(lab: Lab) -> None:
    kept, returning, allowed = (CsrClient() for _ in range(3))
    names = [each.name for each in (kept, returning, allowed)]
    try:
        assert all(each.enrol(lab).chain for each in (kept, returning, allowed))
        register(lab, kept.name)
        for name in names:
            lab.hub.run("revoke", name)
        lab.hub.run("allow", allowed.name)
        register(lab, allowed.name)
        for _ in range(2):
            register(lab, returning.name)
            wait_for("its deletion", lambda: lab.cluster.find("node", returning.name) is None)
        assert lab.cluster.find("node", kept.name)
        assert lab.cluster.find("node", allowed.name)
    finally:
        lab.kubectl("delete", "node", *names, "--ignore-not-found")
        lab.hub.forget(*names)
