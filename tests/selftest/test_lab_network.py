"""Names, routes and NAT as a machine sees them, and the faults that a test can add."""

import re

import pytest

from lab import addresses as at
from lab.fleet import Fleet
from lab.host import wait_for
from lab.instance import Lab
from lab.machine import Machine
from lab.network import Nat
from lab.traffic import NameFault

CURL = ("curl", "--silent", "--show-error", "--fail", "--connect-timeout", "2")
USER_DATA_URL = f"http://{at.METADATA}/latest/user-data"


def fetch_error(machine: Machine, url: str) -> str:
    result = machine.run(*CURL, "--verbose", url, check=False)
    return result.stderr if result.returncode else ""


def test_there_is_no_route_out(lab: Lab, machine: Machine) -> None:
    assert lab.cloud.run("ip", "route", "show", "default") == ""
    assert "Could not resolve host" in fetch_error(machine, "https://absent.lab.test")


def test_each_fault_on_a_name_fails_its_own_way_for_one_machine(new_machine: Fleet) -> None:
    machine, bystander = new_machine(), new_machine()
    symptoms: dict[NameFault, str] = {
        "nxdomain": "Could not resolve host",
        "untrusted": "certificate problem",
        "no-route": "No route to host",
        "refuse": "Connection refused",
        "drop": "Timeout was reached|timed out",
    }
    for how, symptom in symptoms.items():
        with machine.traffic.break_name(at.ASSETS_HOST, how):
            assert re.search(symptom, fetch_error(machine, at.MANIFEST_URL))
            assert fetch_error(bystander, at.MANIFEST_URL) == ""
        assert fetch_error(machine, at.MANIFEST_URL) == ""


def test_the_metadata_fake_is_silent_until_it_has_user_data(new_machine: Fleet) -> None:
    machine, bystander = new_machine(), new_machine()
    assert machine.traffic.metadata_packets() == 0
    assert machine.run(*CURL, USER_DATA_URL, check=False).returncode == 28
    assert machine.traffic.metadata_packets() > 0
    assert bystander.traffic.metadata_packets() == 0

    machine.traffic.serve_user_data("kind: NodeConfig\n")
    assert "401" in fetch_error(machine, USER_DATA_URL)
    lifetime = "X-aws-ec2-metadata-token-ttl-seconds: 60"
    token = machine.run(*CURL, "-XPUT", "-H", lifetime, f"http://{at.METADATA}/latest/api/token")
    answer = machine.run(*CURL, "-H", f"X-aws-ec2-metadata-token: {token.stdout}", USER_DATA_URL)
    assert answer.stdout == "kind: NodeConfig\n"


def listen(machine: Machine, *arguments: str) -> None:
    machine.run("systemd-run", "--unit=listener", "nc", "-klnv", *arguments)
    wait_for("a listener", lambda: machine.sh("ss -Hltun"))


@pytest.mark.parametrize("nat", ["none", "easy"])
def test_only_a_routed_site_can_be_called(new_machine: Fleet, nat: Nat) -> None:
    caller = new_machine()
    called = new_machine(site=f"called-{nat}", nat=nat)
    listen(called, "7000")
    reached = caller.run("nc", "-zw2", called.address, "7000", check=False).returncode == 0
    assert reached == (nat == "none")
    assert fetch_error(called, at.MANIFEST_URL) == ""
    assert called.traffic.requests("manifest.yaml")


@pytest.mark.parametrize(("nat", "mappings"), [("easy", {1}), ("hard", {2, 3}), ("no-udp", {0})])
def test_a_nat_maps_udp_by_its_kind(new_machine: Fleet, nat: Nat, mappings: set[int]) -> None:
    """One socket address sends to three ports, and the receiver notes where from."""
    sender = new_machine(nat=nat)
    receiver = new_machine()
    receiver.sh("apt-get update; apt-get install -y nftables")
    rules = """
        table ip test {
            set seen { type ipv4_addr . inet_service; flags dynamic; }
            chain input {
                type filter hook input priority 0;
                udp dport 7001-7003 add @seen { ip saddr . udp sport } drop
            }
        }
    """
    receiver.run("nft", "-f", "-", stdin=rules)
    for port in ("7001", "7002", "7003"):
        sender.sh(f"nc -uw1 -q0 -p41641 {receiver.address} {port} <<<probe")
    seen = re.findall(r"([\d.]+) \. (\d+)", receiver.sh("nft list set ip test seen"))
    assert len(seen) in mappings
    assert {address for address, _ in seen} <= {sender.source_address}
