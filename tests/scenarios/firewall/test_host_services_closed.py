"""A join publishes nothing of the host's, and makes it no router."""

import select
from dataclasses import dataclass
from functools import partial

import pytest

from lab import addresses as at
from lab.host import CLUSTER_VERSION, run, wait_for
from lab.nodeconfig import CONFIG_PATH
from support.driver import SAVED_CONFIG, init, refusal
from support.host_firewall import (
    SSH_PORT,
    assert_works,
    configure_sshd,
    join_closed,
    neighbour_of,
    private_network,
)
from support.node import report_of, scrape, words
from support.overlay_cluster import OverlayCluster, OverlayNode
from support.policies import Flow, assert_only, namespace, wait_until_only
from support.streams import NetEndpoint, connected, control_plane, on_lan

KUBELET = 10250
NODE_IPV6 = "fd00::1"
TABLE = "nodegraft-policy"
RESOLVER = "192.168.77.1"


@dataclass(frozen=True)
class Site:
    node: OverlayNode
    vpc: NetEndpoint
    neighbour: NetEndpoint
    private: NetEndpoint
    """Behind the node since before its join."""
    earlier_guest: NetEndpoint

    def configure(self, firewall: str) -> None:
        text = self.node.machine.read(SAVED_CONFIG).partition("  firewall:")[0]
        self.node.machine.write(CONFIG_PATH, f"{text}  firewall: {firewall}\n", 0o600)

    def warnings(self) -> str:
        return words(report_of(self.node.machine, "status")["warnings"])


@pytest.fixture(scope="module")
def site(mesh: OverlayCluster) -> Site:
    machine = mesh.fleet(nat="easy", preinstalled=CLUSTER_VERSION)
    private = private_network(machine, "back", 77, bridged=False)
    earlier_guest = private_network(machine, "isolated", 79, bridged=True)
    machine.write("/etc/pods-resolv.conf", f"nameserver {RESOLVER}\n")
    routed = ("192.168.76.0/22", str(at.OVERLAY_PODS), str(at.SERVICES))
    neighbour = neighbour_of(mesh, machine, *routed)
    node = join_closed(mesh, machine, "  kubelet: {config: {resolvConf: /etc/pods-resolv.conf}}\n")
    assert_works(node)
    return Site(node, control_plane(mesh.lab), neighbour, private, earlier_guest)


@pytest.fixture(scope="module")
def ipv6_neighbour(site: Site) -> NetEndpoint:
    machine = site.node.machine
    for end, own in ((on_lan(machine), NODE_IPV6), (site.neighbour, "fd00::2")):
        run("nsenter", f"--net={end.namespace}", *f"ip address add {own}/64 dev eth0 nodad".split())
    neighbour = NetEndpoint(site.neighbour.namespace, "fd00::2")
    wait_until_only([Flow(neighbour, NetEndpoint(machine.network.path, NODE_IPV6), 8080)], [])
    return neighbour


@pytest.mark.full
def test_the_host_stays_closed_where_the_kernel_takes_only_the_plainest_tables(
    site: Site, ipv6_neighbour: NetEndpoint
) -> None:
    """The wrapper plays a kernel without nftables for bridges."""
    machine, wrapper = site.node.machine, "/usr/local/sbin/nft"
    refuse = 'script=$(cat); case $script in *"table bridge"*) echo no bridge >&2; exit 1;; esac'
    machine.write(wrapper, f'#!/bin/sh\n{refuse}\necho "$script" | /usr/sbin/nft "$@"\n', 0o755)

    def wait_for_table(table: str) -> None:
        wait_for(
            table, lambda: f"table {table}" in machine.sh("/usr/sbin/nft list tables").splitlines()
        )

    try:
        machine.run("/usr/sbin/nft", f"delete table ip {TABLE}; delete table ip6 {TABLE}")
        wait_for_table(f"ip6 {TABLE}-copy")
        assert_only([], [Flow(site.vpc, site.node.host, 8080)])
        assert site.neighbour.dial(machine.address, KUBELET, timeout=0.5) is None
        assert ipv6_neighbour.dial(NODE_IPV6, KUBELET, timeout=0.5) is None
    finally:
        machine.run("rm", wrapper)
    wait_for_table(f"ip {TABLE}")


def test_kubelet_is_closed_to_the_lan_over_ipv6(site: Site, ipv6_neighbour: NetEndpoint) -> None:
    machine = site.node.machine
    assert ipv6_neighbour.dial(NODE_IPV6, KUBELET, timeout=0.5) is None

    site.configure(f"{{allow: [{{ports: {KUBELET}/tcp}}]}}")
    init(machine)
    wait_for(
        "kubelet to answer", lambda: ipv6_neighbour.dial(NODE_IPV6, KUBELET, timeout=0.5)
    ).close()
    site.configure("{}")
    init(machine)


def test_the_hosts_services_are_closed_until_a_rule_opens_them(site: Site) -> None:
    node, lan = site.node, on_lan(site.node.machine)
    resolver = NetEndpoint(lan.namespace, RESOLVER)
    always = [Flow(site.neighbour, lan, 8080), Flow(node.pod, resolver, 53, "udp")]
    from_vpc = Flow(site.vpc, node.host, 8080)
    closed = [
        Flow(site.vpc, node.host, 8080, "udp"),
        Flow(site.vpc, node.host, 53, "udp"),
        Flow(node.pod, node.host, 8080),
        Flow(node.pod, lan, 8080),
    ]
    assert_only(always, [from_vpc, *closed])
    node.lab.kubectl("exec", node.pod_name, "--", "ping", "-c1", "-W5", node.address)
    assert site.neighbour.dial(lan.address, KUBELET, timeout=0.5) is None

    line = f"{{ports: 8080/tcp, from: [{site.vpc.address}/32]}}"
    wait_for("the line that would allow it", lambda: line in site.warnings())
    assert scrape(node.machine)["firewall_refused_total"] >= len(closed)
    site.configure(f"{{allow: [{line}]}}")
    init(node.machine)
    wait_until_only([*always, from_vpc], closed)


@pytest.mark.full
def test_a_connection_to_the_host_from_while_the_table_was_gone_is_cut(site: Site) -> None:
    node, unit = site.node, "nodegraft-firewall.service"
    node.machine.sh(f"systemctl kill --signal=STOP {unit}; nft delete table ip nodegraft-policy")
    with connected(site.vpc, node.host) as (caller, called):
        node.machine.run("systemctl", "kill", "--signal=CONT", unit)
        listing = "nft list set ip nodegraft-policy unverified || true"
        member = "{} . {}".format(*caller.getsockname())
        wait_for("the connection to be listed", lambda: member in node.machine.sh(listing))
        caller.sendall(b"query")
        assert_works(node)
        assert not select.select([called], [], [], 0)[0]


def test_a_pod_on_the_hosts_network_is_reached_while_it_listens(site: Site) -> None:
    node = site.node
    with namespace(node.lab, "host") as own:
        own.schedule("server", node, script="httpd -p 8123", host_network=True)
        for caller in (site.vpc, node.pod):
            wait_for("its port", partial(caller.dial, node.address, 8123, timeout=0.5)).close()
    wait_for("its end", lambda: not node.machine.sh("ss -Hltn sport = 8123"))
    wait_until_only([], [Flow(site.vpc, node.host, 8123)])


def test_the_machine_routes_for_later_bridges_and_dnat_but_not_for_its_lan(site: Site) -> None:
    machine, neighbour = site.node.machine, site.neighbour
    guest = private_network(machine, "guests", 78, bridged=True)
    container = private_network(machine, "docker0", 76, bridged=True)
    forward = f"-p tcp --dport 8443 -j DNAT --to-destination {site.private.address}:443"
    machine.sh(f"iptables -t nat -A PREROUTING {forward}")
    published = Flow(neighbour, site.private, 443).by(machine.address, 8443)
    through_overlay = Flow(site.vpc, site.private, 443).by(site.node.address, 8443)
    assert_only(
        [Flow(neighbour, guest), Flow(guest, neighbour), Flow(container, neighbour), published],
        [
            Flow(neighbour, container),
            Flow(neighbour, site.private),
            Flow(site.private, neighbour),
            Flow(neighbour, site.earlier_guest),
            Flow(neighbour, site.node.pod),
            through_overlay,
        ],
    )
    assert neighbour.dial(str(at.SERVICES[1]), 443, timeout=0.5) is None
    wait_for("a word of the forwarded port", lambda: "forwards a port" in site.warnings())
    assert machine.sh("iptables -S FORWARD").startswith("-P FORWARD ACCEPT")

    machine.sh("iptables -A FORWARD -i back -p tcp --dport 81 -j ACCEPT; nodegraft repair")
    assert_only([Flow(site.private, neighbour, 81)], [Flow(site.private, neighbour)])


def test_pods_reach_the_labs_metadata_address_only_for_dns(site: Site) -> None:
    node = site.node

    def leaves_the_node(port: int) -> bool:
        before = node.machine.link.metadata_packets()
        node.pod.dial(at.METADATA, port, timeout=0.3)
        return node.machine.link.metadata_packets() > before

    assert not leaves_the_node(80)
    assert leaves_the_node(53)
    wait_for("the setting to be named", lambda: "podMetadata" in site.warnings())
    site.configure("{podMetadata: allow}")
    init(node.machine)
    assert leaves_the_node(80)


def test_an_edit_that_would_cut_an_ssh_session_is_refused(site: Site) -> None:
    node = site.node
    configure_sshd(node.machine)
    site.configure(f"{{allow: [{{ports: {SSH_PORT}/tcp}}]}}")
    init(node.machine)
    site.configure("{allow: []}")
    with node.host.listen(SSH_PORT):
        session = site.vpc.dial(node.address, SSH_PORT)
        assert session
        with session:
            assert "lock an SSH user out" in refusal(node.machine, "init", "-c", CONFIG_PATH)
    init(node.machine)
    assert_only([], [Flow(site.vpc, node.host, SSH_PORT)])


def test_host_ports_come_back_after_a_flush(site: Site) -> None:
    node = site.node
    with namespace(node.lab, "web") as own:
        own.schedule("web", node, ports=[{"containerPort": 80, "hostPort": 8200}])
        web = own.running("web", node).endpoint
        calls = [
            Flow(site.vpc, web).by(node.address, 8200),
            Flow(site.neighbour, web).by(node.machine.address, 8200),
        ]
        wait_until_only(calls, [])
        node.machine.sh("nft flush ruleset")
        assert report_of(node.machine, "repair")["healthy"]
        assert_only(calls, [Flow(site.vpc, node.host, 8081), Flow(site.neighbour, site.private)])
