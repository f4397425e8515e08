"""What every benchmark shares: a lab of its own, the peers, and the samples."""

import hashlib
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from lab.fleet import Fleet
from lab.instance import Lab
from lab.machine import Machine
from support.aws_tools import NO_METADATA, PEERS, missing

ROUNDS = 5


@dataclass
class Run:
    samples: dict[str, list[float]] = field(default_factory=dict)
    versions: dict[str, dict[str, str]] = field(default_factory=dict)

    def add(self, key: str, value: float) -> None:
        self.samples.setdefault(key, []).append(value)
        print(f"{key}: {value:.4g}", file=sys.stderr, flush=True)

    def identify(self, machine: Machine, binary: str, *arguments: str) -> None:
        """Record what a peer on that machine says its version is."""
        output = machine.run(binary, *arguments, env=NO_METADATA)
        self.versions[binary] = {
            "version": (output.stdout or output.stderr).strip().splitlines()[0],
            "sha256": hashlib.sha256(Path(PEERS or "", binary).read_bytes()).hexdigest(),
        }


def have(*binaries: str) -> bool:
    if lacking := missing(*binaries):
        print(f"PEERS has no {' and no '.join(lacking)}: those results are null", file=sys.stderr)
    return not lacking


def turns[T](contenders: Sequence[T], rounds: int = ROUNDS) -> Iterator[T]:
    """Each of them in every round, and in the opposite order from one round to the next."""
    for number in range(rounds):
        yield from contenders[:: -1 if number % 2 else 1]


@contextmanager
def own_lab(suffix: str = "") -> Iterator[Lab]:
    lab = Lab(f"bench-{os.getpid()}{suffix}")
    try:
        lab.up()
        yield lab
    finally:
        lab.down()


@contextmanager
def machines(lab: Lab) -> Iterator[Fleet]:
    with ExitStack() as cleanup:
        yield Fleet(lab, cleanup)


def milliseconds(machine: Machine, command: str, times: int = 1) -> list[float]:
    """How long a command takes as a whole process, by the machine's own shell."""
    once = f"start=$EPOCHREALTIME; {command} > /dev/null; echo $start $EPOCHREALTIME"
    lines = machine.sh(f"for _ in $(seq {times}); do {once}; done").splitlines()
    return [(float(end) - float(start)) * 1000 for start, end in map(str.split, lines)]


@dataclass(frozen=True)
class Process:
    """A unit's main process."""

    directory: Path

    @classmethod
    def of(cls, machine: Machine, unit: str) -> "Process":
        pid = machine.sh(f"systemctl show --value --property=MainPID {unit}")
        return cls(machine.root / "proc" / pid)

    def megabytes(self, kind: str) -> float:
        """`kind` is a field of status or smaps_rollup, such as VmRSS or Pss."""
        text = "".join((self.directory / name).read_text() for name in ("status", "smaps_rollup"))
        return int(text.split(f"\n{kind}:")[1].split()[0]) / 1024

    def anonymous_megabytes(self) -> float:
        """What the kernel cannot drop and read again, whether it is resident or swapped out."""
        return self.megabytes("RssAnon") + self.megabytes("VmSwap")

    def cpu_milliseconds(self) -> float:
        threads = self.directory.glob("task/*/schedstat")
        return sum(int(each.read_text().split()[0]) for each in threads) / 1e6
