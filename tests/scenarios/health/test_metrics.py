"""The Prometheus metrics of a node and a hub, and where they are served."""

import re
import time
from collections.abc import Iterator

import pytest

from lab import addresses as at
from lab.host import wait_for
from lab.hub import CONFIG_PATH
from lab.instance import Lab
from lab.machine import Machine
from support.credential_clients import expiry
from support.driver import pause_repair
from support.joined import spec
from support.node import KUBECTL, METRICS, ManagedNode, joined_for_module, outage, scrape
from support.overlay_cluster import UNIT

HUB_METRICS = "127.0.0.1:9642"
SAMPLE = r'(nodegraft_[a-z_]+)(\{[a-z]+="[^"]*"\})? [-+.e\d]+'


@pytest.fixture(scope="module")
def shared_node(lab: Lab) -> Iterator[ManagedNode]:
    with joined_for_module(lab, overlay=True) as node:
        yield node


def listeners(machine: Machine) -> set[str]:
    """Where nodegraft's processes accept TCP connections."""
    lines = machine.sh("ss -Hltnp").splitlines()
    return {line.split()[3] for line in lines if '"nodegraft"' in line}


def total(metrics: dict[str, float], name: str) -> float:
    return sum(value for key, value in metrics.items() if key.partition("{")[0] == name)


def test_both_serve_prometheus_text_on_loopback_only(lab: Lab, managed_node: ManagedNode) -> None:
    for machine, address in ((managed_node.machine, METRICS), (lab.hub.machine, HUB_METRICS)):
        answer = machine.sh(f"curl -fsi http://{address}/metrics").replace("\r", "")
        headers, _, page = answer.partition("\n\n")
        assert "content-type: text/plain" in headers.lower()
        declared = re.findall(r"^# TYPE (\S+) (\S+)$", page, re.MULTILINE)
        types = dict(declared)
        assert len(types) == len(declared)
        for line in (each for each in page.splitlines() if not each.startswith("#")):
            sample = re.fullmatch(SAMPLE, line)
            assert sample, line
            assert types[sample[1]] == ("counter" if sample[1].endswith("_total") else "gauge")

        version = machine.sh("nodegraft --version").split()[1]
        assert scrape(machine, address)[f'build_info{{version="{version}"}}'] == 1
        port = address.rpartition(":")[2]
        assert {each for each in listeners(machine) if each.endswith(f":{port}")} == {address}


def test_reconciles_and_repairs_are_counted(managed_node: ManagedNode) -> None:
    machine = managed_node.machine
    files = 'repairs_total{kind="file"}'
    before = managed_node.wait_for_reconcile()
    assert [before[each] for each in ("healthy", "drift", "problems")] == [1, 0, 0]
    assert before["last_pass_timestamp_seconds"] <= time.time() + 1
    assert before["last_pass_duration_seconds"] > 0
    assert abs(before["credentials_expiry_timestamp_seconds"] - expiry(machine)) <= 1

    machine.sh(f"rm {KUBECTL}")
    managed_node.wait_for_reconcile()
    machine.sh("systemctl restart nodegraft")
    after = managed_node.wait_for_reconcile()
    assert (after[files], after["healthy"]) == (before.get(files, 0) + 1, 1)
    assert total(after, "repairs_total") == total(before, "repairs_total") + 1
    managed_node.wait_for_events("Repaired", KUBECTL)
    assert len(managed_node.events("Repaired")) == total(after, "repairs_total")


def test_the_overlays_traffic_peers_and_drops_are_counted(
    lab: Lab, managed_node: ManagedNode
) -> None:
    machine = managed_node.machine
    hub = lab.hub.machine
    before = managed_node.metrics()
    hub_before = scrape(hub, HUB_METRICS)
    own = lab.hub.peers()[managed_node.name]["address"]
    machine.sh(f"ping -c20 -i0.02 -s1000 -I {own} {at.CONTROL_PLANE}")
    hub.sh(f"echo junk > /dev/udp/{machine.address}/41641")
    machine.sh(f"echo junk junk junk | nc -N {hub.address} 443 > /dev/null || true")

    def grew(name: str, by: int) -> bool:
        ours = name.startswith("overlay")
        now, then = (
            (managed_node.metrics(), before) if ours else (scrape(hub, HUB_METRICS), hub_before)
        )
        return now.get(name, total(now, name)) >= then.get(name, total(then, name)) + by

    for side in ("overlay", "hub"):
        for direction in ("in", "out"):
            assert grew(f'{side}_bytes_total{{direction="{direction}"}}', 10_000)
    managed_node.wait(
        "drops", lambda: grew("overlay_dropped_total", 1) and grew("hub_dropped_total", 1)
    )

    def counts_agree() -> bool:
        """The hub is shared, and may still be collecting the records of earlier tests' nodes."""
        peers = lab.hub.enrolled().values()
        nodes = [each for each in peers if each["role"] == "node"]
        at_hub = scrape(hub, HUB_METRICS)
        return (
            total(managed_node.metrics(), "overlay_peers") == len(peers) - 1
            and at_hub['hub_nodes{state="enrolled"}'] == len(nodes)
            and at_hub['hub_nodes{state="connected"}'] == len(lab.hub.status()["connected"]) > 0
        )

    managed_node.wait("the counts of peers to agree", counts_agree)


def test_a_lost_hub_and_a_stopped_overlay_show(lab: Lab, managed_node: ManagedNode) -> None:
    connected = f'overlay_hub_connected{{hub="{lab.hub.endpoint}"}}'
    assert [managed_node.metrics()[each] for each in ("overlay_up", connected)] == [1, 1]
    with outage(lab, "hub"):
        managed_node.wait("the hub to be missed", lambda: managed_node.metrics()[connected] == 0)
    managed_node.wait("the hub", lambda: managed_node.metrics()[connected] == 1)

    pause_repair(managed_node.machine)
    managed_node.machine.sh(f"systemctl stop nodegraft-overlay.socket {UNIT}")
    assert managed_node.wait_for_reconcile()["overlay_up"] == 0


@pytest.mark.full
def test_a_node_serves_elsewhere_or_not_at_all(lab: Lab, managed_node: ManagedNode) -> None:
    machine = managed_node.machine
    elsewhere = f"{machine.address}:9700"
    managed_node.edit(metrics={"listen": elsewhere})
    managed_node.wait("the new address", lambda: listeners(machine) == {elsewhere})
    managed_node.wait("metrics from afar", lambda: "healthy" in scrape(lab.hub.machine, elsewhere))

    managed_node.edit(metrics={"listen": "off"})
    managed_node.wait("no listener", lambda: listeners(machine) == set())
    machine.sh(f"rm {KUBECTL}")
    managed_node.wait_until(f"test -x {KUBECTL}")


@pytest.mark.full
def test_a_port_that_is_taken_stops_no_repair(managed_node: ManagedNode) -> None:
    machine = managed_node.machine
    machine.sh("systemd-run --unit=squatter nc -lk 127.0.0.1 9701")
    managed_node.wait_until("ss -Hltn sport 9701 | grep -q .")
    managed_node.edit(metrics={"listen": "127.0.0.1:9701"})
    managed_node.wait("an error", lambda: "9701" in machine.journal("nodegraft"))
    machine.sh(f"rm {KUBECTL}")
    managed_node.wait_until(f"test -x {KUBECTL}")

    machine.sh("systemctl stop squatter")
    managed_node.wait("the port", lambda: listeners(machine) == {"127.0.0.1:9701"})


@pytest.mark.full
def test_a_hub_serves_elsewhere_or_not_at_all(lab: Lab, managed_node: ManagedNode) -> None:
    hub = lab.hub
    text = hub.machine.read(CONFIG_PATH)
    others = listeners(hub.machine) - {HUB_METRICS}
    elsewhere = f"{hub.machine.address}:9702"

    def restart_with(extra: str) -> None:
        hub.stop()
        hub.machine.write(CONFIG_PATH, text + extra)
        hub.start()

    try:
        restart_with(spec(metrics={"listen": elsewhere}))
        wait_for("metrics from afar", lambda: scrape(managed_node.machine, elsewhere))
        assert listeners(hub.machine) == others | {elsewhere}
        restart_with(spec(metrics={"listen": "off"}))
        assert listeners(hub.machine) == others
    finally:
        restart_with("")
