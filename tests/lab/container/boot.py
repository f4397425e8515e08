"""Start a machine's first process from a JSON description on stdin, and print its ID."""

import json
import os
import re
import socket
import stat
import sys
from pathlib import Path

from lab.container import kernel
from lab.container.kernel import BIND, READ_ONLY, RECURSIVE, REMOUNT, mount

DEVICES = {
    "null": (1, 3),
    "zero": (1, 5),
    "full": (1, 7),
    "random": (1, 8),
    "urandom": (1, 9),
    "tty": (5, 0),
    "net/tun": (10, 200),
    # kubelet insists on opening it, and journald would copy the host's messages from it.
    "kmsg": (1, 3),
}

GLOBAL_SYSCTLS = {
    "kernel/keys/root_maxbytes": 25_000_000,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/panic": 0,
    "kernel/panic_on_oops": 0,
    "vm/overcommit_memory": 0,
    "vm/panic_on_oom": 0,
}
"""No namespace covers these, so a machine gets ordinary files that hold the kernel's defaults."""


def mount_new(kind: str, target: str, options: str = "", flags: int = 0) -> None:
    os.makedirs(target, exist_ok=True)
    mount(kind, target, kind, flags, options)


def mount_dev(console: str, reset: str) -> None:
    mount_new("tmpfs", "dev", "mode=755")
    os.mkdir("dev/net", 0o755)
    for name, numbers in DEVICES.items():
        os.mknod(f"dev/{name}", stat.S_IFCHR, os.makedev(*numbers))
        os.chmod(f"dev/{name}", 0o666)
    mount_new("devpts", "dev/pts", "newinstance,ptmxmode=666,mode=620,gid=5")
    os.symlink("pts/ptmx", "dev/ptmx")
    os.symlink("/proc/self/fd", "dev/fd")
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        os.symlink(f"/proc/self/fd/{number}", f"dev/{name}")
    Path(console).write_bytes(b"")
    for source, target in ((console, "dev/console"), (reset, "dev/reset")):
        Path(target).touch()
        mount(source, target, flags=BIND)


def mount_proc(boot_id: str) -> None:
    mount_new("proc", "proc")
    mount("proc/sys/net", "proc/sys/net", flags=BIND)
    for path in ("proc/sys", "proc/sysrq-trigger", "proc/irq", "proc/bus"):
        if os.path.exists(path):
            mount(path, path, flags=BIND | RECURSIVE)
            mount("", path, flags=BIND | REMOUNT | READ_ONLY)
    stand_ins = {f"sys/{name}": f"{value}\n" for name, value in GLOBAL_SYSCTLS.items()}
    stand_ins["swaps"] = "Filename\t\t\t\tType\t\tSize\t\tUsed\t\tPriority\n"
    stand_ins["sys/kernel/random/boot_id"] = f"{boot_id}\n"
    memory = Path("proc/meminfo").read_text()
    stand_ins["meminfo"] = re.sub(r"(?m)^(Swap\w+: +)\d+", r"\g<1>0", memory)
    for name, content in stand_ins.items():
        if os.path.exists(f"proc/{name}"):
            file = Path("run/lab/proc", name)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(content)
            mount(str(file), f"proc/{name}", flags=BIND)


def mount_sys(hierarchies: list[str]) -> None:
    mount_new("sysfs", "sys", flags=READ_ONLY)
    top = "sys/fs/cgroup"
    if hierarchies == [""]:
        mount_new("cgroup2", top)
        return
    mount_new("tmpfs", top, "mode=755")
    for controllers in hierarchies:
        if not controllers:
            mount_new("cgroup2", f"{top}/unified")
            continue
        mount_new("cgroup", f"{top}/{controllers.removeprefix('name=')}", controllers)
        if "," in controllers:
            for controller in controllers.split(","):
                os.symlink(controllers, f"{top}/{controller}")


def mount_firmware(serial_number: str) -> None:
    """A board with a device tree, in place of whatever the host has."""
    mount_new("tmpfs", "sys/firmware", "mode=755")
    file = Path("sys/firmware/devicetree/base/serial-number")
    file.parent.mkdir(parents=True)
    file.write_text(f"{serial_number}\0")
    mount("", "sys/firmware", flags=BIND | REMOUNT | READ_ONLY)
    if os.path.exists("sys/class/dmi/id"):
        mount_new("tmpfs", "sys/class/dmi", "mode=755", READ_ONLY)


def main() -> None:
    machine = json.load(sys.stdin)
    os.umask(0o022)
    kernel.join_cgroups(list(machine["cgroups"].values()))
    for namespace in machine["namespaces"]:
        kernel.join_namespace(namespace)
    os.unshare(os.CLONE_NEWPID)
    if os.fork():
        os._exit(0)

    os.setsid()
    os.unshare(os.CLONE_NEWNS | os.CLONE_NEWUTS | os.CLONE_NEWIPC | kernel.CLONE_NEWCGROUP)
    pid_on_host = os.readlink("/proc/self")
    socket.sethostname(machine["name"])
    mount("", "/", flags=RECURSIVE | kernel.PRIVATE)
    os.chdir(machine["root"])
    mount_new("tmpfs", "run", "mode=755")
    mount_dev(machine["console"], machine["reset"])
    mount_proc(machine["boot_id"])
    mount_sys(list(machine["cgroups"]))
    mount_firmware(machine["serial_number"])
    kernel.make_root(machine["root"])
    mount("", "/", flags=RECURSIVE | kernel.SHARED)

    print(pid_on_host, flush=True)
    null = os.open("/dev/null", os.O_RDWR)
    for descriptor in range(3):
        os.dup2(null, descriptor)
    kernel.execute_confined(machine["init"], {"container": "lab"})


if __name__ == "__main__":
    main()
