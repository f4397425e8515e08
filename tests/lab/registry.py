"""Two real registries: an open one, and the storage behind the fake AWS's ECR credentials."""

import json
from pathlib import Path

from lab import addresses as at
from lab.assets import Assets
from lab.host import write
from lab.pki import KeyPair
from lab.process import Daemon, Namespace


def start_registries(directory: Path, cloud: Namespace, assets: Assets, identity: KeyPair) -> None:
    tls = {"certificate": identity.certificate, "key": identity.key}
    listeners: dict[str, dict[str, object]] = {
        "public": {"addr": f"{at.REGISTRY}:443", "tls": tls},
        "ecr": {"addr": at.ECR_STORAGE},
    }
    for name, http in listeners.items():
        start_registry(Daemon(directory / f"{name}.pid"), cloud, assets, name, http)


def start_registry(
    daemon: Daemon, cloud: Namespace, assets: Assets, images: str, http: dict[str, object]
) -> None:
    """`images` is `public` or `ecr`. Its log has a line for each request."""
    storage = {
        "filesystem": {"rootdirectory": assets.images / images},
        # Every lab on the host serves the same directory.
        "maintenance": {"readonly": {"enabled": True}, "uploadpurging": {"enabled": False}},
    }
    config = {"version": "0.1", "log": {"level": "warn"}, "storage": storage, "http": http}
    file = write(daemon.record.with_suffix(".json"), json.dumps(config, default=str))
    daemon.start(*cloud.command(assets.registry_binary, "serve", file))
    cloud.wait_for_listener(daemon, str(http["addr"]))
