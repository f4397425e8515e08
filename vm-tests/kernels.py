"""A kernel for Debian 13 that is newer than the one in its image."""

from pathlib import Path

from lab.assets.cache import cached, copy
from lab.assets.debian import mmdebstrap
from lab.host import run

SUITE = "trixie"
ADD_BACKPORTS = f"""sed -i '1{{p;s/ {SUITE} / {SUITE}-backports /}}' "$1/etc/apt/sources.list" """


def build_vm_kernel(out: Path) -> None:
    work = out / "work"
    (work / "debs/partial").mkdir(parents=True)
    mmdebstrap(
        SUITE,
        work / "tree",
        "--variant=extract",
        "--include=base-files",
        f"--setup-hook={ADD_BACKPORTS}",
        "--extract-hook=APT_CONFIG=$MMDEBSTRAP_APT_CONFIG apt-get install --yes --download-only"
        f" -o Dir::Cache::archives={work}/debs linux-image-cloud-amd64 -t {SUITE}-backports",
    )
    # The image has all else that they depend on.
    for package in work.glob("debs/linux-*.deb"):
        copy(package, out / package.name)
    run("rm", "-rf", "--one-file-system", work)


def newer_kernel() -> list[Path]:
    """Its packages, from Debian's backports."""
    return sorted(cached(build_vm_kernel).glob("*.deb"))
