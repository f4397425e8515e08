"""A site's Services and DNS while it cannot reach the API server."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import product

import pytest

from lab import addresses as at
from lab import routers
from lab.fleet import Fleet
from lab.host import LabError, wait_for
from lab.instance import Lab
from support.addons import cluster_dns
from support.autonomy import STORE, UNIT, join_site, wait_until_saved
from support.host_firewall import neighbour_of
from support.neighbours import FULL_KUBE_PROXY, kubernetes_image, lab_with, set_kube_proxy_mode
from support.overlay_cluster import OverlayCluster, OverlayNode
from support.policies import Namespace, labelled, namespace
from support.service_calls import (
    PORT,
    REFUSED,
    SILENT,
    answer_on,
    answering,
    answers,
    create_service,
    listening_script,
    look_up,
    wait_for_answers,
)
from support.streams import NetEndpoint, control_plane, on_lan, send_intact
from support.upgrade import TIMEOUT, wait_until_healthy

pytestmark = pytest.mark.full

TCP, UDP = socket.SOCK_STREAM, socket.SOCK_DGRAM
HOST_PORT = 7200
NOT_IN_COREDNS = "10-1-2-3.default.pod.cluster.local"
"""It shows who has answered, since the lab's Corefile has no records of pods."""


def has_table(node: OverlayNode) -> bool:
    return "nodegraft-services" in node.machine.sh("nft list tables")


def wait_for_table(*nodes: OverlayNode) -> None:
    wait_for("the table", lambda: all(map(has_table, nodes)), TIMEOUT)


def wait_for_handover(caller: NetEndpoint, service: tuple[str, int], *nodes: OverlayNode) -> None:
    """No call to the Service may fail meanwhile."""

    def is_over() -> bool:
        assert answers(caller, service).isdisjoint({REFUSED, SILENT})
        return not any(map(has_table, nodes))

    wait_for("the table to go", is_over, 2 * TIMEOUT)
    for node in nodes:
        assert "no longer waiting" not in node.machine.journal(UNIT)


def wait_until_known(node: OverlayNode, *words: str) -> None:
    def are_saved() -> bool:
        saved = node.machine.sh(f"cat {STORE}/services*.json || true")
        return all(f'"{each}"' in saved for each in words) and 'networks":[' in saved

    wait_for(f"{words} to be saved", are_saved, TIMEOUT)


def wait_for_pod(node: OverlayNode, address: str) -> NetEndpoint:
    def found() -> NetEndpoint | None:
        with suppress(LabError, FileNotFoundError):
            return node.endpoint_at(address)
        return None

    return wait_for(f"the pod at {address}", found, TIMEOUT)


def endpoints_are_unready(shop: Namespace) -> bool:
    slices = shop.lab.cluster.find("endpointslices", f"--namespace={shop.name}")["items"]
    endpoints = (each for part in slices for each in part["endpoints"] or [])
    return any(not each["conditions"]["ready"] for each in endpoints)


@contextmanager
def open_connection(caller: NetEndpoint, address: str, server: NetEndpoint) -> Iterator[None]:
    """Through the Service's port 80. It must still work after the block."""
    with server.listen(PORT) as listener:
        near = wait_for("a connection", lambda: caller.dial(address, 80, 2))
        with near, listener.accept()[0] as far:
            yield
            send_intact(near, far, 1)


def test_a_cut_leaves_the_sites_endpoints_until_kube_proxy_has_caught_up(
    lab: Lab, new_machine: Fleet
) -> None:
    mesh = OverlayCluster(new_machine)
    one, two = join_site(new_machine, 2)
    (far,) = mesh("easy")
    lan = neighbour_of(mesh, one.machine, str(at.SERVICES))
    with namespace(lab, "shop") as shop, ExitStack() as servers:
        own, peer, away = (
            shop.run(name, node, app="till")
            for name, node in (("own", one), ("peer", two), ("away", far))
        )
        client, db = shop.run("client", one), shop.run("db", two)
        shop.run("bank", far)
        till = create_service(shop, "till", "till", type="NodePort")
        local = create_service(shop, "here", "till", type="NodePort", externalTrafficPolicy="Local")
        sticky = create_service(shop, "sticky", "till", sessionAffinity="ClientIP")
        bank, ledger = create_service(shop, "bank", "bank"), create_service(shop, "db", "db")
        cluster_ip = (till["clusterIP"], 80)
        node_port = (one.machine.address, till["ports"][0]["nodePort"])
        servers.enter_context(answering(own.endpoint, "own"))
        servers.enter_context(answering(away.endpoint, "away"))
        peers_server = servers.enter_context(ExitStack())
        peers_server.enter_context(answering(peer.endpoint, "peer"))
        wait_for_answers(lan, node_port, {"own", "peer", "away"})
        wait_until_known(one, db.address, peer.address)
        assert not has_table(one)

        def pinned_away() -> socket.socket | None:
            caller = servers.enter_context(client.endpoint.open(UDP))
            return caller if answer_on(caller, cluster_ip) == "away" else None

        pinned = wait_for("a flow to the other site", pinned_away)
        with ExitStack() as cut:
            with open_connection(client.endpoint, ledger["clusterIP"], db.endpoint):
                cut.enter_context(routers.wan_cut(one.site))
                wait_for_table(one, two)
            site = {"own", "peer"}
            wait_for_answers(client.endpoint, cluster_ip, site)
            for caller in (client.endpoint, own.endpoint, one.host, db.endpoint):
                assert answers(caller, cluster_ip) == answers(caller, cluster_ip, UDP) == site
            for caller in (lan, client.endpoint, one.host, on_lan(two.machine)):
                assert answers(caller, node_port) == site
            assert answers(lan, (one.machine.address, till["ports"][1]["nodePort"]), UDP) == site
            assert answers(lan, (one.machine.address, local["ports"][0]["nodePort"])) == {"own"}
            assert answers(client.endpoint, (sticky["clusterIP"], 80)) in ({"own"}, {"peer"})
            assert answer_on(pinned, cluster_ip) in site
            for caller, kind in product((client.endpoint, one.host), (TCP, UDP)):
                with caller.open(kind) as call:
                    assert answer_on(call, (bank["clusterIP"], 80)) == REFUSED

            name = f"till.{shop.name}.svc.cluster.local"
            for caller in (client.endpoint, one.host):
                assert {look_up(caller, name, kind) for kind in (TCP, UDP)} == {cluster_ip[0]}
            assert look_up(client.endpoint, "example.com") == "rcode 2"
            assert answers(lan, cluster_ip) == {look_up(lan, name)} == {SILENT}

            peers_server.close()
            wait_for_answers(client.endpoint, cluster_ip, {"own"})
            peers_server.enter_context(answering(peer.endpoint, "peer"))
            one.machine.sh("nft delete table ip nodegraft-services")
            wait_for_answers(client.endpoint, cluster_ip, site)

            wait_for("the cluster to give the site up", lambda: endpoints_are_unready(shop), 120)
            with open_connection(client.endpoint, ledger["clusterIP"], db.endpoint):
                cut.close()
                wait_for_handover(client.endpoint, cluster_ip, one, two)
        assert answers(lan, node_port) == {"own", "peer", "away"}
        wait_until_healthy(one.machine)


def test_a_boot_without_the_wan_keeps_services_dns_and_policies(sites: OverlayCluster) -> None:
    one, two = join_site(sites.fleet, 2)
    lan = neighbour_of(sites, one.machine)
    with namespace(sites.lab, "shop") as shop, cluster_dns(two), ExitStack() as stack:
        ports = [{"containerPort": PORT, "hostPort": HOST_PORT}]
        shop.schedule("own", one, app="till", script=listening_script("own"), ports=ports)
        own = shop.running("own", one)
        peer = shop.run("peer", two, app="till", script=listening_script("peer"))
        client, guest, mute = (shop.run(each, one) for each in ("client", "guest", "mute"))
        till = create_service(shop, "till", "till", type="NodePort")
        cluster_ip = (till["clusterIP"], 80)
        node_port = (one.machine.address, till["ports"][0]["nodePort"])
        name = f"till.{shop.name}.svc.cluster.local"
        to_dns = {"to": [{"namespaceSelector": {}}], "ports": [{"protocol": "UDP", "port": 53}]}
        to_tills = {"to": [{"podSelector": labelled("till")}]}
        for app, rules in (("client", [to_dns, to_tills]), ("guest", [to_dns]), ("mute", [])):
            stack.enter_context(shop.policy(app, app, policyTypes=["Egress"], egress=rules))
        wait_for_answers(client.endpoint, cluster_ip, {"own", "peer"})
        wait_for("the policies", lambda: look_up(mute.endpoint, name) == SILENT)
        for node in (one, two):
            wait_until_known(node, own.address, peer.address)
        wait_until_saved(one, "mute")

        with routers.wan_cut(one.site):
            # CoreDNS has its Services in memory, so it goes on answering until its node boots.
            wait_for_table(one)
            assert look_up(client.endpoint, name) == cluster_ip[0]
            assert look_up(client.endpoint, NOT_IN_COREDNS) == "rcode 3"

            for node in (one, two):
                node.machine.reboot()
            one.machine.sh("iptables -P FORWARD DROP")
            wait_for_answers(lan, node_port, {"own", "peer"})
            assert "KUBE-SERVICES" not in one.machine.sh("iptables-save")

            caller, stranger, muted = (
                wait_for_pod(one, each.address) for each in (client, guest, mute)
            )
            assert answers(caller, cluster_ip) == answers(one.host, cluster_ip) == {"own", "peer"}
            assert answers(lan, (one.machine.address, HOST_PORT)) == {"own"}
            assert answers(stranger, cluster_ip) == {SILENT}
            assert look_up(caller, name) == look_up(stranger, name) == cluster_ip[0]
            assert look_up(caller, NOT_IN_COREDNS) == "10.1.2.3"
            assert look_up(caller, name, TCP) == look_up(muted, name) == SILENT

            two.machine.power_off()
            wait_for_answers(lan, node_port, {"own"})
            two.machine.boot()
            wait_for_answers(lan, node_port, {"own", "peer"})
        wait_for_handover(lan, node_port, one, two)
        assert answers(lan, node_port) == {"own", "peer"}


def test_without_the_api_server_alone_the_vpc_is_served_and_no_port_opens() -> None:
    """In its nftables mode, kube-proxy has NodePorts only at the overlay address."""
    images = {f"{FULL_KUBE_PROXY}:latest": kubernetes_image("kube-proxy")}
    with lab_with("nftables", images) as lab, ExitStack() as cleanup:
        set_kube_proxy_mode(lab, "nftables")
        mesh = OverlayCluster(Fleet(lab, cleanup))
        [node] = join_site(mesh.fleet)
        lan, cloud = neighbour_of(mesh, node.machine), control_plane(lab)
        shop = cleanup.enter_context(namespace(lab, "shop"))
        own, deaf = shop.run("own", node, app="till"), shop.run("deaf", node, app="till")
        till = create_service(shop, "till", "till", type="NodePort")
        labels = {"kubernetes.io/service-name": "till"}
        by_hand = {
            "metadata": {"name": "cloud", "labels": labels},
            "addressType": "IPv4",
            "ports": [{"name": "tcp", "port": PORT}],
            "endpoints": [{"addresses": [cloud.address]}],
        }
        path = f"/apis/discovery.k8s.io/v1/namespaces/{shop.name}/endpointslices"
        lab.cluster.api.call("POST", path, by_hand)
        cleanup.enter_context(answering(own.endpoint, "own"))
        cleanup.enter_context(answering(cloud, "cloud"))
        cluster_ip, node_port = (till["clusterIP"], 80), till["ports"][0]["nodePort"]
        wait_for_answers(own.endpoint, cluster_ip, {"own", "cloud", REFUSED})
        wait_until_known(node, deaf.address)
        assert answers(lan, (node.machine.address, node_port)) == {REFUSED}

        lab.stop("api")
        cleanup.callback(lab.start, "api")
        wait_for_table(node)
        for caller in (own.endpoint, node.host):
            assert answers(caller, cluster_ip) == {"own", "cloud"}
        assert answers(own.endpoint, (node.address, node_port)) == {"own", "cloud"}
        assert answers(lan, (node.machine.address, node_port)) == {REFUSED}
        node.machine.sh(f"systemctl stop {UNIT}")
        assert not has_table(node)
