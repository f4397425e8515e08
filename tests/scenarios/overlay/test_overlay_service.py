"""The overlay on one node: how it is confined, and what a restart, a rerun or a reboot keeps."""

import json
from collections.abc import Callable
from ipaddress import ip_address

import pytest
import yaml

from lab import addresses as at
from lab.fleet import Fleet
from lab.host import wait_for
from lab.instance import Lab
from lab.nodeconfig import CNI_PATH, KEY_PATH
from support.assertions import assert_unchanged, harmless_refusal
from support.driver import SAVED_CONFIG, differences, fingerprint, init, refusal, repair_paused
from support.fake_peer import FakePeer
from support.overlay_cluster import INTERFACE, PORT, UNIT, OverlayCluster, OverlayNode, join_overlay
from support.streams import conversation, on_lan, seen_as, transfer

SECRETS = ("/var/lib/nodegraft/overlay.json", KEY_PATH)
# Until standard input ends.
HOLD_PORT = """
use Socket;
$0 = "tailscaled";
socket(my $udp, AF_INET, SOCK_DGRAM, 0) or die $!;
bind($udp, sockaddr_in($ARGV[0], INADDR_ANY)) or die $!;
syswrite(STDOUT, "bound\n");
<STDIN>;
"""


@pytest.fixture
def node(mesh: OverlayCluster) -> OverlayNode:
    return mesh("easy", "easy/1/b")[0]


@pytest.fixture
def lan_peer(mesh: OverlayCluster) -> OverlayNode:
    return mesh("easy", "easy/1/b")[1]


def unit_property(node: OverlayNode, name: str, unit: str = UNIT) -> str:
    return node.machine.sh(f"systemctl show --value --property={name} {unit}")


def network_state(node: OverlayNode) -> list[object]:
    """The interface's number, which a new one would not have, and all IPv4 routes and rules."""
    (link,) = json.loads(node.machine.sh(f"ip -json -4 address show {INTERFACE}"))
    routing = node.machine.sh("ip -4 route show table all; ip -4 rule")
    return [link["ifindex"], link["mtu"], link["addr_info"], routing]


def test_the_overlay_address_is_the_node_ip(lab: Lab, node: OverlayNode) -> None:
    addresses = lab.cluster.find("node", node.name)["status"]["addresses"]
    assert [each["address"] for each in addresses if each["type"] == "InternalIP"] == [node.address]
    assert ip_address(node.address) in at.OVERLAY_NODES
    assert lab.hub.peers()[node.name]["address"] == node.address
    assert node.name in lab.hub.status()["connected"]
    assert not node.machine.exists(CNI_PATH)
    assert node.peer(node.name) is None


@pytest.mark.full
def test_a_node_named_by_ssm_joins_too(lab: Lab, new_machine: Fleet, node: OverlayNode) -> None:
    other = join_overlay(lab, new_machine(nat="hard"), "ssm")
    assert other.name.startswith("mi-")
    lab.cluster.wait_until_serving(other.name)
    transfer(other.host, node.host)


@pytest.mark.preinstalled
def test_a_port_that_another_vpn_holds_is_named_and_another_serves(
    lab: Lab, new_machine: Fleet, node: OverlayNode
) -> None:
    machine = new_machine(nat="easy")
    config = lab.config(machine, "iam-ra", overlay=True)
    with machine.spawn("perl", "-e", HOLD_PORT, str(PORT)) as holder:
        assert holder.stdout
        assert holder.stdout.readline()
        assert "tailscaled has it" in harmless_refusal(machine)
        settings = yaml.safe_load(config.text)
        settings["spec"]["overlay"]["port"] = 41700
        machine.write(config.path, yaml.safe_dump(settings), 0o600)
        moved = OverlayNode(lab, machine, init(machine)["name"])
        moved.wait_for_path(node, "direct")
        assert node.peer(moved.name)["endpoint"].endswith(":41700")

    machine.write(config.path, config.text, 0o600)
    init(machine)

    def is_back() -> bool:
        return moved.reaches(node.address) and f":{PORT}" in str(node.peer(moved.name)["endpoint"])

    wait_for("a path to the usual port", is_back, 90)


@pytest.mark.full
def test_a_new_port_is_rolled_back_with_settings_that_kubelet_refuses(
    lab: Lab, new_machine: Fleet, node: OverlayNode
) -> None:
    edited = join_overlay(lab, new_machine(nat="easy"))
    machine = edited.machine
    saved = machine.read(SAVED_CONFIG)
    settings = yaml.safe_load(saved)
    settings["spec"]["overlay"]["port"] = 41700
    settings["spec"]["kubelet"] = {"config": {"imageGCHighThresholdPercent": 150}}
    machine.write("/root/edit.yaml", yaml.safe_dump(settings), 0o600)
    assert "were rolled back" in refusal(machine, "init", "-c", "/root/edit.yaml")
    assert machine.read(SAVED_CONFIG) == saved
    assert init(machine, "--dry-run", config=None) == {"changes": []}
    edited.wait_for_path(node, "direct")
    assert node.peer(edited.name)["endpoint"].endswith(f":{PORT}")


def test_the_unit_has_no_privilege_and_is_confined(node: OverlayNode) -> None:
    machine, pid = node.machine, unit_property(node, "MainPID")
    for thread in machine.sh(f"ls /proc/{pid}/task").split():
        lines = machine.read(f"/proc/{pid}/task/{thread}/status").splitlines()
        status = {key: value.strip() for key, _, value in (each.partition(":") for each in lines)}
        assert {int(status[f"Cap{each}"], 16) for each in ("Prm", "Eff", "Bnd", "Amb")} == {0}
        assert "0" not in status["Uid"].split() + status["Gid"].split()
        assert status["NoNewPrivs"] == "1"
        # The machine itself runs under one filter.
        assert int(status["Seccomp_filters"]) > int(
            machine.sh("sed -n 's/Seccomp_filters://p' /proc/1/status")
        )

    def root_could(*command: str) -> bool:
        """In the service's view of the files."""
        enter = ("nsenter", "--mount", f"--target={pid}")
        return machine.run(*enter, *command, check=False).returncode == 0

    assert root_could("test", "-d", "/etc")
    assert not root_could("test", "-e", "/root/node.yaml")
    for directory in ("/etc", "/usr/local/bin", "/var/lib/kubelet"):
        assert not root_could("test", "-w", directory)


def test_the_confined_unit_hears_of_a_new_address(node: OverlayNode) -> None:
    network = node.machine.network
    address = "2001:db8:ffff::1/128"
    assert node.ask("netcheck")["ipv6"] is False
    network.ip(f"address add {address} dev lo")
    try:
        wait_for("the address to be a candidate", lambda: node.ask("netcheck")["ipv6"])
    finally:
        network.ip(f"address delete {address} dev lo")
    wait_for("the address to be withdrawn", lambda: not node.ask("netcheck")["ipv6"])


@pytest.mark.full
def test_a_machine_without_iproute2_joins_and_is_not_given_it(
    lab: Lab, new_machine: Fleet, node: OverlayNode
) -> None:
    machine = new_machine(nat="easy")
    machine.run("dpkg", "--purge", "--force-depends", "iproute2")
    transfer(join_overlay(lab, machine).host, node.host)
    assert machine.sh("command -v ip || true") == ""


def test_no_other_user_can_read_the_keys(node: OverlayNode) -> None:
    for path in SECRETS:
        assert node.machine.exists(path)
        assert node.machine.run("cat", path, user="user", check=False).returncode != 0
    as_service = ("setpriv", "--reuid=nodegraft-overlay", "--regid=nodegraft-overlay")
    read = node.machine.run(*as_service, "--clear-groups", "cat", KEY_PATH, check=False)
    assert "Permission denied" in read.stderr


@pytest.mark.parametrize("ending", ["restart", "kill --signal=KILL"])
def test_a_restart_keeps_the_interface_its_routes_and_connections(
    node: OverlayNode, lan_peer: OverlayNode, ending: str
) -> None:
    node.wait_for_path(lan_peer, "lan")
    with repair_paused(node.machine), conversation(node.pod, lan_peer.pod) as talk:
        before, run = network_state(node), unit_property(node, "InvocationID")
        kubelet = unit_property(node, "InvocationID", "kubelet")
        node.machine.sh(f"systemctl {ending} {UNIT}")
        wait_for("a new run", lambda: unit_property(node, "InvocationID") not in (run, ""))
        print(f"pause across `systemctl {ending}`: {talk.goes_on():.2f} s")
        node.wait_for_path(lan_peer, "lan")
        assert network_state(node) == before
        assert unit_property(node, "InvocationID", "kubelet") == kubelet


def test_it_starts_where_systemds_filter_lacks_clone3(
    node: OverlayNode, lan_peer: OverlayNode
) -> None:
    """As on Enterprise Linux 8."""
    drop_in = f"/etc/systemd/system/{UNIT.removesuffix('.service')}.service.d/el8.conf"
    node.machine.write(drop_in, "[Service]\nSystemCallFilter=~clone3\n")
    try:
        node.machine.sh(f"systemctl daemon-reload; systemctl restart {UNIT}")
        with conversation(node.pod, lan_peer.pod) as talk:
            talk.goes_on()
    finally:
        node.machine.sh(f"rm {drop_in}; systemctl daemon-reload")


def test_a_second_init_changes_nothing(lab: Lab, node: OverlayNode) -> None:
    def enrolments() -> set[str]:
        requests = lab.cluster.find("csr", "--field-selector=spec.signerName=nodegraft.io/overlay")
        return {each["metadata"]["name"] for each in (requests or {}).get("items", [])}

    lab.cluster.wait_until_serving(node.name)
    before, run, requests = network_state(node), unit_property(node, "InvocationID"), enrolments()
    files = fingerprint(node.machine, state=True)
    with assert_unchanged(node.machine):
        assert init(node.machine)["status"] == "Ready"
    assert SECRETS[0] not in differences(files, fingerprint(node.machine, state=True))
    assert (network_state(node), unit_property(node, "InvocationID")) == (before, run)
    assert enrolments() <= requests


@pytest.mark.full
def test_an_idle_node_stays_connected_while_the_map_keeps_changing(
    node: OverlayNode, new_fake_peer: Callable[[], FakePeer]
) -> None:
    """The hub hangs up after 25 s of silence. It passes on one change a second, after a few."""
    restless = new_fake_peer()
    wait_for(
        "no traffic", lambda: {each["path"] for each in node.status()["peers"]} == {"idle"}, 120
    )
    connections = node.machine.journal(UNIT).count("connected to the hub")
    assert connections > 0
    with restless.attached() as line:
        for port in range(1000, 1045):
            line.say(type="endpoints", endpoints=[f"{restless.endpoint.address}:{port}"])
            line.settle()
    assert node.machine.journal(UNIT).count("connected to the hub") == connections
    assert node.status()["hubs"][0]["connected"]


def test_with_hub_and_api_down_a_rebooted_node_reaches_its_lan(
    lab: Lab, mesh: OverlayCluster
) -> None:
    rebooted, lan_peer = mesh("easy/1/c", "easy/1/b")
    pod, address = lan_peer.pod, rebooted.address
    # They have never spoken, so all that it can know of its peer is the saved map.
    wait_for("the map", lambda: rebooted.peer(lan_peer.name) and lan_peer.peer(rebooted.name))
    try:
        lab.stop("hub")
        lab.stop("api")
        with repair_paused(rebooted.machine):
            rebooted.machine.reboot()
            rebooted.wait_for_path(lan_peer, "lan")
        transfer(rebooted.host, pod)
        status = rebooted.status()
        assert status["address"] == address
        assert [(each["connected"], bool(each["error"])) for each in status["hubs"]] == [
            (False, True)
        ]
    finally:
        lab.start("api")
        lab.start("hub")
    for each in mesh.members.values():
        each.wait_for_hub()
    lab.cluster.wait_until_serving(rebooted.name)


def test_after_a_reboot_the_overlay_is_up_before_kubelet_and_pods_talk(
    lab: Lab, mesh: OverlayCluster
) -> None:
    rebooted, lan_peer = mesh("easy/1/c", "easy/1/b")
    with repair_paused(rebooted.machine):
        rebooted.machine.reboot()
        lab.cluster.wait_until_serving(rebooted.name)
    ready = int(unit_property(rebooted, "ActiveEnterTimestampMonotonic"))
    assert 0 < ready < int(unit_property(rebooted, "ExecMainStartTimestampMonotonic", "kubelet"))
    pod = rebooted.inside(lab.cluster.run_pod(rebooted.name))
    assert seen_as(pod, lan_peer.pod) == pod.address
    assert seen_as(pod, on_lan(lan_peer.machine)) == rebooted.machine.address
