"""Who the hub enrols, and under what name and key."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from ipaddress import ip_address
from typing import Any

import pytest

from lab import addresses as at
from lab.hub import GROUP
from lab.instance import Lab
from support.enrolment import CsrClient, answer_to
from support.fake_peer import FakePeer


@pytest.fixture
def csr_client(lab: Lab) -> Iterator[CsrClient]:
    made = CsrClient()
    yield made
    lab.hub.forget(made.name)


def welcome_of(fake_peer: FakePeer) -> Any:
    """It holds the key and the addresses that the hub has for the fake peer."""
    with fake_peer.line() as line:
        answer = line.hello()
    assert answer["type"] == "welcome"
    return answer


def test_a_name_keeps_its_address_when_it_enrols_again(lab: Lab, csr_client: CsrClient) -> None:
    answer = csr_client.enrol(lab)
    leaf, ca = answer.chain
    leaf.verify_directly_issued_by(ca)
    assert leaf.public_key() == csr_client.tls.public_key()
    assert ip_address(answer.address) in at.OVERLAY_NODES
    listed = lab.hub.peers()[csr_client.name]
    assert (listed["role"], listed["state"], listed["address"]) == (
        "node",
        "enrolled",
        answer.address,
    )
    assert answer.address in lab.hub.run("peers")

    assert csr_client.enrol(lab).address == answer.address
    assert CsrClient(csr_client.name).enrol(lab).address == answer.address
    assert lab.hub.peers()[csr_client.name] == listed


@pytest.mark.full
def test_a_node_cannot_enrol_under_the_name_of_another(
    lab: Lab, csr_client: CsrClient, new_fake_peer: Callable[[], FakePeer]
) -> None:
    victim = new_fake_peer()
    before = welcome_of(victim)
    answer = answer_to(lab, csr_client.file(lab, subject=victim.name))
    # The hub may deny it, or ignore the subject and enrol the name that logged in.
    if answer.chain:
        assert victim.name not in answer.chain[0].subject.rfc4514_string()
        assert answer.address == lab.hub.peers()[csr_client.name]["address"] != victim.address
    assert welcome_of(victim) == before


@pytest.mark.full
def test_a_node_cannot_take_the_name_of_a_hub(lab: Lab) -> None:
    name = lab.hub.name
    before = lab.hub.peers()[name]
    assert CsrClient(name).enrol(lab).denial
    assert lab.hub.peers()[name] == before


@pytest.mark.full
def test_a_key_that_another_name_holds_is_denied(
    lab: Lab, csr_client: CsrClient, new_fake_peer: Callable[[], FakePeer]
) -> None:
    copied = replace(csr_client, wireguard=new_fake_peer().csr_client.wireguard)
    assert "key" in copied.enrol(lab).denial
    assert csr_client.name not in lab.hub.peers()


@pytest.mark.full
def test_a_connected_name_gets_no_new_key(lab: Lab, new_fake_peer: Callable[[], FakePeer]) -> None:
    fake_peer = new_fake_peer()
    with fake_peer.attached() as line:
        assert "connected" in CsrClient(fake_peer.name).enrol(lab).denial
        assert fake_peer.csr_client.enrol(lab).address == fake_peer.address
        line.settle()


@pytest.mark.full
@pytest.mark.parametrize(
    ("user", "group"),
    [
        ("system:bootstrap:abcdef", "system:bootstrappers:lab"),
        ("system:node:{}", "system:bootstrappers:lab"),
        ("{}", "system:masters"),
    ],
)
def test_only_a_node_is_enrolled(lab: Lab, csr_client: CsrClient, user: str, group: str) -> None:
    request = csr_client.file(lab, user=user.format(csr_client.name), group=group)
    assert "node" in answer_to(lab, request).denial
    assert csr_client.name not in lab.hub.peers()


@pytest.mark.full
@pytest.mark.parametrize("key", ["", "00" * 31, "zz" * 32, "11" * 33])
def test_a_request_without_a_whole_key_is_denied(lab: Lab, csr_client: CsrClient, key: str) -> None:
    request = csr_client.file(lab, uri=f"nodegraft:wireguard:{key}")
    assert "key" in answer_to(lab, request).denial
    assert csr_client.name not in lab.hub.peers()


@pytest.mark.full
def test_a_revoked_certificate_stays_useless_once_the_name_has_a_new_key(
    lab: Lab, new_fake_peer: Callable[[], FakePeer]
) -> None:
    fake_peer = new_fake_peer()
    with fake_peer.attached() as line:
        lab.hub.run("revoke", fake_peer.name)
        line.wait_until_closed()
    with fake_peer.line() as line:
        assert line.hello()["type"] == "refused"
    assert "revoked" in fake_peer.csr_client.enrol(lab).denial

    lab.hub.run("allow", fake_peer.name)
    assert lab.hub.peers()[fake_peer.name]["state"] == "allowed"
    successor = CsrClient(fake_peer.name)
    with replace(fake_peer, csr_client=successor, answer=successor.enrol(lab)).attached():
        pass
    with fake_peer.line() as line:
        assert line.hello()["type"] == "refused"


@pytest.mark.parametrize(
    "deed",
    [
        "get secrets --namespace=kube-system",
        "create pods --namespace=nodegraft-system",
        "update nodes",
        "get configmaps/kube-root-ca.crt --namespace=nodegraft-system",
        "approve signers.certificates.k8s.io/kubernetes.io/kube-apiserver-client",
        "create clusterrolebindings",
    ],
)
def test_the_manifest_grants_no_more_than_a_hub_needs(lab: Lab, deed: str) -> None:
    account = "--as=system:serviceaccount:nodegraft-system:nodegraft-hub"
    for who in (("--as=hub", f"--as-group={GROUP}"), (account,)):
        ask = ("auth", "can-i", *who)
        assert lab.kubectl(*ask, *deed.split(), check=False).stdout.startswith("no")
        assert lab.kubectl(*ask, "watch", "certificatesigningrequests").stdout == "yes\n"
