"""`AWS_ENDPOINT_URL` and its forms for one service send a command's calls elsewhere."""

import pytest

from fake_aws.names import ENDPOINT_DOMAIN, service_host
from lab.instance import Lab
from lab.machine import Machine
from lab.nodeconfig import Provider
from support.assertions import assert_unchanged, diagnosis_of
from support.driver import init_command, keep_service_idle, refusal

GENERAL = "AWS_ENDPOINT_URL"
SERVICES = {
    "RegisterManagedInstance": "ssm",
    "RequestManagedInstanceRoleToken": "ssm",
    "CreateSession": "rolesanywhere",
    "GetCallerIdentity": "sts",
    "DescribeCluster": "eks",
    "ListAccessEntries": "eks",
    "GetAuthorizationToken": "ecr",
}


@pytest.mark.parametrize(
    ("provider", "own", "general"),
    [
        pytest.param("ssm", ("ssm", "eks"), True, id="own-before-general"),
        pytest.param(
            "iam-ra", ("rolesanywhere", "sts", "ecr"), False, id="own-only", marks=pytest.mark.full
        ),
    ],
)
@pytest.mark.preinstalled
def test_a_join_calls_each_service_where_it_is_told_to(
    lab: Lab, machine: Machine, provider: Provider, own: tuple[str, ...], general: bool
) -> None:
    variables = {f"{GENERAL}_{each.upper()}": f"https://{each}.{ENDPOINT_DOMAIN}" for each in own}
    if general:
        variables[GENERAL] = f"https://all.{ENDPOINT_DOMAIN}/"
    lab.config(machine, provider)
    keep_service_idle(machine)

    assert "Ready" in machine.run(*init_command(), env=variables).stdout

    def host_of(service: str) -> str:
        if service in own:
            return f"{service}.{ENDPOINT_DOMAIN}"
        return f"all.{ENDPOINT_DOMAIN}" if general else service_host(service)

    calls = lab.aws.calls(client=machine.source_address)
    seen = {(SERVICES[each.operation], each.host) for each in calls if each.operation in SERVICES}
    used = ("ssm" if provider == "ssm" else "rolesanywhere", "sts", "eks", "ecr")
    assert seen == {(service, host_of(service)) for service in used}


@pytest.mark.parametrize("variable", [GENERAL, f"{GENERAL}_EKS", f"{GENERAL}_ROLESANYWHERE"])
def test_an_endpoint_without_tls_is_refused_by_name(
    lab: Lab, unjoined: Machine, variable: str
) -> None:
    config = lab.config(unjoined, "iam-ra")
    with assert_unchanged(unjoined):
        plain = {variable: f"http://all.{ENDPOINT_DOMAIN}"}
        message = refusal(unjoined, "init", "-c", config.path, env=plain)
    assert variable in diagnosis_of(message)
    assert "https" in message
