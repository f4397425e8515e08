"""What the gateway needs of a service."""

from abc import ABC, abstractmethod
from typing import ClassVar

from fake_aws.state import State
from fake_aws.wire import Reply, Request, Spelling

UNKNOWN_OPERATION = "Unknown"


class Service(ABC):
    spelling: ClassVar[Spelling]

    def __init__(self, state: State) -> None:
        self.state = state

    @abstractmethod
    def operation(self, request: Request) -> str:
        """Name the call for faults and the log, without judging or applying it."""

    @abstractmethod
    def answer(self, request: Request, operation: str) -> Reply:
        """Apply the call, or raise a `Refusal`. The state's lock is held."""

    @abstractmethod
    def error(self, request: Request, status: int, code: str, message: str) -> Reply: ...

    def serve(self, request: Request, operation: str) -> Reply:
        with self.state.lock:
            return self.answer(request, operation)
