"""Whether the services' memory and descriptors stay flat."""

import statistics
from collections import Counter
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
LISTENING = "0A"


def descriptors_by_kind(process: Process) -> Counter[str]:
    """A TCP connection goes by its direction, and by the port that was dialled."""
    tables = ((process.directory / "net" / name).read_text() for name in ("tcp", "tcp6"))
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    listening = {row[1][-4:] for row in rows if row[3] == LISTENING}
    connections = {}
    for _, own, far, state, *_, inode in (row[:10] for row in rows):
        verb, port = ("accepted", own[-4:]) if own[-4:] in listening else ("dialled", far[-4:])
        if state != LISTENING:
            connections[f"socket:[{inode}]"] = f"{verb} at port {int(port, 16)}"
    targets = (str(each.readlink()) for each in process.directory.glob("fd/*"))
    return Counter(connections.get(target, "others") for target in targets)


def early_and_late(values: list[float]) -> tuple[float, float]:
    """The medians of the first third and of the last."""
    third = len(values) // 3
    return statistics.median(values[:third]), statistics.median(values[-third:])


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
        self.kinds: dict[str, list[Counter[str]]] = {name: [] for name in self.services}

    def sample(self) -> None:
        for name, service in self.services.items():
            # It may be down just now. Pages of the binary itself come and go, and cannot leak.
            with suppress(OSError, LabError, IndexError):
                process = Process.of(*service)
                self.samples[name, "MB"].append(process.megabytes("RssAnon"))
                kinds = descriptors_by_kind(process)
                self.samples[name, "descriptors"].append(kinds.total())
                self.kinds[name].append(kinds)

    def _by_kind(self, name: str) -> str:
        words = []
        for kind in sorted({kind for sample in self.kinds[name] for kind in sample}):
            early, late = early_and_late([sample[kind] for sample in self.kinds[name]])
            words.append(f"{early:g} to {late:g} {kind}")
        return ", ".join(words)

    def trends(self) -> list[tuple[str, bool]]:
        """Each in words, and whether it is flat."""
        found = []
        for (name, unit), values in self.samples.items():
            if len(values) >= 3:
                early, late = early_and_late(values)
                words = f"{name}: {early:.1f} to {late:.1f} {unit}, at most {max(values):.1f}"
                if unit == "descriptors":
                    words += f" ({self._by_kind(name)})"
                found.append((words, late - early <= SLACK[unit]))
            else:
                found.append((f"{name}: too few samples of {unit}", False))
        return found

    def __str__(self) -> str:
        return "\n".join(words for words, _ in self.trends())

    def wrong(self) -> list[str]:
        return [words for words, is_flat in self.trends() if not is_flat]
