"""The cluster's CA and its endpoint's addresses change, and nobody touches the nodes."""

from collections.abc import Iterator

import pytest

from lab.vpc import rotation
from lab.vpc.instance import VpcLab
from support.driver import repair_paused
from support.enrolment import CsrClient
from support.gateway import (
    api_answers,
    endpoint_access,
    own_fleet,
    ready_since,
    roles,
    through_service,
    timed,
    wait_for_heartbeat,
)
from support.node import report_of
from support.overlay_cluster import OverlayCluster, OverlayNode


@pytest.fixture(scope="module", params=["public", "private"])
def sites(vpc: VpcLab, request: pytest.FixtureRequest) -> Iterator[OverlayCluster]:
    with endpoint_access(vpc, request.param), own_fleet(vpc) as mesh:
        yield mesh


def assert_all_works(vpc: VpcLab, node: OverlayNode, since: str | None) -> None:
    def runs_a_command() -> bool:
        return not vpc.kubectl("exec", node.pod_name, "--", "true", check=False).returncode

    wait_for_heartbeat(node)
    timed("`kubectl exec`", runs_a_command)
    timed("the API's Service", lambda: api_answers(vpc, node.host) and api_answers(vpc, node.pod))
    timed("a healthy status", lambda: report_of(node.machine, "status")["healthy"])
    roles(vpc, node)
    through_service(node.host, node)
    assert ready_since(node) == since


def assert_hubs_enrol(vpc: VpcLab) -> None:
    csr_client = CsrClient()
    assert csr_client.enrol(vpc).chain
    vpc.hub.forget(csr_client.name)


@pytest.mark.full
def test_the_ca_is_rotated(vpc: VpcLab, sites: OverlayCluster) -> None:
    (early,) = sites("hard")
    assert early.pod
    rotation.add_ca(vpc)
    (late,) = sites("hard/late")
    assert late.machine.read("/etc/kubernetes/pki/ca.crt").count("BEGIN CERTIFICATE") == 2
    ready = [(node, ready_since(node)) for node in (early, late)]
    rotation.retire_ca(vpc)
    for node, since in ready:
        assert_all_works(vpc, node, since)
    assert_hubs_enrol(vpc)


@pytest.mark.full
def test_the_endpoint_moves(vpc: VpcLab, sites: OverlayCluster) -> None:
    (node,) = sites("hard")
    assert node.pod
    since, old = ready_since(node), vpc.endpoint.private_addresses
    with repair_paused(node.machine):
        vpc.endpoint.move()
        assert_all_works(vpc, node, since)
    assert_hubs_enrol(vpc)
    timed(
        "the old addresses to leave the node's routes",
        lambda: not set(old) & set(node.machine.sh("ip route show table all; ip rule").split()),
    )
