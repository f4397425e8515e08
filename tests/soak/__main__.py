"""`make soak`. The arguments are the minutes and, to replay a run, its seed."""

import argparse
import os
import random
import sys
import time
from contextlib import ExitStack

from lab.fleet import Fleet
from lab.host import LabError
from lab.instance import Lab
from soak import faults, forbidden, verdict
from soak.fleet import join_fleet
from soak.traffic import steady_traffic
from soak.usage import Usage


def soak(lab: Lab, cleanup: ExitStack, minutes: float, seed: int) -> list[str]:
    """Returns what is wrong at the end."""
    lab.up()
    cleanup.callback(lab.down)
    with forbidden.workers_only(lab):
        nodes = join_fleet(Fleet(lab, cleanup))
        usage = Usage(lab, nodes)
        connections = forbidden.all_of(nodes)
        began = time.monotonic()
        with steady_traffic(nodes) as traffic, forbidden.steady_tries(connections):
            for fault in faults.series(seed, minutes * 60, len(nodes)):
                time.sleep(max(0, began + fault.at - time.monotonic()))
                elapsed = time.monotonic() - began
                print(f"{time.strftime('%X')} {elapsed:5.0f} s  {fault}", flush=True)
                fault.inject(lab, nodes)
                usage.sample()
            wrong = verdict.of(nodes) or verdict.of_rollout(nodes)
            print(traffic, *connections, usage, sep="\n", flush=True)
    wrong += [str(each) for each in connections if each.breaches or not each.tries]
    if not wrong:
        forbidden.wait_until_all_get_through(connections)
    return wrong + traffic.wrong() + usage.wrong()


def main() -> None:
    parser = argparse.ArgumentParser("make soak")
    parser.add_argument("minutes", type=float)
    parser.add_argument("seed", type=int, nargs="?", default=random.randrange(10**6))
    asked = parser.parse_args()
    print(f"to replay: make soak MINUTES={asked.minutes:g} SEED={asked.seed}", flush=True)
    with ExitStack() as cleanup:
        wrong = soak(Lab(f"soak-{os.getpid()}"), cleanup, asked.minutes, asked.seed)
    if wrong:
        raise LabError("\n".join(wrong))
    print("every node is Ready with its name, its address and its files, and has an empty plan")


try:
    main()
except LabError as error:
    sys.exit(f"soak: {error}")
