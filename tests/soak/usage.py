"""Whether the services' memory and descriptors stay flat."""

import statistics
from contextlib import suppress

from bench.harness import Process
from lab import hub
from lab.host import LabError
from lab.instance import Lab
from soak.fleet import Node
from support import policies
from support.overlay_cluster import UNIT

# How far the median of a run's last third may lie above that of its first.
SLACK = {"MB": 2, "descriptors": 4}


class Usage:
    def __init__(self, lab: Lab, nodes: list[Node]) -> None:
        self.services = {each.name: (each.machine, hub.UNIT) for each in lab.hubs} | {
            f"node {number} {unit}": (node.machine, unit)
            for number, node in enumerate(nodes)
            for unit in ("nodegraft.service", UNIT, policies.UNIT)
        }
        self.samples: dict[tuple[str, str], list[float]] = {
            (name, unit): [] for name in self.services for unit in SLACK
        }

    def sample(self) -> None:
        for name, service in self.services.items():
            # It may be down just now. Pages of the binary itself come and go, and cannot leak.
            with suppress(OSError, LabError, IndexError):
                process = Process.of(*service)
                self.samples[name, "MB"].append(process.megabytes("RssAnon"))
                self.samples[name, "descriptors"].append(len([*process.directory.glob("fd/*")]))

    def trends(self) -> list[tuple[str, bool]]:
        """Each in words, and whether it is flat."""
        found = []
        for (name, unit), values in self.samples.items():
            if third := len(values) // 3:
                early, late = map(statistics.median, (values[:third], values[-third:]))
                words = f"{name}: {early:.1f} to {late:.1f} {unit}, at most {max(values):.1f}"
                found.append((words, late - early <= SLACK[unit]))
            else:
                found.append((f"{name}: too few samples of {unit}", False))
        return found

    def __str__(self) -> str:
        return "\n".join(words for words, _ in self.trends())

    def wrong(self) -> list[str]:
        return [words for words, is_flat in self.trends() if not is_flat]
