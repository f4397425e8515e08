"""`make bench`. Arguments name the parts to run; the keys of the others are null."""

import json
import os
import sys
from typing import Any

from bench import (
    autonomy,
    chart,
    controller,
    hard_nat,
    hub,
    idle,
    join,
    lossy,
    policy,
    report,
    tunnel,
)
from bench.harness import Run, own_lab
from lab import host
from lab.host import TESTS, LabError

PARTS = {
    "join": join.measure,
    "tunnel": tunnel.measure,
    "lossy": lossy.measure,
    "hard-nat": hard_nat.measure,
    "idle": idle.measure,
    "hub": hub.measure,
    "hub-large": hub.measure_large,
    "policy": policy.measure,
    "controller": controller.measure,
    "autonomy": autonomy.measure,
    "autonomy-idle": autonomy.measure_at_rest,
}
CHECKOUT = TESTS.parent


def git(*arguments: str) -> str:
    return host.run("git", "-c", f"safe.directory={CHECKOUT}", *arguments, cwd=CHECKOUT).strip()


def main(names: list[str]) -> None:
    if unknown := set(names) - PARTS.keys():
        raise LabError(f"there is no part {min(unknown)!r}: choose among {', '.join(PARTS)}")
    origin = {
        "commit": git("rev-parse", "HEAD"),
        "uncommitted_changes": bool(git("--no-optional-locks", "status", "--porcelain")),
        "cores": os.cpu_count(),
    }
    run = Run()
    for name in names or PARTS:
        with own_lab() as lab:
            PARTS[name](run, lab)
    found: dict[str, Any] = origin | {"versions": run.versions} | report.results(run.samples)
    host.write(CHECKOUT / "target/bench.json", json.dumps(found, indent=2) + "\n")
    host.write(CHECKOUT / "target/bench.svg", chart.draw(found["spread"]))
    print(report.table(found))


try:
    main(sys.argv[1:])
except LabError as error:
    sys.exit(f"bench: {error}")
