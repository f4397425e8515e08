"""The binary that runs a command inside a machine."""

import functools
import struct
import tempfile
from pathlib import Path

from lab.assets.cache import cached, sha256
from lab.container import kernel
from lab.host import TESTS, run, write

SOURCE = TESTS / "lab/container/enter.c"


def confinement_header() -> str:
    with tempfile.TemporaryFile() as exported:
        kernel.export_seccomp_filter(exported.fileno())
        exported.seek(0)
        instructions = struct.iter_unpack("HBBI", exported.read())
    rows = ", ".join(f"{{{', '.join(map(str, each))}}}" for each in instructions)
    capabilities = ", ".join(map(str, kernel.DROPPED_CAPABILITIES.values()))
    return (
        f"static const struct sock_filter SECCOMP_FILTER[] = {{{rows}}};\n"
        f"static const unsigned long DROPPED_CAPABILITIES[] = {{{capabilities}}};\n"
    )


def build_enter(out: Path, *_digests: Path) -> None:
    write(out / "confinement.h", confinement_header())
    run("gcc", "-O2", "-Wall", "-static", f"-I{out}", "-o", out / "enter", SOURCE)


@functools.cache
def enter_binary() -> Path:
    digests = (Path(sha256(each)) for each in (SOURCE, Path(kernel.__file__)))
    return cached(build_enter, *digests) / "enter"
