"""What policies allow and deny in the real kernel, and what people are shown of that."""

import json
import select
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from lab import addresses as at
from lab.assets.cache import cached
from lab.assets.neighbours import build_newer_nft
from lab.host import run, wait_for
from support import frames
from support.driver import pause_repair
from support.node import outage, report_of, scrape, words
from support.overlay_cluster import OverlayCluster
from support.policies import (
    UNIT,
    Flow,
    assert_only,
    flow,
    isolation_of,
    labelled,
    policy_status,
    wait_until_only,
)
from support.shop import HOST_PORT, Shop, open_shop
from support.streams import NetEndpoint, connected, control_plane, conversation

GUESTS = {"matchLabels": {"team": "guests"}}


@pytest.fixture(scope="module")
def shop(mesh: OverlayCluster) -> Iterator[Shop]:
    with open_shop(mesh) as opened:
        yield opened


def test_ingress_by_selector_block_port_and_protocol(shop: Shop) -> None:
    db, web, neighbour, stranger = shop.db, shop.web, shop.neighbour, shop.stranger
    api_server = control_plane(shop.near.lab)
    rules = [
        {"from": [{"podSelector": labelled("web")}], "ports": [{"port": "sql"}]},
        {
            "from": [{"namespaceSelector": GUESTS, "podSelector": labelled("web")}],
            "ports": [
                {"protocol": "UDP", "port": 100, "endPort": 102},
                {"protocol": "SCTP", "port": 9},
            ],
        },
        {
            "from": [{"ipBlock": {"cidr": "0.0.0.0/0", "except": [str(at.OVERLAY_PODS)]}}],
            "ports": [{"port": 443}],
        },
    ]
    with shop.own.policy("db", "db", ingress=rules):
        allowed = [
            flow(web, db, 5432),
            flow(neighbour, db, 100, "udp"),
            flow(stranger, db, 102, "udp"),
            flow(neighbour, db, 9, "sctp"),
            Flow(api_server, db.endpoint, 443),
            # A pod on another node's network counts as that node.
            Flow(shop.far.host, db.endpoint, 443),
            # As kubelet's probes do.
            Flow(shop.near.host, db.endpoint),
            flow(db, stranger),
        ]
        denied = [
            flow(web, db, 5433),
            flow(web, db, 5432, "udp"),
            flow(web, db, 100, "udp"),
            flow(neighbour, db, 5432),
            flow(stranger, db, 103, "udp"),
            flow(stranger, db, 100),
            flow(neighbour, db, 10, "sctp"),
            flow(stranger, db, 443),
            Flow(api_server, db.endpoint),
            Flow(shop.far.host, db.endpoint),
        ]
        wait_until_only(allowed, denied)
    wait_until_only(denied, [])


def test_egress_to_pods_to_the_outside_and_to_the_pods_own_node(shop: Shop) -> None:
    guest = shop.neighbour
    outside = NetEndpoint(shop.near.lab.cloud.path, at.WEB)
    rules = [
        {"ports": [{"port": "sql"}]},
        {"to": [{"ipBlock": {"cidr": f"{at.WEB}/32"}}], "ports": [{"port": 7001}]},
    ]
    allowed = [
        flow(guest, shop.db, 5432),
        flow(guest, shop.web, 5433),
        Flow(guest.endpoint, outside, 7001),
        flow(shop.web, guest),
    ]
    denied = [
        flow(guest, shop.db, 5433),
        flow(guest, shop.web, 5432),
        flow(guest, shop.stranger, 5432),
        Flow(guest.endpoint, outside, 7002),
        Flow(guest.endpoint, shop.near.host, 5432),
        Flow(guest.endpoint, shop.far.host, 5432),
    ]
    with shop.guests.policy("out", policyTypes=["Egress"], egress=rules):
        wait_until_only(allowed, denied)
    wait_until_only(denied, [])


def test_services_and_host_ports_are_judged_by_the_pod_behind_them(shop: Shop) -> None:
    lab, db = shop.near.lab, shop.db
    spec = {
        "type": "NodePort",
        "selector": {"app": "db"},
        "ports": [{"port": 8080, "targetPort": 80}],
    }
    services = f"/api/v1/namespaces/{shop.own.name}/services"
    made = lab.cluster.api.call("POST", services, {"metadata": {"name": "db"}, "spec": spec})[
        "spec"
    ]
    service, node_port = (made["clusterIP"], 8080), made["ports"][0]["nodePort"]
    allowed = [
        flow(shop.web, db).by(*service),
        flow(db, db).by(*service),
        flow(shop.web, db).by(shop.near.address, node_port),
        flow(shop.web, db).by(shop.near.address, HOST_PORT),
    ]
    denied = [
        flow(shop.neighbour, db).by(*service),
        flow(shop.stranger, db).by(*service),
        flow(shop.neighbour, db).by(shop.near.address, node_port),
        flow(shop.neighbour, db).by(shop.near.address, HOST_PORT),
        flow(shop.stranger, db).by(shop.near.address, node_port),
        # The node that it enters by masquerades it, and is no peer.
        flow(shop.web, db).by(shop.far.address, node_port),
    ]
    wait_until_only(allowed + denied, [])
    with shop.only_web_to_db(), shop.own.policy("db-out", "db", policyTypes=["Egress"]):
        wait_until_only(allowed, [*denied, flow(db, shop.web)])


def test_an_open_tcp_connection_outlasts_a_new_policy_and_a_udp_flow_does_not(shop: Shop) -> None:
    wait_until_only(shop.denied, [])
    with (
        conversation(shop.stranger.endpoint, shop.db.endpoint),
        shop.db.endpoint.listen(53, socket.SOCK_DGRAM) as server,
        shop.stranger.endpoint.open(socket.SOCK_DGRAM) as stranger,
        shop.web.endpoint.open(socket.SOCK_DGRAM) as web,
    ):
        stranger.sendto(b"question", server.getsockname())
        server.sendto(b"answer", server.recvfrom(64)[1])
        assert stranger.recv(64) == b"answer"
        with shop.only_web_to_db():
            wait_until_only(shop.allowed, shop.denied)
            # Both come from one node, and so in order.
            stranger.sendto(b"stranger", server.getsockname())
            web.sendto(b"web", server.getsockname())
            assert server.recv(64) == b"web"


def test_a_pod_sends_only_ipv4_and_arp_and_only_as_itself(shop: Shop) -> None:
    db, guest = shop.db.endpoint, shop.neighbour.endpoint
    own, victim = frames.mac_of(guest), frames.mac_of(db)

    def udp(name: str, source: str = guest.address, destination: str = db.address) -> bytes:
        return frames.udp(source, destination, 53, f"[{name}]".encode())

    def arp(name: str, mac: bytes = own, address: str = guest.address) -> bytes:
        reply = frames.arp_reply(mac, address, victim, db.address) + f"[{name}]".encode()
        return frames.ethernet(own, victim, frames.ARP, reply)

    tag = bytes(2) + frames.IPV4.to_bytes(2)
    sent = {
        "address": frames.ethernet(own, victim, frames.IPV4, udp("address", shop.web.address)),
        "mac": frames.ethernet(b"\x02" * 6, victim, frames.IPV4, udp("mac")),
        "arp address": arp("arp address", address=shop.web.address),
        "arp mac": arp("arp mac", mac=b"\x02" * 6),
        "ipv6": frames.ethernet(own, victim, frames.IPV6, b"\x60" + bytes(39) + b"[ipv6]"),
        "tagged": frames.ethernet(own, victim, frames.VLAN, tag + udp("tagged")),
        "misdirected": frames.ethernet(
            own, victim, frames.IPV4, udp("misdirected", destination="224.0.0.1")
        ),
        "broadcast": frames.ethernet(
            own, frames.BROADCAST, frames.IPV4, udp("broadcast", destination="255.255.255.255")
        ),
        "plain": frames.ethernet(own, victim, frames.IPV4, udp("plain")),
        "arp": arp("arp"),
    }
    wait_until_only(shop.denied, [])
    assert frames.arrivals(guest, db, sent) == {"broadcast", "plain", "arp"}
    with shop.only_web_to_db():
        wait_until_only(shop.allowed, shop.denied)
        assert frames.arrivals(guest, db, sent) == {"arp"}


def test_nothing_that_is_done_to_the_host_leaves_a_pod_open(shop: Shop) -> None:
    machine = shop.near.machine
    table = "ip nodegraft-policy"
    with shop.only_web_to_db():
        wait_until_only(shop.allowed, shop.denied)
        pause_repair(machine)
        try:
            machine.run("sysctl", "net.bridge.bridge-nf-call-iptables=0")
            assert_only(shop.allowed, shop.denied)
            for harm in (
                f"delete table {table}",
                f"flush chain {table} to-pods",
                f"insert rule {table} pod-ingress-{shop.db.address} accept",
                f"add table {table} {{ flags dormant; }}",
            ):
                machine.run("nft", harm)
                wait_until_only(shop.allowed, shop.denied)
            machine.run("nft", "delete table bridge nodegraft-policy")
            wait_for("the bridge's table", lambda: "bridge" in machine.sh("nft list tables"))
            for verb in ("stop", "start"):
                machine.run("systemctl", verb, UNIT)
                assert_only(shop.allowed, shop.denied)
        finally:
            machine.sh("sysctl net.bridge.bridge-nf-call-iptables=1; nodegraft repair --resume")


@pytest.mark.full
@pytest.mark.parametrize(
    ("is_tracked", "pause", "resume"),
    [
        pytest.param(True, "kill --signal=STOP", "kill --signal=CONT", id="tracked"),
        pytest.param(False, "kill --signal=STOP", "kill --signal=CONT", id="untracked"),
        pytest.param(True, "stop", "start", id="service-stopped"),
    ],
)
def test_a_forbidden_connection_from_while_the_table_was_gone_is_cut(
    shop: Shop, pause: str, resume: str, *, is_tracked: bool
) -> None:
    """After a flush of every table, the kernel does not even track connections."""
    machine, table = shop.near.machine, "table ip nodegraft-policy"
    with shop.only_web_to_db(), ExitStack() as stack:
        wait_until_only(shop.allowed, shop.denied)
        allowed = stack.enter_context(conversation(shop.web.endpoint, shop.db.endpoint))
        pause_repair(machine)
        stack.callback(machine.run, "nodegraft", "repair", "--resume")
        stack.callback(machine.sh, f"systemctl {resume} {UNIT}")
        machine.sh(f"systemctl {pause} {UNIT}; nft delete {table}")
        if not is_tracked:
            address = shop.neighbour.address
            rules = f"ip saddr {address} notrack; ip daddr {address} notrack"
            chain = f"chain off {{ type filter hook prerouting priority -300; {rules}; }}"
            machine.run("nft", f"table ip untracked {{ {chain}; }}")
        caller, called = stack.enter_context(connected(shop.neighbour.endpoint, shop.db.endpoint))
        if not is_tracked:
            machine.run("nft", "delete table ip untracked")
        machine.sh(f"systemctl {resume} {UNIT}")
        listing = "nft list set ip nodegraft-policy unverified || true"
        wait_for("the connections to be listed", lambda: shop.web.address in machine.sh(listing))
        machine.run("systemctl", "restart", UNIT)

        called.sendall(b"greeting")
        allowed.goes_on()
        caller.sendall(b"query")
        allowed.goes_on()
        assert not select.select([called], [], [], 0)[0]


def test_status_metrics_and_explain_name_the_pod_and_the_policy(shop: Shop) -> None:
    lab, machine = shop.near.lab, shop.near.machine
    machine.write("/root/admin", lab.cluster.kubeconfig_for("operator", "system:masters"), 0o600)

    def explain(source: str, destination: str, *flags: str) -> tuple[int, str]:
        command = ("nodegraft", "policy", "explain", "--kubeconfig=/root/admin", *flags)
        result = machine.run(*command, source, destination, check=False)
        return result.returncode, result.stdout + result.stderr

    with shop.only_web_to_db() as policy:
        wait_until_only(shop.allowed, shop.denied)
        counter = 'policy_denied_total{direction="ingress"}'
        before = scrape(machine)[counter]
        assert_only(shop.allowed, [flow(shop.stranger, shop.db, 5555, "udp")])
        wait_for("the denial to be counted", lambda: scrape(machine)[counter] > before)
        assert scrape(machine)['policy_isolated_pods{direction="ingress"}'] == 1
        assert isolation_of(shop.near, shop.db) == {"ingress": [policy]}
        assert isolation_of(shop.near, shop.neighbour) == {}
        (denial,) = wait_for(
            "the denial",
            lambda: [each for each in policy_status(shop.near)["denials"] if each["port"] == 5555],
        )
        assert (denial["pod"], denial["source"]) == (shop.db.name, shop.stranger.address)
        shown = machine.run("nodegraft", "policy", "status").stdout
        print(shown)
        assert f"{shop.db.address}:5555/udp" in shown
        assert policy in shown

        code, text = explain(shop.web.address, f"{shop.db.name}:80")
        assert (code, f"Ingress: allowed by {policy}." in text) == (0, True), text
        code, text = explain(shop.stranger.name, f"{shop.db.name}:53/udp", "-o", "json")
        assert (code, json.loads(text)["ingress"]) == (
            1,
            {"isolated_by": [policy], "allowed_by": [], "is_closed_by_default": False},
        )
        assert "its own pods" in explain(shop.near.address, f"{shop.db.name}:80")[1]
        assert (
            "the Service default/kubernetes" in explain(shop.web.name, f"{at.SERVICES[1]}:443")[1]
        )
        assert "there is none" in explain(f"{shop.own.name}/gone", f"{shop.db.name}:80")[1]
        wait_for("hub check", lambda: lab.hub.checks()["network-policy"]["result"] == "pass")


def test_a_new_pod_is_under_its_policies_from_its_first_packet(shop: Shop) -> None:
    """It calls at once, and once only."""
    target = shop.neighbour
    rules = [{"ports": [{"port": 7002}]}]
    script = f"for port in 7001 7002; do echo | nc -w1 {target.address} $port; done"
    with (
        target.endpoint.listen(7001) as forbidden,
        target.endpoint.listen(7002) as permitted,
        shop.own.policy("new", "new", policyTypes=["Egress"], egress=rules),
        shop.only_web_to_db(),
    ):
        # The hub sees policies in order, so it has the earlier one too.
        wait_until_only(shop.allowed, shop.denied)
        shop.own.schedule("new", shop.near, script=script)
        permitted.accept()[0].close()
        forbidden.setblocking(False)
        with pytest.raises(BlockingIOError):
            forbidden.accept()
        shop.own.delete_pod("new")


@pytest.mark.full
def test_with_no_hub_the_last_rules_hold_and_only_a_policed_namespaces_new_pod_is_closed(
    shop: Shop,
) -> None:
    near = shop.near
    with shop.only_web_to_db():
        wait_until_only(shop.allowed, shop.denied)
        with outage(near.lab, "hub"):
            own = shop.own.run("late", near)
            guest = shop.guests.run("late", near)
            closed = [flow(shop.neighbour, own), flow(own, shop.neighbour)]
            assert_only(
                [*shop.allowed, flow(shop.neighbour, guest), flow(guest, shop.neighbour)],
                shop.denied + closed,
            )
            assert (
                "may be out of date" in near.machine.run("nodegraft", "status", check=False).stdout
            )
        wait_until_only(closed, shop.denied)


@pytest.mark.full
def test_a_node_that_no_hub_has_answered_yet_keeps_its_pods_closed(shop: Shop) -> None:
    machine = shop.near.machine
    to_guest = flow(shop.db, shop.neighbour)
    with outage(shop.near.lab, "hub"):
        machine.sh(f"systemctl stop {UNIT}; rm /var/lib/nodegraft-firewall/rules.json")
        machine.run("systemctl", "start", UNIT)
        assert_only([], [to_guest, flow(shop.neighbour, shop.db)])
        wait_for(
            "status to fail",
            lambda: "every pod is closed" in words(report_of(machine, "status")["problems"]),
        )
    wait_until_only([to_guest], [])


@pytest.mark.full
def test_a_flood_gets_no_packet_through_while_the_rules_are_changed_and_replaced(
    shop: Shop,
) -> None:
    over = threading.Event()

    def flood() -> int:
        sent = 0
        with shop.neighbour.endpoint.open(socket.SOCK_DGRAM) as sender:
            while not over.is_set():
                sent += sender.sendto(b"x", (shop.db.address, 53))
        return sent

    with shop.only_web_to_db(), ThreadPoolExecutor(1) as thread:
        wait_until_only(shop.allowed, shop.denied)
        with shop.db.endpoint.listen(53, socket.SOCK_DGRAM) as server:
            flooding = thread.submit(flood)
            try:
                for number in range(3):
                    shop.own.run(f"passing-{number}", shop.near, app="db")
                    shop.own.delete_pod(f"passing-{number}")
                    for _ in range(4):
                        shop.near.machine.sh(
                            f"systemctl reset-failed {UNIT}; systemctl restart {UNIT}"
                        )
            finally:
                over.set()
            assert flooding.result() > 1000
            assert not select.select([server], [], [], 0)[0]


@pytest.mark.full
def test_where_the_rules_are_refused_the_isolated_pods_are_closed_and_status_fails(
    shop: Shop,
) -> None:
    """The wrapper plays a kernel without the module for `fib`."""
    machine, wrapper = shop.near.machine, "/usr/local/sbin/nft"
    refuse = 'script=$(cat); case $script in *" fib "*) echo no fib >&2; exit 1;; esac'
    machine.write(wrapper, f'#!/bin/sh\n{refuse}\necho "$script" | /usr/sbin/nft "$@"\n', 0o755)
    to_guest = flow(shop.stranger, shop.neighbour)
    try:
        machine.run("systemctl", "restart", UNIT)
        with shop.only_web_to_db():
            wait_until_only([to_guest], [flow(shop.web, shop.db), *shop.denied])
            machine.run("systemctl", "restart", UNIT)
            assert_only([to_guest], shop.denied)
            assert "no fib" in words(report_of(machine, "status")["problems"])
            machine.run("rm", wrapper)
            wait_until_only(shop.allowed, shop.denied)
    finally:
        machine.run("rm", "-f", wrapper)


@pytest.mark.full
def test_an_older_nft_reads_the_tables_that_a_newer_one_has_written(shop: Shop) -> None:
    """kube-proxy brings an nft of its own, which reads every table's sets."""
    machine, wrapper = shop.near.machine, "/usr/local/sbin/nft"
    run("cp", "-r", cached(build_newer_nft) / "nft", machine.root / "opt")
    newer = '/opt/nft/ld-linux*.so.? --library-path /opt/nft /opt/nft/nft "$@"'
    machine.write(wrapper, f"#!/bin/sh\nexec {newer}\n", 0o755)
    try:
        assert "v1.1." in machine.sh("nft --version")
        machine.run("systemctl", "restart", UNIT)
        with shop.only_web_to_db():
            wait_until_only(shop.allowed, shop.denied)
            assert "set peers-" in machine.sh("/usr/sbin/nft list ruleset")
    finally:
        machine.sh(f"rm {wrapper}; systemctl restart {UNIT}")


@pytest.mark.full
def test_a_pod_that_cannot_be_named_is_cut_off_and_reported(shop: Shop) -> None:
    near, machine = shop.near, shop.near.machine
    nameless = shop.guests.run("nameless", near)
    with shop.only_web_to_db():
        wait_until_only([*shop.allowed, flow(nameless, shop.neighbour)], shop.denied)
        machine.sh(
            f"systemctl stop {UNIT}; rm /var/lib/nodegraft-firewall/leases.json;"
            f" rm $(grep -lF '{nameless.address}/' /var/lib/cni/results/*); systemctl start {UNIT}"
        )
        assert_only(shop.allowed, [flow(nameless, shop.neighbour), flow(shop.web, nameless)])
        wait_for("a report", lambda: policy_status(near)["unidentified_pods"] == [nameless.address])
        shop.guests.delete_pod("nameless")
        wait_for("its end", lambda: not policy_status(near)["unidentified_pods"])
