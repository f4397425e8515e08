"""The official SSM agent on a lab machine, as its operator would install and register it."""

import configparser
import json
import subprocess

from fake_aws.control import Activation
from lab.host import ARCH
from lab.machine import Machine
from support.aws_tools import NO_METADATA, SSM_AGENT, SSM_WORKER, copy_binaries, keep_from_metadata

BINARIES = (SSM_AGENT, SSM_WORKER)
DATA = "/var/lib/amazon/ssm"
REGISTRATION = f"{DATA}/registration"
RUNTIME_CONFIG = f"{DATA}/runtimeconfig/identity_config.json"
VAULT = f"{DATA}/Vault/Store/RegistrationKey"
SETTINGS = "/etc/amazon/ssm/amazon-ssm-agent.json"
CREDENTIALS = "/root/.aws/credentials"

CONTROL = f"""\
Package: {SSM_AGENT}
Version: 3.3.0.0-1
Architecture: {ARCH}
Maintainer: The nodegraft lab <lab@lab.test>
Description: The agent and its worker
"""
PRERM = f"#!/bin/sh\nsystemctl disable --now {SSM_AGENT}\n"
# As with AWS's unit, a stop leaves the worker to the agent, and a restart comes late.
UNIT = f"""\
[Service]
ExecStart=/usr/bin/{SSM_AGENT}
KillMode=process
Restart=always
RestartSec=90

[Install]
WantedBy=multi-user.target
"""


def configure(machine: Machine, **sections: object) -> None:
    # Left to its defaults, the agent would also look for an identity in EC2 metadata.
    settings = {"Identity": {"ConsumptionOrder": ["OnPrem"]}, **sections}
    machine.write(SETTINGS, json.dumps(settings), 0o600)


def install(machine: Machine, **sections: object) -> None:
    """As a package, with these sections in its settings. The unit is left off."""
    tree = "/var/tmp/package"
    copy_binaries(machine, *BINARIES, folder=f"{tree}/usr/bin")
    machine.write(f"{tree}/lib/systemd/system/{SSM_AGENT}.service", UNIT)
    machine.write(f"{tree}/DEBIAN/control", CONTROL)
    machine.write(f"{tree}/DEBIAN/prerm", PRERM, 0o755)
    configure(machine, **sections)
    keep_from_metadata(machine, SSM_AGENT)
    machine.sh(
        f"dpkg-deb -Znone --build {tree}; dpkg --force-unsafe-io --install {tree}.deb;"
        f" rm -r {tree} {tree}.deb; systemctl daemon-reload"
    )


def register(machine: Machine, activation: Activation) -> subprocess.CompletedProcess[str]:
    command = [SSM_AGENT, "-register", "-y", f"-region={activation.region}"]
    command += [f"-id={activation.id}", f"-code={activation.code}"]
    return machine.run(*command, env=NO_METADATA, check=False)


def registered_as(machine: Machine) -> str:
    return str(json.loads(machine.read(REGISTRATION))["ManagedInstanceID"])


def holds_a_key(machine: Machine) -> bool:
    return machine.exists(VAULT) and bool(json.loads(machine.read(VAULT))["privateKey"])


def unit_state(machine: Machine) -> tuple[str, str]:
    """Such as `enabled` and `active`."""
    show = f"systemctl show --value {SSM_AGENT} --property"
    return machine.sh(f"{show}=UnitFileState"), machine.sh(f"{show}=ActiveState")


def shared_key(machine: Machine, path: str = CREDENTIALS, profile: str = "default") -> str:
    """The ID of the access key that the agent shares now."""
    saved = configparser.ConfigParser()
    saved.read_string(machine.read(path))
    return saved[profile]["aws_access_key_id"]
