"""Directories that are built once and shared by every lab on the host."""

import hashlib
import inspect
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from lab.host import CACHE, locked, run


def cached(build: Callable[..., None], *inputs: Path) -> Path:
    """Call `build(directory, *inputs)`, unless its module and its inputs are as they last were."""
    name = build.__name__.removeprefix("build_").replace("_", "-")
    source = Path(inspect.getfile(build)).read_bytes()
    key = hashlib.sha256(source + repr([str(each) for each in inputs]).encode()).hexdigest()
    directory = CACHE / "built" / f"{name}-{key[:12]}"
    with locked(directory.with_name(f".{name}.lock")):
        if not directory.exists():
            print(f"lab: building {name}", file=sys.stderr)
            draft = directory.with_name(f".{name}.draft")
            run("rm", "-rf", "--one-file-system", draft)
            draft.mkdir()
            build(draft, *inputs)
            draft.rename(directory)
    return directory


def copy(source: Path, destination: Path) -> Path:
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, destination)
    return destination


def sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
