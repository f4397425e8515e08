"""Faults that tests plant in the path of calls."""

import itertools
import threading
from dataclasses import dataclass, field
from typing import get_args

from fake_aws.control import FaultMode


@dataclass
class Fault:
    operation: str
    mode: FaultMode
    client: str | None
    remaining: int | None
    hits: int = 0
    removed: threading.Event = field(default_factory=threading.Event)


class Faults:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._planted: dict[int, Fault] = {}
        self._ids = itertools.count(1)

    def add(self, fault: Fault) -> int:
        if fault.mode not in get_args(FaultMode):
            raise ValueError(f"{fault.mode} is not a fault mode")
        with self._changed:
            fault_id = next(self._ids)
            self._planted[fault_id] = fault
            return fault_id

    def remove(self, fault_id: int) -> None:
        with self._changed:
            self._planted.pop(fault_id).removed.set()

    def take(self, operation: str, client: str) -> Fault | None:
        """Spend one use of the oldest fault that matches a call."""
        with self._changed:
            for fault in self._planted.values():
                matches = fault.operation in ("*", operation) and fault.client in (None, client)
                if matches and fault.remaining != 0:
                    if fault.remaining is not None:
                        fault.remaining -= 1
                    return fault
            return None

    def for_all_clients(self) -> list[str]:
        with self._changed:
            live = [fault for fault in self._planted.values() if fault.remaining != 0]
        return [fault.operation for fault in live if fault.client is None]

    def count_hit(self, fault: Fault) -> None:
        with self._changed:
            fault.hits += 1
            self._changed.notify_all()

    def wait(self, fault_id: int, hits: int, timeout: float) -> None:
        with self._changed:
            fault = self._planted[fault_id]
            if not self._changed.wait_for(lambda: fault.hits >= hits, timeout):
                raise TimeoutError(f"{fault.operation} was struck {fault.hits} times, not {hits}")
