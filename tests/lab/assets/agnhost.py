"""The image that cyclonus runs in its pods, with a stand-in for Kubernetes' `agnhost`."""

import shutil
from dataclasses import replace
from pathlib import Path

from lab.assets import Assets
from lab.assets.cache import cached, sha256
from lab.assets.images import Repository
from lab.host import ARCH, TESTS, run

SOURCE = TESTS / "test-support/examples/agnhost.rs"
RUSTC = ("rustc", "--edition=2024", "-O", "-Cstrip=symbols", "-Ctarget-feature=+crt-static")


def build_agnhost(out: Path, images: Path, _digest: Path) -> None:
    run("cp", "--archive", "--link", *images.iterdir(), out)
    tree = out / "tree"
    tree.mkdir()
    run(*RUSTC, "-o", tree / "agnhost", SOURCE)
    Repository(out / "public", "e2e-test-images/agnhost").publish("2.43", {ARCH: tree})
    shutil.rmtree(tree)


def with_agnhost(assets: Assets) -> Assets:
    return replace(assets, images=cached(build_agnhost, assets.images, Path(sha256(SOURCE))))
