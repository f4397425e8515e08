"""No secret reaches a log, an argument list, or a file that others can read."""

import secrets

import pytest

from lab import addresses as at
from lab.host import wait_for
from lab.instance import Lab
from lab.machine import Machine
from lab.nodeconfig import CONFIG_PATH, KEY_PATH, Provider
from support.assertions import edit_config
from support.credential_clients import (
    AWS_PROVIDERS,
    CREDENTIALS_FILE,
    CREDENTIALS_FILE_ON,
    IDENTITY_DIRECTORY,
    ISSUING_CALL,
)
from support.driver import SAVED_CONFIG, init_command
from support.leaks import known_secrets, leaks

ARGUMENT_LOG = "/run/arguments"
TOOLS = "apt-cache apt-get containerd ctr dpkg dpkg-query journalctl modprobe systemctl"
# /usr/local/sbin comes first in the search path. The other binaries show up in the verbose log.
WRAP_TOOLS = f"""
for tool in {TOOLS}; do
    real=$(command -v $tool) || continue
    printf '#!/bin/sh\\necho "$0 $*" >> {ARGUMENT_LOG}\\nexec %s "$@"\\n' $real \\
        > /usr/local/sbin/$tool
    chmod 755 /usr/local/sbin/$tool
done
: > {ARGUMENT_LOG}
"""


def public_texts(machine: Machine, output: str) -> dict[str, str]:
    return {
        "the output": output,
        "the journal": machine.run("journalctl", "--all", "--output=export").stdout,
        "a tool's arguments": machine.read(ARGUMENT_LOG),
        "a process's arguments": machine.sh("ps -eww -o args"),
    }


def modes_of_files_with(machine: Machine, known: dict[str, list[str]]) -> dict[str, str]:
    machine.write("/root/wanted", "".join(f"{v}\n" for values in known.values() for v in values))
    # Files come and go while the node runs, and grep fails for a batch that has no match.
    listing = machine.sh(
        "find /etc /eks-hybrid /opt /run /tmp /var -type f -size -1000k -print0 2> /dev/null"
        " | xargs -0 grep -lsZFf /root/wanted | xargs -0 stat --format='%n %a' || true"
    )
    return dict(line.rsplit(" ", 1) for line in listing.splitlines())


def verbose_init(machine: Machine, *flags: str, exit_code: int) -> str:
    result = machine.run(*init_command("--verbose", *flags), check=False)
    assert result.returncode == exit_code, result.stderr
    return result.stdout + result.stderr


@pytest.mark.parametrize(
    "provider", ["ssm", pytest.param("iam-ra", marks=pytest.mark.preinstalled)]
)
def test_a_join_and_a_working_node_keep_their_secrets(
    lab: Lab, machine: Machine, provider: Provider
) -> None:
    machine.sh(WRAP_TOOLS)
    config = lab.config(machine, provider, session=10, extra=CREDENTIALS_FILE_ON)
    output = verbose_init(machine, "--dry-run", exit_code=0)
    output += verbose_init(machine, "-o", "json", exit_code=0)
    name = lab.aws.instances(config.activation.id)[0].id if config.activation else machine.name
    lab.cluster.run_pod(name, image=at.PRIVATE_IMAGE)
    wait_for("a renewal", lambda: "renewed" in machine.journal("nodegraft"))
    # A plan that replaces the saved configuration must not show what is in it.
    output += verbose_init(machine, "--dry-run", "--zone=elsewhere", "-o", "yaml", exit_code=0)

    locations = public_texts(machine, output)
    assert "systemctl" in locations["a tool's arguments"]
    # A renewal from here on would put secrets into the files that the search does not know.
    machine.run("systemctl", "stop", "nodegraft", "kubelet")
    known = known_secrets(lab, machine, config)
    assert all(known.values())
    assert leaks(locations, known) == []
    modes = modes_of_files_with(machine, known)
    key_file = f"{IDENTITY_DIRECTORY}/ssm-{name}.json" if config.activation else KEY_PATH
    assert {CREDENTIALS_FILE, key_file} <= set(modes)
    assert SAVED_CONFIG not in modes
    assert {path: mode for path, mode in modes.items() if mode != "600"} == {}


@pytest.mark.parametrize("provider", AWS_PROVIDERS)
@pytest.mark.preinstalled
def test_failures_at_each_step_keep_their_secrets(
    lab: Lab, machine: Machine, provider: Provider
) -> None:
    machine.sh(WRAP_TOOLS)
    role = lab.aws.put_role(f"unlisted-{secrets.token_hex(4)}", ["eks:*"])
    config = lab.config(machine, provider, role=role)
    client = machine.source_address

    fault = lab.aws.add_fault(ISSUING_CALL[provider], "drop", client=client, times=None)
    try:
        output = verbose_init(machine, exit_code=1)
    finally:
        lab.aws.remove_fault(fault)
    with machine.traffic.break_name(f"sts.{at.REGION}.amazonaws.com", "untrusted"):
        output += verbose_init(machine, exit_code=1)
    with machine.traffic.break_name(at.API_HOST, "no-route"):
        output += verbose_init(machine, exit_code=1)
    output += verbose_init(machine, exit_code=1)
    assert "access entry" in output

    lab.aws.add_access_entry(at.CLUSTER, role)
    try:
        # This role gets an ECR password, which the registry then turns down.
        lab.aws.put_role(role.rpartition("/")[2], ["eks:*", "ecr:GetAuthorizationToken"])
        output += verbose_init(machine, "--wait-timeout=20s", exit_code=1)
    finally:
        lab.aws.remove_access_entry(at.CLUSTER, role)

    known = known_secrets(lab, machine, config)
    assert all(known.values())
    assert leaks(public_texts(machine, output), known) == []


def test_a_mistake_on_the_line_of_the_activation_code_does_not_quote_it(
    lab: Lab, machine: Machine
) -> None:
    config = lab.config(machine, "ssm")
    assert config.activation
    code = config.activation.code
    typos = [
        f"activationCode: {code} and more",
        f"activationCode: [{code}]",
        f'activationCode: "{code}',
        f"activationCode: {code}: x",
        f"activationCod: {code}",
        f"activationCode {code}",
        f"activationCode:{code}",
        f"activationCodeFile: {code}",
    ]
    for typo in typos:
        machine.write(CONFIG_PATH, config.text, 0o600)
        edit_config(machine, f"activationCode: {code}", typo)
        assert code not in verbose_init(machine, exit_code=1), typo

    swapped = config.text.replace(code, "CODE").replace(config.activation.id, code)
    machine.write(CONFIG_PATH, swapped.replace("CODE", config.activation.id), 0o600)
    assert code not in verbose_init(machine, exit_code=1)
