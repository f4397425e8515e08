"""The call log, and the delays and faults that calls meet."""

from dataclasses import asdict

from fake_aws.control.connection import Connection
from fake_aws.control.records import Call, Delays, FaultMode


class Traffic(Connection):
    def set_delays(self, delays: Delays) -> None:
        self._call("set_delays", **asdict(delays))

    def set_page_size(self, size: int | None) -> None:
        """Serve at most so many items of any paged list at a time, as AWS is free to."""
        self._call("set_page_size", size=size)

    def set_clock_skew(self, client: str, seconds: float) -> None:
        """Run the fake's clock ahead (or behind, if negative) for one client address."""
        self._call("set_clock_skew", client=client, seconds=seconds)

    def calls(
        self, operation: str | None = None, *, client: str | None = None, since: float = 0
    ) -> list[Call]:
        """The call log, oldest first. `since` is a `time.time()`."""
        answer = self._call("calls", operation=operation, client=client, since=since)
        return [Call(**each) for each in answer]

    def issued_secrets(self, client: str) -> dict[str, list[str]]:
        """Every `secret key`, `session token` and `ECR password` that an address was given."""
        return dict(self._call("issued_secrets", client=client))

    def add_fault(
        self, operation: str, mode: FaultMode, *, client: str | None = None, times: int | None = 1
    ) -> int:
        """Disturb the next `times` calls (all of them if None), and return the fault's ID.

        `operation` is a name from the call log, or `*`. A held call goes on when its fault is
        removed.
        """
        answer = self._call("add_fault", operation=operation, mode=mode, client=client, times=times)
        return int(answer)

    def wait_for_fault(self, fault: int, *, hits: int = 1, timeout: float = 60) -> None:
        """Wait until a fault has hit `hits` calls; for `apply-then-*`, after their effect."""
        self._call("wait_for_fault", fault=fault, hits=hits, timeout=timeout)

    def faults_for_all(self) -> list[str]:
        """The operations of the faults that are not spent, and not limited to one client."""
        return list(self._call("faults_for_all"))

    def remove_fault(self, fault: int) -> None:
        self._call("remove_fault", fault=fault)
