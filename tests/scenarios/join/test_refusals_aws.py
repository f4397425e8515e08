"""An identity or a cluster that cannot work is refused before the machine is changed."""

import re
import secrets
from dataclasses import replace

import pytest
from cryptography.hazmat.primitives import serialization

from lab import addresses as at
from lab.instance import Lab
from lab.machine import Machine
from lab.nodeconfig import CERTIFICATE_PATH, KEY_PATH, Provider
from support.assertions import diagnosis_of, edit_config, fix_of, harmless_refusal
from support.credential_clients import AWS_PROVIDERS
from support.driver import init

DAY = 86400


def test_an_expired_activation(lab: Lab, unjoined: Machine) -> None:
    activation = lab.aws.create_activation(lab.account.arns.role, expires_in=-60)
    lab.config(unjoined, "ssm", activation=activation)
    message = harmless_refusal(unjoined)
    assert activation.id in message
    assert "has expired" in diagnosis_of(message)
    assert "create-activation" in fix_of(message)
    assert "--iam-role NODE_ROLE --tags Key=EKSClusterARN," in fix_of(message)


def test_a_used_up_activation(lab: Lab, unjoined: Machine) -> None:
    lab.config(
        unjoined, "ssm", activation=lab.aws.create_activation(lab.account.arns.role, limit=0)
    )
    message = harmless_refusal(unjoined)
    assert "registration limit" in diagnosis_of(message)
    assert "create-activation" in fix_of(message)


def test_an_activation_of_another_region(lab: Lab, unjoined: Machine) -> None:
    activation = lab.aws.create_activation(lab.account.arns.role, region="us-east-1")
    lab.config(unjoined, "ssm", activation=activation)
    message = harmless_refusal(unjoined)
    assert f"region {at.REGION}" in diagnosis_of(message)
    assert f"--region {at.REGION}" in fix_of(message)
    assert lab.aws.activation(activation.id).registrations == 0


def test_an_expired_certificate(lab: Lab, unjoined: Machine) -> None:
    certificate = lab.aws.issue_certificate(
        lab.account.arns.trust_anchor, unjoined.name, valid_from=-9 * DAY, valid_until=-DAY
    )
    lab.config(unjoined, "iam-ra", certificate=certificate)
    message = harmless_refusal(unjoined)
    assert CERTIFICATE_PATH in message
    assert re.search(r"expired at \d{4}-\d\d-\d\d", message)
    assert "new certificate" in fix_of(message)


def test_a_key_that_does_not_match_the_certificate(lab: Lab, unjoined: Machine) -> None:
    anchor = lab.account.arns.trust_anchor
    certificate, other = (lab.aws.issue_certificate(anchor, unjoined.name) for _ in range(2))
    lab.config(unjoined, "iam-ra", certificate=replace(certificate, key_pem=other.key_pem))
    message = harmless_refusal(unjoined)
    assert KEY_PATH in message
    assert "does not match the certificate" in diagnosis_of(message)


@pytest.mark.parametrize("layout", ["PKCS8", "TraditionalOpenSSL"])
def test_an_encrypted_key(lab: Lab, unjoined: Machine, layout: str) -> None:
    certificate = lab.aws.issue_certificate(lab.account.arns.trust_anchor, unjoined.name)
    locked = serialization.load_pem_private_key(certificate.key_pem.encode(), None).private_bytes(
        serialization.Encoding.PEM,
        getattr(serialization.PrivateFormat, layout),
        serialization.BestAvailableEncryption(b"passphrase"),
    )
    lab.config(unjoined, "iam-ra", certificate=replace(certificate, key_pem=locked.decode()))
    message = harmless_refusal(unjoined)
    assert KEY_PATH in message
    assert "encrypted" in diagnosis_of(message)


def test_a_name_that_differs_from_the_common_name(lab: Lab, unjoined: Machine) -> None:
    certificate = lab.aws.issue_certificate(lab.account.arns.trust_anchor, "someone-else")
    lab.config(unjoined, "iam-ra", certificate=certificate)
    message = harmless_refusal(unjoined)
    for word in (unjoined.name, "someone-else", "CN"):
        assert word in diagnosis_of(message)
    assert "nodeName" in fix_of(message)


def test_a_revoked_certificate(lab: Lab, unjoined: Machine) -> None:
    certificate = lab.config(unjoined, "iam-ra").certificate
    assert certificate
    lab.aws.revoke_certificate(certificate.serial)
    message = harmless_refusal(unjoined)
    assert "revoked" in diagnosis_of(message)
    assert "new certificate" in fix_of(message)


def test_a_certificate_from_another_ca(lab: Lab, unjoined: Machine) -> None:
    certificate = lab.aws.issue_certificate(lab.aws.create_trust_anchor(), unjoined.name)
    lab.config(unjoined, "iam-ra", certificate=certificate)
    message = harmless_refusal(unjoined)
    assert "untrusted" in diagnosis_of(message).lower()
    assert "trust anchor" in fix_of(message)


def test_a_certificate_without_its_intermediate(lab: Lab, unjoined: Machine) -> None:
    whole = lab.aws.issue_certificate(lab.account.arns.trust_anchor, unjoined.name, intermediates=1)
    lab.config(unjoined, "iam-ra", certificate=replace(whole, chain_pem=""))
    assert "intermediates" in fix_of(harmless_refusal(unjoined))


def test_a_profile_that_accepts_no_session_name(lab: Lab, unjoined: Machine) -> None:
    arns = lab.account.arns
    profile = lab.aws.create_profile([arns.role], accept_session_name=False)
    lab.config(unjoined, "iam-ra")
    edit_config(unjoined, arns.profile, profile)
    fix = fix_of(harmless_refusal(unjoined))
    assert "--accept-role-session-name" in fix
    assert profile.rpartition("/")[2] in fix


@pytest.mark.parametrize("provider", AWS_PROVIDERS)
@pytest.mark.parametrize("direction", ["ahead", "behind"])
@pytest.mark.parametrize("minutes", [7, 90])
def test_a_skewed_clock(
    lab: Lab, unjoined: Machine, provider: Provider, direction: str, minutes: int
) -> None:
    lab.config(unjoined, provider)
    # A machine that is behind sees AWS's clock ahead.
    lab.aws.set_clock_skew(
        unjoined.source_address, minutes * (60 if direction == "behind" else -60)
    )
    try:
        message = harmless_refusal(unjoined)
    finally:
        lab.aws.set_clock_skew(unjoined.source_address, 0)
    assert "clock" in diagnosis_of(message)
    assert re.search(rf"\b{minutes} minutes.* {direction}", message)
    assert "NTP" in fix_of(message)


@pytest.mark.parametrize("provider", AWS_PROVIDERS)
def test_an_unknown_cluster(lab: Lab, unjoined: Machine, provider: Provider) -> None:
    lab.config(unjoined, provider)
    edit_config(unjoined, f"name: {at.CLUSTER}\n", "name: nowhere\n")
    message = harmless_refusal(unjoined)
    for word in ("cluster nowhere", at.REGION):
        assert word in diagnosis_of(message)
    assert "spec.cluster.name" in fix_of(message)


def test_a_cluster_without_remote_networks(lab: Lab, unjoined: Machine) -> None:
    name = f"cloud-only-{secrets.token_hex(4)}"
    ca = lab.cluster.ca.certificate.read_text()
    lab.aws.put_cluster(name, endpoint=at.API_ENDPOINT, ca_pem=ca, version="1.34")
    lab.config(unjoined, "iam-ra")
    edit_config(unjoined, f"name: {at.CLUSTER}\n", f"name: {name}\n")
    message = harmless_refusal(unjoined)
    assert "no remote node networks" in diagnosis_of(message)
    assert "--remote-network-config" in fix_of(message)


def test_a_role_that_may_not_describe_the_cluster(lab: Lab, unjoined: Machine) -> None:
    lab.config(unjoined, "iam-ra", role=lab.aws.put_role(f"narrow-{secrets.token_hex(4)}", []))
    assert "eks:DescribeCluster" in fix_of(harmless_refusal(unjoined))


@pytest.mark.parametrize("provider", ["ssm", pytest.param("iam-ra", marks=pytest.mark.full)])
@pytest.mark.preinstalled
def test_no_access_entry_until_the_printed_fix_is_applied(
    lab: Lab, machine: Machine, provider: Provider
) -> None:
    role = lab.aws.put_role(f"unlisted-{secrets.token_hex(4)}")
    activation = lab.config(machine, provider, role=role).activation
    message = harmless_refusal(machine)
    assert "no access entry" in diagnosis_of(message)
    for words in ("create-access-entry", f"--cluster-name {at.CLUSTER}", "--type HYBRID_LINUX"):
        assert words in fix_of(message)
    assert f"--principal-arn {role}" in fix_of(message)

    lab.aws.add_access_entry(at.CLUSTER, role)
    try:
        assert init(machine)["status"] == "Ready"
    finally:
        lab.aws.remove_access_entry(at.CLUSTER, role)
    if activation:
        assert lab.aws.activation(activation.id).registrations == 1
