"""A public endpoint whose `publicAccessCidrs` leaves the site out."""

from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from lab.host import wait_for
from lab.nodeconfig import CONFIG_PATH
from lab.vpc.instance import VpcLab
from support.assertions import diagnosis_of, fix_of
from support.driver import init, refusal
from support.gateway import (
    TIMEOUT,
    api_answers,
    endpoint_access,
    hubs_with,
    own_fleet,
    timed,
    wait_for_heartbeat,
)
from support.node import dropping, report_of
from support.overlay_cluster import OverlayNode
from support.uninstall import uninstall

OFFICE = "192.0.2.0/24"


@contextmanager
def admitting_only_the_office(vpc: VpcLab) -> Iterator[None]:
    vpc.endpoint.set_public_access_cidrs(OFFICE)
    try:
        yield
    finally:
        vpc.endpoint.set_public_access_cidrs("0.0.0.0/0")


def nat_rules(node: OverlayNode) -> str:
    return node.machine.sh("iptables -w -t nat -S")


def is_redirected(node: OverlayNode) -> bool:
    return "NODEGRAFT-OUTPUT" in nat_rules(node)


def assert_works(vpc: VpcLab, node: OverlayNode) -> None:
    """The Service needs kube-proxy, which calls the endpoint by its name as kubelet does."""
    wait_for_heartbeat(node)
    timed("the API's Service", lambda: api_answers(vpc, node.host) and api_answers(vpc, node.pod))
    timed("a healthy status", lambda: report_of(node.machine, "status")["healthy"])


def test_a_node_enrols_through_a_hub_and_then_takes_the_tunnel(vpc: VpcLab) -> None:
    with admitting_only_the_office(vpc), own_fleet(vpc) as mesh:
        (node,) = mesh("hard")
        assert_works(vpc, node)
        uninstall(node.machine, "--skip=pod-validation")
        assert not is_redirected(node)
        assert vpc.endpoint.public_address not in node.machine.sh(
            "ip rule; ip route show table all"
        )


@pytest.mark.full
def test_it_survives_a_boot_with_no_pass_through_and_follows_the_endpoint(vpc: VpcLab) -> None:
    with own_fleet(vpc) as mesh:
        with admitting_only_the_office(vpc):
            (node,) = mesh("hard")
            with hubs_with(vpc, passthrough=None):
                node.machine.reboot()
                assert_works(vpc, node)
            vpc.endpoint.move()
            moved = vpc.endpoint.private_addresses[0]
            wait_for(
                "the new addresses", lambda: f"destination {moved}" in nat_rules(node), TIMEOUT
            )
            assert_works(vpc, node)
        init(node.machine)
        assert not is_redirected(node)
        assert_works(vpc, node)


@pytest.mark.full
def test_a_node_that_is_shut_out_later_takes_the_tunnel(vpc: VpcLab) -> None:
    with own_fleet(vpc) as mesh:
        (node,) = mesh("hard")
        assert not is_redirected(node)
        with admitting_only_the_office(vpc):
            node.machine.run("nodegraft", "repair", check=False)
            assert is_redirected(node)
            assert_works(vpc, node)


@pytest.mark.full
def test_with_no_private_endpoint_init_names_both_settings(vpc: VpcLab) -> None:
    with admitting_only_the_office(vpc), endpoint_access(vpc, "public"), own_fleet(vpc) as mesh:
        machine = mesh.fleet(nat="hard")
        vpc.config(machine, "iam-ra", overlay=True)
        message = refusal(machine, "init", "-c", CONFIG_PATH, timeout=300)
        assert f"publicAccessCidrs admits only {OFFICE}" in diagnosis_of(message)
        assert "endpointPrivateAccess" in fix_of(message)


@pytest.mark.full
def test_init_warns_of_one_api_address_that_does_not_answer(vpc: VpcLab) -> None:
    silent = vpc.endpoint.private_addresses[1]
    with own_fleet(vpc) as mesh:
        (node,) = mesh("hard")
        with dropping(node.machine, f"ip daddr {silent}"):
            checks = {each["name"]: each for each in init(node.machine)["self_test"]}
        assert checks["api-addresses"]["result"] == "warn"
        assert silent in checks["api-addresses"]["detail"]
        assert "route table" in checks["api-addresses"]["fix"]
