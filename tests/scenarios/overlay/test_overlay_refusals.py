"""`init` names what keeps a machine off the overlay."""

import re
from ipaddress import IPv4Network

import pytest

from lab import addresses as at
from lab.hub import HubSettings
from lab.instance import Lab
from lab.machine import Machine
from lab.nodeconfig import CONFIG_PATH
from lab.traffic import NameFault
from support.assertions import booted_machine, diagnosis_of, edit_config, harmless_refusal
from support.driver import refusal
from support.overlay_cluster import private_lab
from support.streams import NetEndpoint, connected, on_lan

SYMPTOMS: dict[NameFault, str] = {
    "nxdomain": r"\bDNS\b",
    "no-route": r"no route",
    "refuse": r"refused",
    "drop": r"timed out",
}


@pytest.fixture
def unjoined(lab: Lab, shared_machine: Machine) -> Machine:
    lab.config(shared_machine, "iam-ra", overlay=True)
    return shared_machine


@pytest.mark.parametrize("how", SYMPTOMS)
def test_a_hub_that_cannot_be_reached(lab: Lab, unjoined: Machine, how: NameFault) -> None:
    with unjoined.traffic.break_name(lab.hub.host, how):
        diagnosis = diagnosis_of(harmless_refusal(unjoined))
    assert lab.hub.host in diagnosis
    named = [fault for fault, symptom in SYMPTOMS.items() if re.search(symptom, diagnosis)]
    assert named == [how], diagnosis


def test_a_server_that_is_no_hub(lab: Lab, unjoined: Machine) -> None:
    edit_config(unjoined, lab.hub.host, at.ASSETS_HOST)
    diagnosis = diagnosis_of(refusal(unjoined, "init", "-c", CONFIG_PATH))
    assert at.ASSETS_HOST in diagnosis
    assert re.search(r"\bTLS\b|certificate|not a hub", diagnosis)
    assert lab.cluster.find("node", unjoined.name) is None


@pytest.mark.parametrize("ours", [at.OVERLAY_NODES, at.OVERLAY_PODS], ids=["nodes", "pods"])
def test_a_local_network_that_overlaps_the_overlay(
    lab: Lab, unjoined: Machine, ours: IPv4Network
) -> None:
    local = IPv4Network((ours[-256], 24))
    unjoined.network.ip("link add office up type bridge", f"address add {local[1]}/24 dev office")
    try:
        diagnosis = diagnosis_of(refusal(unjoined, "init", "-c", CONFIG_PATH))
    finally:
        unjoined.network.ip("link delete office")
    for fact in (str(ours), str(local), "office"):
        assert fact in diagnosis
    assert str(ours) not in unjoined.sh("ip route show table all")
    assert lab.cluster.find("node", unjoined.name) is None


@pytest.mark.full
def test_a_cidr_that_tailscale_would_drop() -> None:
    settings = HubSettings(nodes="100.100.0.0/24")
    with private_lab("shared", settings) as lab, booted_machine(lab) as machine:
        lab.config(machine, "iam-ra", overlay=True)
        machine.network.ip("link add tailscale0 type bridge")
        assert "through tailscale0" in refusal(
            machine, "init", "-c", CONFIG_PATH, "--skip=node-ip-validation"
        )


def test_a_name_server_inside_the_overlays_cidr(unjoined: Machine) -> None:
    resolvers, server = unjoined.read("/etc/resolv.conf"), str(at.OVERLAY_NODES[-3])
    unjoined.write("/etc/resolv.conf", f"{resolvers}nameserver {server}\n")
    try:
        diagnosis = diagnosis_of(refusal(unjoined, "init", "-c", CONFIG_PATH))
    finally:
        unjoined.write("/etc/resolv.conf", resolvers)
    assert server in diagnosis
    assert str(at.OVERLAY_NODES) in diagnosis


@pytest.mark.full
def test_an_open_connection_into_the_overlays_cidr(lab: Lab, machine: Machine) -> None:
    lab.config(machine, "iam-ra", overlay=True)
    router, address = machine.link.site.router, str(at.OVERLAY_NODES[-4])
    router.ip(f"address add {address}/32 dev lo")
    try:
        with connected(on_lan(machine), NetEndpoint(router.path, address)):
            diagnosis = diagnosis_of(refusal(machine, "init", "-c", CONFIG_PATH))
    finally:
        router.ip(f"address delete {address}/32 dev lo")
    assert address in diagnosis
    assert str(at.OVERLAY_NODES) in diagnosis


@pytest.mark.parametrize("command", [("status",), ("ping", "hub")], ids=["status", "ping"])
def test_the_commands_say_that_there_is_no_overlay(machine: Machine, command: tuple[str]) -> None:
    assert "overlay" in diagnosis_of(refusal(machine, "overlay", *command))
