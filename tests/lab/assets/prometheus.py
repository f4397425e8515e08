"""Prometheus and promtool. Debian builds its server without Kubernetes discovery, and conda-forge
has no promtool, so each comes from the other."""

from pathlib import Path

from lab.assets.cache import cached, copy
from lab.assets.debian import extract
from lab.host import CACHE, run

SERVER = CACHE / "env/prometheus/bin/prometheus"
"""It is static. conda-forge has it for amd64 only."""


def build_promtool(out: Path) -> None:
    # Installing the package would start it as a service.
    extract("bookworm", out / "tree", "prometheus")
    copy(out / "tree/usr/bin/promtool", out / "promtool")
    run("rm", "-rf", "--one-file-system", out / "tree")


def promtool() -> Path:
    return cached(build_promtool) / "promtool"
