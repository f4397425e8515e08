"""AWS's own binaries. `PEERS` names the folder that holds them. They run in lab machines only."""

import os
from pathlib import Path

import pytest

from lab.machine import Machine

PEERS = os.environ.get("PEERS")
NODEADM = "nodeadm"
SIGNING_HELPER = "aws_signing_helper"
AUTHENTICATOR = "aws-iam-authenticator"
SSM_AGENT = "amazon-ssm-agent"
SSM_WORKER = "ssm-agent-worker"

NO_METADATA = {"AWS_EC2_METADATA_DISABLED": "true"}
"""Without it, each of them asks EC2's metadata service for whatever it lacks."""


def missing(*binaries: str) -> list[str]:
    return [name for name in binaries if not (PEERS and Path(PEERS, name).is_file())]


def needs(*binaries: str) -> pytest.MarkDecorator:
    lacking = missing(*binaries)
    reason = f"PEERS does not name a folder with {' and '.join(lacking)}"
    return pytest.mark.skipif(bool(lacking), reason=reason)


def copy_binaries(machine: Machine, *binaries: str, folder: str = "/usr/bin") -> None:
    for name in binaries:
        machine.write(f"{folder}/{name}", Path(PEERS or "", name).read_bytes(), 0o755)


def keep_from_metadata(machine: Machine, unit: str) -> None:
    settings = "".join(f"Environment={name}={value}\n" for name, value in NO_METADATA.items())
    machine.write(f"/etc/systemd/system/{unit}.service.d/lab.conf", f"[Service]\n{settings}")
