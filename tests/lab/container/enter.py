"""`enter PID CGROUP... -- COMMAND...`: run a command beside a machine's first process."""

import os
import signal
import sys

from lab.container import kernel

FORWARDED = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}


def main() -> None:
    split = sys.argv.index("--")
    pid, *groups = sys.argv[1:split]
    kernel.join_namespace(f"/proc/{pid}/ns/pid")
    signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED)
    if (child := os.fork()) == 0:
        kernel.die_with_parent()
        kernel.join_cgroups(groups)
        for kind in ("cgroup", "ipc", "net", "uts", "mnt"):
            kernel.join_namespace(f"/proc/{pid}/ns/{kind}")
        os.chdir("/root")
        for number in FORWARDED:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        kernel.execute_confined(sys.argv[split + 1 :], {})
    for number in FORWARDED:
        signal.signal(number, lambda received, _: os.kill(child, received))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, FORWARDED)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os._exit(code if code >= 0 else 128 - code)


if __name__ == "__main__":
    main()
