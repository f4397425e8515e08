"""System calls that Python lacks, and the limits that keep a machine off the host's kernel."""

import ctypes
import errno
import os
import signal

READ_ONLY = 1
REMOUNT = 32
BIND = 1 << 12
RECURSIVE = 1 << 14
PRIVATE = 1 << 18
SHARED = 1 << 20

DROPPED_CAPABILITIES = {
    "SYS_MODULE": 16,
    "SYS_RAWIO": 17,
    "SYS_BOOT": 22,
    "SYS_RESOURCE": 24,
    "SYS_TIME": 25,
    "AUDIT_CONTROL": 30,
    "MAC_OVERRIDE": 32,
    "MAC_ADMIN": 33,
    "SYSLOG": 34,
    "WAKE_ALARM": 35,
    "AUDIT_READ": 37,
}
REFUSED_CALLS = (b"swapon", b"swapoff")

PR_CAPBSET_DROP = 24
MNT_DETACH = 2
CLONE_NEWCGROUP = 1 << 25
SECCOMP_ALLOW, SECCOMP_ERRNO, SECCOMP_NO_NEW_PRIVILEGES = 0x7FFF0000, 0x50000, 3

# Loaded now, while the host's files are still in reach.
libc = ctypes.CDLL(None, use_errno=True)
seccomp = ctypes.CDLL("libseccomp.so.2", use_errno=True)
seccomp.seccomp_init.restype = ctypes.c_void_p


def check(result: int, what: str) -> None:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{what}: {os.strerror(ctypes.get_errno())}")


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    arguments = (source.encode(), target.encode(), kind.encode(), ctypes.c_ulong(flags))
    check(libc.mount(*arguments, options.encode()), f"mount {target}")


def make_root(directory: str) -> None:
    os.chdir(directory)
    check(libc.pivot_root(b".", b"."), "pivot_root")
    check(libc.umount2(b".", MNT_DETACH), "detach the host's root")
    os.chdir("/")


def join_cgroups(groups: list[str]) -> None:
    for group in groups:
        with open(f"{group}/cgroup.procs", "wb") as members:
            members.write(b"0")


def join_namespace(path: str) -> None:
    with open(path, "rb") as namespace:
        os.setns(namespace)


def seccomp_filter() -> ctypes.c_void_p:
    rules = ctypes.c_void_p(seccomp.seccomp_init(SECCOMP_ALLOW))
    # Set-user-ID programs must keep working.
    check(seccomp.seccomp_attr_set(rules, SECCOMP_NO_NEW_PRIVILEGES, 0), "seccomp")
    for call in REFUSED_CALLS:
        number = seccomp.seccomp_syscall_resolve_name(call)
        check(seccomp.seccomp_rule_add(rules, SECCOMP_ERRNO | errno.EPERM, number, 0), "seccomp")
    return rules


def export_seccomp_filter(descriptor: int) -> None:
    check(seccomp.seccomp_export_bpf(seccomp_filter(), descriptor), "seccomp")


def execute_confined(command: list[str], environment: dict[str, str]) -> None:
    check(seccomp.seccomp_load(seccomp_filter()), "seccomp")
    for name, number in DROPPED_CAPABILITIES.items():
        check(libc.prctl(PR_CAPBSET_DROP, ctypes.c_ulong(number)), f"drop CAP_{name}")
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.umask(0o022)
    os.execve(command[0], command, environment)
