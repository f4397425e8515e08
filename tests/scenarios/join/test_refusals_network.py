"""A failure on the way to a server is named by its layer, and one that may pass is retried."""

import re

import pytest

from fake_aws.control import FaultMode
from lab import addresses as at
from lab.instance import Lab
from lab.machine import Machine
from lab.nodeconfig import CONFIG_PATH, Provider
from lab.traffic import NameFault
from support.assertions import diagnosis_of, harmless_refusal
from support.credential_clients import AWS_PROVIDERS, ISSUING_CALL
from support.driver import init, keep_service_idle, refusal

SYMPTOMS: dict[NameFault, str] = {
    "nxdomain": r"\bDNS\b",
    "untrusted": r"\bTLS\b",
    "no-route": r"no route",
    "refuse": r"connection was refused",
    "drop": r"timed out",
}
# nodegraft reaches these through four different clients.
HOSTS = {
    "ssm": f"ssm.{at.REGION}.amazonaws.com",
    "sts": f"sts.{at.REGION}.amazonaws.com",
    "api-server": at.API_HOST,
    "artifacts": at.ASSETS_HOST,
}


def assert_told_apart(machine: Machine, host: str, how: NameFault) -> None:
    with machine.traffic.break_name(host, how):
        diagnosis = diagnosis_of(harmless_refusal(machine))
    assert host in diagnosis
    named = [fault for fault, symptom in SYMPTOMS.items() if re.search(symptom, diagnosis)]
    assert named == [how], diagnosis


@pytest.mark.parametrize("server", HOSTS)
@pytest.mark.parametrize("how", ["nxdomain", "untrusted", "no-route"])
def test_dns_tls_and_routing_failures_are_told_apart(
    lab: Lab, unjoined: Machine, server: str, how: NameFault
) -> None:
    lab.config(unjoined, "ssm" if server == "ssm" else "iam-ra")
    assert_told_apart(unjoined, HOSTS[server], how)


@pytest.mark.parametrize("how", ["refuse", "drop"])
def test_a_firewall_in_front_of_the_api_server(lab: Lab, unjoined: Machine, how: NameFault) -> None:
    lab.config(unjoined, "iam-ra")
    assert_told_apart(unjoined, at.API_HOST, how)


def test_an_aws_service_that_keeps_failing(lab: Lab, unjoined: Machine) -> None:
    lab.config(unjoined, "iam-ra")
    fault = lab.aws.add_fault("DescribeCluster", "fail", client=unjoined.source_address, times=None)
    try:
        diagnosis = diagnosis_of(harmless_refusal(unjoined))
    finally:
        lab.aws.remove_fault(fault)
    assert "DescribeCluster" in diagnosis
    assert "ServerException" in diagnosis


def test_throttling_is_outlasted_where_other_failures_are_not(lab: Lab, unjoined: Machine) -> None:
    lab.config(unjoined, "iam-ra")
    fault = lab.aws.add_fault("CreateSession", "throttle", client=unjoined.source_address, times=4)
    assert init(unjoined, "--dry-run")["changes"]
    lab.aws.wait_for_fault(fault, hits=4, timeout=0)


@pytest.mark.parametrize("provider", AWS_PROVIDERS)
@pytest.mark.preinstalled
def test_throttling_and_server_errors_are_retried(
    lab: Lab, machine: Machine, provider: Provider
) -> None:
    activation = lab.config(machine, provider).activation
    operations = [ISSUING_CALL[provider], "GetCallerIdentity", "DescribeCluster"]
    operations += ["GetAuthorizationToken", *(["RegisterManagedInstance"] if activation else [])]
    modes: tuple[FaultMode, ...] = ("throttle", "fail")
    faults = [
        lab.aws.add_fault(operation, mode, client=machine.source_address)
        for operation in operations
        for mode in modes
    ]
    try:
        assert init(machine)["status"] == "Ready"
        for fault in faults:
            lab.aws.wait_for_fault(fault, timeout=0)
    finally:
        for fault in faults:
            lab.aws.remove_fault(fault)
    if activation:
        assert lab.aws.activation(activation.id).registrations == 1


@pytest.mark.full
def test_a_bad_checksum_until_the_server_is_put_right(lab: Lab, machine: Machine) -> None:
    activation = lab.config(machine, "ssm").activation
    assert activation
    keep_service_idle(machine)
    with machine.traffic.corrupt("kubelet.gz", offset=1_000_000):
        diagnosis = diagnosis_of(refusal(machine, "init", "-c", CONFIG_PATH))
    assert "kubelet" in diagnosis
    assert "checksum" in diagnosis
    assert len(set(re.findall(r"\b[0-9a-f]{64}\b", diagnosis))) == 2
    assert machine.sh("find /usr/bin -name '*kubelet*'") == ""

    assert init(machine)["status"] == "Ready"
    assert lab.aws.activation(activation.id).registrations == 1
