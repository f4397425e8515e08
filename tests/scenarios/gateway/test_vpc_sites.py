"""Sites whose own routes lead into the VPC's CIDR, and a private endpoint that stays closed."""

import pytest

from lab import addresses as at
from lab.host import CLUSTER_VERSION, wait_for
from lab.nodeconfig import CONFIG_PATH
from lab.vpc import plan
from lab.vpc.endpoint import Access
from lab.vpc.instance import VpcLab
from support.assertions import fix_of
from support.driver import refusal
from support.gateway import (
    TIMEOUT,
    api_answers,
    balancer,
    cloud_node,
    endpoint_access,
    hubs_with,
    own_fleet,
    start_pods,
    timed,
    wait_for_heartbeat,
)
from support.node import outage, report_of
from support.overlay_cluster import join_overlay
from support.streams import NetEndpoint, on_lan, seen_as, transfer

RESOLVER = f"""
table ip resolver {{
    chain prerouting {{ type nat hook prerouting priority dstnat; udp dport 53 dnat to {at.DNS}; }}
}}
"""


@pytest.mark.parametrize("access", [pytest.param("public", marks=pytest.mark.full), "private"])
def test_a_site_whose_lan_is_the_vpcs_subnet_works(vpc: VpcLab, access: Access) -> None:
    """Its name server is at the address of the VPC's router, and a proxy at the cloud node's."""
    site = vpc.site("overlapping", "hard", str(plan.MAIN_SUBNET))
    proxy = NetEndpoint(site.router.path, vpc.cloud_node.address)
    site.router.ip(f"address replace {proxy.address}/32 dev lan")
    site.router.nft(RESOLVER)
    with endpoint_access(vpc, access), own_fleet(vpc) as mesh, cloud_node(vpc) as cloud:
        machine = mesh.fleet(site="overlapping", preinstalled=CLUSTER_VERSION)
        machine.write("/etc/resolv.conf", f"nameserver {site.lan[1]}\n")
        machine.sh("sysctl --write net.ipv4.conf.all.rp_filter=1")
        node = mesh.adopt("overlapping", join_overlay(vpc, machine))
        start_pods(node, cloud)
        vpc.cluster.wait_until_serving(node.name)
        for near, far in ((node, cloud), (cloud, node)):
            assert seen_as(near.pod, far.pod) == near.pod.address
            assert seen_as(near.pod, far.host) == near.pod.address
        transfer(balancer(vpc), node.pod)
        timed("the API", lambda: api_answers(vpc, node.host) and api_answers(vpc, node.pod))

        assert seen_as(on_lan(machine), proxy) == machine.address
        machine.run("getent", "hosts", vpc.hub.host)


@pytest.mark.full
def test_a_site_with_its_own_route_to_a_private_endpoint_needs_no_hub_for_it(vpc: VpcLab) -> None:
    """kube-proxy sends the Service to the very addresses that kubelet dials directly."""
    with endpoint_access(vpc, "private"), own_fleet(vpc) as mesh:
        (node,) = mesh("none")
        vpc.cluster.wait_until_serving(node.name)
        timed("the API", lambda: api_answers(vpc, node.host) and api_answers(vpc, node.pod))
        assert seen_as(on_lan(node.machine), on_lan(vpc.cloud_node)) == node.machine.address
        with outage(vpc, "hub"):
            wait_for("no hub", lambda: not any(each["connected"] for each in node.status()["hubs"]))
            wait_for_heartbeat(node)
        timed("the API again", lambda: api_answers(vpc, node.host) and api_answers(vpc, node.pod))


@pytest.mark.full
def test_a_node_takes_to_the_tunnel_when_the_endpoint_goes_private_and_keeps_to_it(
    vpc: VpcLab,
) -> None:
    """Also when the hubs are given networks that would cut it off, and then the right ones."""
    with own_fleet(vpc) as mesh:
        (node,) = mesh("hard")

        def daemon_log() -> str:
            return node.machine.journal("nodegraft")

        with endpoint_access(vpc, "private"):
            wait_for("the new route", lambda: "dport 443" in node.machine.sh("ip rule"), TIMEOUT)
            wait_for_heartbeat(node)
            with hubs_with(vpc, networks=[str(plan.BALANCER_SUBNET)]):
                wait_for("a warning", lambda: "spec.gateway.networks" in daemon_log(), TIMEOUT)
            wait_for_heartbeat(node)
            timed("a healthy status", lambda: report_of(node.machine, "status")["healthy"])


def test_without_the_pass_through_init_names_it(vpc: VpcLab) -> None:
    with hubs_with(vpc, passthrough=None), endpoint_access(vpc, "private"), own_fleet(vpc) as mesh:
        machine = mesh.fleet(nat="hard")
        vpc.config(machine, "iam-ra", overlay=True)
        message = refusal(machine, "init", "-c", CONFIG_PATH, timeout=300)
        assert "enrolmentPassthrough" in fix_of(message)


def test_the_pass_through_leads_to_the_api_server_unopened_and_nowhere_else(vpc: VpcLab) -> None:
    with endpoint_access(vpc, "private"), own_fleet(vpc) as mesh:
        machine = mesh.fleet(nat="hard")
        machine.write("/root/ca.crt", vpc.cluster.trusted.read_text())
        curl = ("curl", "-fsS", "-m30", "--connect-to", f"::{vpc.hub.endpoint}")
        version = machine.run(*curl, "--cacert", "/root/ca.crt", f"{at.API_ENDPOINT}/version")
        assert "gitVersion" in version.stdout
        machine.run("curl", "-fsS", at.MANIFEST_URL)
        assert machine.run(*curl, at.MANIFEST_URL, check=False).returncode != 0
