"""The control socket's wire format, which is one line of JSON each way."""

import json
import socket
import time
from pathlib import Path
from typing import Any


class ControlError(Exception):
    """The fake refused a control request."""


class Connection:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)

    def wait_until_ready(self, timeout: float = 30) -> int:
        """Wait for both listeners, and return the HTTPS port."""
        deadline = time.monotonic() + timeout
        while True:
            try:
                return int(self._call("port"))
            except (FileNotFoundError, ConnectionError):
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.02)

    def _call(self, method: str, **arguments: object) -> Any:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(self.path))
            connection.sendall(json.dumps([method, arguments]).encode() + b"\n")
            with connection.makefile("rb") as stream:
                line = stream.readline()
        if not line:
            raise ConnectionResetError(f"the fake AWS hung up during {method}")
        answer = json.loads(line)
        if "error" in answer:
            raise ControlError(f"{method}: {answer['error']}")
        return answer["result"]
