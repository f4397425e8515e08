"""OpenTofu and the checkout's modules, on a lab machine."""

import hashlib
import shutil
from pathlib import Path

from lab.host import CACHE, TESTS
from lab.machine import USER, Machine
from lab.product import product_binary
from support.cloud_init import URL

HOME = f"/home/{USER}"
MODULES = "./checkout/packaging/terraform"


def binary() -> dict[str, str]:
    return {"url": URL, "sha256": hashlib.sha256(product_binary().read_bytes()).hexdigest()}


def bring(machine: Machine, source: Path, target: str) -> None:
    copy = shutil.copytree if source.is_dir() else shutil.copy
    copy(source, machine.root / target.lstrip("/"))


def equip(machine: Machine) -> Machine:
    bring(machine, CACHE / "env/opentofu/bin/tofu", "/usr/local/bin/tofu")
    for part in ("packaging", "cloud-init", "systemd"):
        bring(machine, TESTS.parent / part, f"{HOME}/checkout/{part}")
    machine.run("chown", "-R", USER, HOME)
    return machine


def tofu(machine: Machine, *arguments: str) -> str:
    return machine.run("tofu", *arguments, "-no-color", user=USER).stdout
