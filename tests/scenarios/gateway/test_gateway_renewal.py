"""Certificates run out and nodes go away, with lifetimes of seconds in place of months."""

import json
import ssl
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import pytest
from cryptography import x509

from lab.host import wait_for
from lab.hub import Hub
from lab.vpc.endpoint import Access
from lab.vpc.instance import VpcLab
from support.fake_peer import ALPN, SERVER_NAME
from support.gateway import (
    TIMEOUT,
    balancer,
    endpoint_access,
    hubs_with,
    own_fleet,
    ready_since,
    roles,
    timed,
)
from support.overlay_cluster import OverlayCluster, OverlayNode
from support.streams import conversation, on_lan, transfer

LIFETIME, QUARANTINE = 40, 20


@pytest.fixture(scope="module")
def sites(vpc: VpcLab) -> Iterator[OverlayCluster]:
    brief = {"certificate_lifetime": f"{LIFETIME}s", "quarantine": f"{QUARANTINE}s"}
    with hubs_with(vpc, **brief), own_fleet(vpc) as mesh:
        yield mesh


def certificate_of(node: OverlayNode) -> x509.Certificate:
    keys = json.loads(node.machine.read("/var/lib/nodegraft/overlay.json"))["keys"]
    return x509.load_pem_x509_certificate(keys["certificates"].encode())


def served_by(vpc: VpcLab, hub: Hub) -> x509.Certificate:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    tls.set_alpn_protocols([ALPN])
    plain = on_lan(vpc.cloud_node).dial(hub.machine.address, 443)
    assert plain
    with tls.wrap_socket(plain, server_hostname=SERVER_NAME) as connection:
        return x509.load_der_x509_certificate(connection.getpeercert(binary_form=True) or b"")


def wait_until_expired(*certificates: x509.Certificate) -> None:
    end = max(each.not_valid_after_utc for each in certificates)
    wait_for("the certificates to expire", lambda: datetime.now(UTC) > end, LIFETIME + 10)


def record(vpc: VpcLab, name: str) -> Any:
    return (vpc.cluster.find("overlaypeer", name) or {}).get("spec")


@pytest.mark.full
def test_certificates_and_keys_are_renewed_under_open_connections(
    vpc: VpcLab, sites: OverlayCluster
) -> None:
    first, other = nodes = sites("hard", "easy")
    roles(vpc, *nodes)

    def certificates() -> list[x509.Certificate]:
        return [*map(certificate_of, nodes), *(served_by(vpc, hub) for hub in vpc.hubs)]

    with (
        conversation(first.pod, other.pod) as relay,
        conversation(balancer(vpc), first.pod) as gateway,
    ):
        before = [(record(vpc, each.name), ready_since(each)) for each in nodes]
        wait_until_expired(*certificates())
        print(f"longest pause on the relay: {relay.goes_on():.2f} s")
        print(f"longest pause through the gateway: {gateway.goes_on():.2f} s")
        assert all(each.not_valid_after_utc > datetime.now(UTC) for each in certificates())
    for node, (old, since) in zip(nodes, before, strict=True):
        new = record(vpc, node.name)
        assert new["key"] != old["key"]
        assert (new["address"], new["podRange"]) == (old["address"], old["podRange"])
        assert ready_since(node) == since
    roles(vpc, *nodes)


@pytest.mark.full
@pytest.mark.parametrize("access", ["both", "private"])
def test_a_deleted_node_is_forgotten_but_one_that_was_off_comes_back(
    vpc: VpcLab, sites: OverlayCluster, access: Access
) -> None:
    def claims(name: str) -> list[Any]:
        every = vpc.cluster.find("overlayclaims")["items"]
        return [each["spec"] for each in every if each["spec"]["owner"] == name]

    with endpoint_access(vpc, access), own_fleet(vpc) as mesh:
        absent, deleted = mesh("hard", "hard/2")
        kept, certificate = record(vpc, absent.name), certificate_of(absent)
        for node in (absent, deleted):
            node.machine.power_off()
        vpc.kubectl("delete", "node", deleted.name)

        timed("the deleted Node's peer to go", lambda: not record(vpc, deleted.name))
        assert claims(deleted.name), "its addresses rest first"
        timed("its addresses to be free", lambda: not claims(deleted.name))
        wait_until_expired(certificate)
        wait_for("the Node to be missed", lambda: not ready_since(absent), TIMEOUT)
        assert record(vpc, absent.name)["address"] == kept["address"]

        absent.machine.boot()
        timed("the node that was off to be Ready", lambda: ready_since(absent), 2 * TIMEOUT)
        roles(vpc, absent)
        assert absent.status()["address"] == kept["address"]
        assert record(vpc, absent.name)["podRange"] == kept["podRange"]
        transfer(balancer(vpc), absent.pod)
