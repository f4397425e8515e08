"""What the tests of oversized input share."""

import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from lab.machine import Machine

LIMITS = (f"--data={128 << 20}", "--cpu=20")
"""For prlimit. The kernel ends a process that needs more data, or more seconds of CPU."""

LAUGHS = "a0: &a0 [x, x, x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}]\n" for n in range(30)
)


@contextmanager
def capped(machine: Machine, unit: str) -> Iterator[None]:
    """The service may grow by 32 MiB, and must be the same process afterwards."""
    main_pid = f"systemctl show --value --property=MainPID {unit}"
    pid = machine.sh(main_pid)
    used = int(machine.sh(f"grep VmData /proc/{pid}/status").split()[1]) << 10
    # Without CAP_SYS_RESOURCE, only the process's own user may limit it.
    user, group = machine.sh(f"ps -o uid=,gid= {pid}").split()
    prlimit = f"setpriv --reuid={user} --regid={group} --clear-groups prlimit --pid={pid}"
    machine.sh(f"{prlimit} --data={used + (32 << 20)}:")
    yield
    assert machine.sh(main_pid) == pid
    machine.sh(f"{prlimit} --data=unlimited:")


def assert_hangs_up(connection: socket.socket, start: bytes = b"") -> None:
    """Before it has taken a line of 128 MiB."""
    with pytest.raises((ConnectionError, ssl.SSLError)):
        connection.sendall(start + b"a" * (128 << 20))
