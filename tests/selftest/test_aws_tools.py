"""The fake accepts AWS's own binaries with the right key, and refuses them with a wrong one."""

import base64
import json
import subprocess
from dataclasses import replace
from typing import Any

import pytest
from cryptography.hazmat.primitives import serialization

from fake_aws import pki
from fake_aws.control import Activation, Call, Certificate, Credentials, KeyFormat, KeyType
from lab.addresses import CLUSTER, REGION
from lab.host import wait_for
from lab.instance import Lab
from lab.machine import Machine
from support import ssmagent
from support.aws_tools import (
    AUTHENTICATOR,
    NO_METADATA,
    SIGNING_HELPER,
    SSM_AGENT,
    SSM_WORKER,
    copy_binaries,
    needs,
)

ENVIRONMENT = NO_METADATA | {"AWS_REGION": REGION}

type Result = subprocess.CompletedProcess[str]


def last_call(lab: Lab, machine: Machine, operation: str) -> Call:
    def calls() -> list[Call]:
        return lab.aws.calls(operation, client=machine.source_address)

    return wait_for(f"a call to {operation}", calls)[-1]


def create_session(lab: Lab, machine: Machine, certificate: Certificate, name: str) -> Result:
    machine.write("/root/leaf.pem", certificate.certificate_pem)
    machine.write("/root/leaf.key", certificate.key_pem, 0o600)
    arns = lab.account.arns
    command = [
        *(SIGNING_HELPER, "credential-process", "--certificate=leaf.pem", "--private-key=leaf.key"),
        f"--trust-anchor-arn={arns.trust_anchor}",
        f"--profile-arn={arns.profile}",
        f"--role-arn={arns.role}",
        f"--role-session-name={name}",
    ]
    if certificate.chain_pem:
        machine.write("/root/chain.pem", certificate.chain_pem)
        command.append("--intermediates=chain.pem")
    return machine.run(*command, env=ENVIRONMENT, check=False)


@needs(SIGNING_HELPER)
@pytest.mark.parametrize(
    ("key_type", "key_format", "intermediates"),
    [("rsa", "pkcs1", 0), ("p256", "sec1", 1), ("p384", "pkcs8", 2)],
)
def test_signing_helper_needs_the_certificates_key(
    lab: Lab, machine: Machine, key_type: KeyType, key_format: KeyFormat, intermediates: int
) -> None:
    copy_binaries(machine, SIGNING_HELPER)
    anchor = lab.account.arns.trust_anchor
    certificate = lab.aws.issue_certificate(
        anchor, "rack-1", key_type=key_type, key_format=key_format, intermediates=intermediates
    )
    accepted = create_session(lab, machine, certificate, "rack-1")
    assert accepted.returncode == 0, accepted.stderr
    assert json.loads(accepted.stdout)["AccessKeyId"].startswith("ASIA")
    assert last_call(lab, machine, "CreateSession").principal.endswith("/rack-1")

    unknown = lab.aws.issue_certificate(anchor, "rack-1", key_type=key_type).key_pem
    refused = create_session(lab, machine, replace(certificate, key_pem=unknown), "rack-1")
    assert refused.returncode != 0
    assert "AccessDeniedException: Invalid signature" in refused.stderr


@needs(SIGNING_HELPER)
def test_signing_helper_needs_a_trusted_certificate_in_its_name(lab: Lab, machine: Machine) -> None:
    copy_binaries(machine, SIGNING_HELPER)
    certificate = lab.aws.issue_certificate(lab.account.arns.trust_anchor, "rack-1")
    assert "Unable to assume role" in create_session(lab, machine, certificate, "rack-2").stderr
    lab.aws.revoke_certificate(certificate.serial)
    assert "Certificate revoked" in create_session(lab, machine, certificate, "rack-1").stderr
    foreign = lab.aws.issue_certificate(lab.aws.create_trust_anchor(), "rack-1")
    assert "Untrusted signing" in create_session(lab, machine, foreign, "rack-1").stderr


def make_token(machine: Machine, keys: Credentials) -> str:
    command = (AUTHENTICATOR, "token", f"--cluster-id={CLUSTER}", "--token-only")
    return machine.run(*command, env=ENVIRONMENT | keys.environment()).stdout.strip()


def verify_token(machine: Machine, token: str) -> Result:
    command = (AUTHENTICATOR, "verify", f"--cluster-id={CLUSTER}", f"--token={token}", "-ojson")
    return machine.run(*command, env=ENVIRONMENT, check=False)


def api_server_verdict(lab: Lab, token: str) -> Any:
    kind = {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview"}
    review = json.dumps({**kind, "spec": {"token": token}})
    return json.loads(lab.kubectl("create", "-f-", "-ojson", stdin=review).stdout)["status"]


@needs(AUTHENTICATOR)
def test_authenticator_and_webhook_agree_on_tokens(lab: Lab, machine: Machine) -> None:
    copy_binaries(machine, AUTHENTICATOR)
    keys = lab.aws.role_credentials(lab.account.arns.role, "rack-1")

    token = make_token(machine, keys)
    verified = verify_token(machine, token)
    assert verified.returncode == 0, verified.stderr
    identity = json.loads(verified.stdout)
    assert (identity["CanonicalARN"], identity["SessionName"]) == (lab.account.arns.role, "rack-1")
    assert api_server_verdict(lab, token)["user"]["username"] == "system:node:rack-1"

    forged = make_token(machine, replace(keys, secret_access_key="wrong"))
    assert "SignatureDoesNotMatch" in verify_token(machine, forged).stderr
    assert not api_server_verdict(lab, forged).get("authenticated")


def register(machine: Machine, activation: Activation) -> Result:
    ssmagent.configure(machine)
    return ssmagent.register(machine, activation)


def registered(lab: Lab, machine: Machine, session_seconds: float = 3600) -> str:
    activation = lab.aws.create_activation(lab.account.arns.role, session_seconds=session_seconds)
    result = register(machine, activation)
    assert result.returncode == 0, result.stdout
    [instance] = lab.aws.instances(activation.id)
    assert ssmagent.registered_as(machine) == instance.id
    return instance.id


def start_ssm_agent(machine: Machine) -> None:
    variables = [f"--setenv={name}={value}" for name, value in ENVIRONMENT.items()]
    machine.run("systemd-run", "--unit=ssm", "--uid=root", *variables, f"/usr/bin/{SSM_AGENT}")


@needs(SSM_AGENT)
def test_ssm_agent_needs_a_good_activation(lab: Lab, machine: Machine) -> None:
    copy_binaries(machine, SSM_AGENT)
    role = lab.account.arns.role
    for activation, code in (
        (replace(lab.aws.create_activation(role), code="x" * 20), "InvalidActivation"),
        (replace(lab.aws.create_activation(role), region="us-east-1"), "InvalidActivation"),
        (lab.aws.create_activation(role, expires_in=-1), "ActivationExpired"),
        (lab.aws.create_activation(role, limit=0), "RegistrationLimitExceeded"),
    ):
        result = register(machine, activation)
        assert result.returncode != 0
        assert code in result.stdout


@needs(SSM_AGENT)
def test_ssm_agent_gets_credentials_and_rotates_its_key(lab: Lab, machine: Machine) -> None:
    copy_binaries(machine, SSM_AGENT)
    instance = registered(lab, machine, session_seconds=10)
    first_key = lab.aws.instance(instance).public_key
    lab.aws.request_key_rotation(instance)
    start_ssm_agent(machine)

    upload = last_call(lab, machine, "UpdateManagedInstancePublicKey")
    assert (upload.status, upload.principal) == (200, instance)
    assert lab.aws.instance(instance).public_key != first_key

    def renewals() -> list[Call]:
        operation = "RequestManagedInstanceRoleToken"
        return lab.aws.calls(operation, client=machine.source_address, since=upload.time)

    assert wait_for("a token under the new key", renewals)[0].status == 200
    assert ssmagent.shared_key(machine).startswith("ASIA")


@needs(SSM_AGENT)
def test_ssm_agent_is_refused_with_another_key(lab: Lab, machine: Machine) -> None:
    copy_binaries(machine, SSM_AGENT)
    registered(lab, machine)
    unknown = pki.generate_key("rsa").private_bytes(
        serialization.Encoding.DER,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )
    vault = json.loads(machine.read(ssmagent.VAULT))
    vault["privateKey"] = base64.b64encode(unknown).decode()
    machine.write(ssmagent.VAULT, json.dumps(vault), 0o600)
    start_ssm_agent(machine)

    refusal = last_call(lab, machine, "RequestManagedInstanceRoleToken")
    assert refusal.error == "AccessDeniedException"
    wait_for("the agent to log it", lambda: refusal.error in machine.journal("ssm"))
    assert not machine.exists(ssmagent.CREDENTIALS)


@needs(SSM_AGENT, SSM_WORKER)
def test_ssm_agent_sends_heartbeats(lab: Lab, machine: Machine) -> None:
    copy_binaries(machine, SSM_AGENT, SSM_WORKER)
    instance = registered(lab, machine)
    start_ssm_agent(machine)
    wait_for("a full heartbeat", lambda: "PlatformType" in lab.aws.instance(instance).information)
    assert lab.aws.instance(instance).information["IPAddress"] == machine.address
    beats = lab.aws.calls("UpdateInstanceInformation", client=machine.source_address)
    assert {beat.status for beat in beats} == {200}
