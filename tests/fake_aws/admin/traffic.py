"""The call log, and the delays and faults that calls meet."""

from dataclasses import replace

from fake_aws import control
from fake_aws.admin.base import Base
from fake_aws.entities import (
    Clock,
)
from fake_aws.faults import Fault


class Traffic(Base):
    def set_delays(self, **seconds: float) -> None:
        self._state.settings = replace(self._state.settings, delays=control.Delays(**seconds))

    def set_page_size(self, size: int | None) -> None:
        self._state.settings = replace(self._state.settings, page_size=size)

    def set_clock_skew(self, client: str, seconds: float) -> None:
        self._state.clocks.put(client, Clock(seconds))

    def calls(self, operation: str | None, client: str | None, since: float) -> list[control.Call]:
        return [
            call
            for call in self._state.calls.values()
            if operation in (None, call.operation)
            and client in (None, call.client)
            and call.time >= since
        ]

    def issued_secrets(self, client: str) -> dict[str, list[str]]:
        keys = {key.id: key for key in self._state.access_keys.values() if key.client == client}
        logins = self._state.logins.items()
        return {
            "secret key": [key.secret for key in keys.values()],
            "session token": [key.token for key in keys.values() if key.token],
            "ECR password": [password for password, login in logins if login.access_key_id in keys],
        }

    def add_fault(
        self, operation: str, mode: control.FaultMode, client: str | None, times: int | None
    ) -> int:
        return self._faults.add(Fault(operation, mode, client, times))

    def wait_for_fault(self, fault: int, hits: int, timeout: float) -> None:
        self._faults.wait(fault, hits, timeout)

    def faults_for_all(self) -> list[str]:
        return self._faults.for_all_clients()

    def remove_fault(self, fault: int) -> None:
        self._faults.remove(fault)
