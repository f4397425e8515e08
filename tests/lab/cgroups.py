"""The control groups that a machine sees as its own root, on cgroup v1 and v2 hosts."""

import errno
import os
from pathlib import Path

from lab.host import wait_for

ROOT = Path("/sys/fs/cgroup")
KUBELET_CONTROLLERS = {"cpu", "cpuset", "hugetlb", "io", "memory", "pids"}


def unified() -> bool:
    return (ROOT / "cgroup.controllers").exists()


def memberships(pid: int) -> dict[str, Path]:
    """A process's group in each mounted hierarchy, by its controllers. Those of v2 are ""."""
    found = {}
    for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if unified():
            if not controllers:
                found[""] = ROOT / path.lstrip("/")
        elif (mount := ROOT / (controllers.removeprefix("name=") or "unified")).is_dir():
            found[controllers] = mount / path.lstrip("/")
    return found


def plan(name: str) -> dict[str, Path]:
    # A v2 group that holds processes, as ours does, cannot hand controllers to a child.
    parents = {"": ROOT} if unified() else memberships(os.getpid())
    return {controllers: parent / name for controllers, parent in parents.items()}


def create(groups: dict[str, Path]) -> None:
    if unified():
        available = KUBELET_CONTROLLERS & set((ROOT / "cgroup.controllers").read_text().split())
        delegated = ROOT / "cgroup.subtree_control"
        for controller in available - set(delegated.read_text().split()):
            delegated.write_text(f"+{controller}")
    for controllers, group in groups.items():
        group.mkdir(exist_ok=True)
        if "cpuset" in controllers.split(","):
            for setting in ("cpuset.cpus", "cpuset.mems"):
                (group / setting).write_text((group.parent / setting).read_text())


def thaw(groups: list[Path]) -> None:
    """On v1 a frozen process ignores even SIGKILL, and runc freezes containers to update them."""
    for group in groups:
        if (group / "freezer.state").exists():
            for directory, _, _ in group.walk():
                try:
                    (directory / "freezer.state").write_text("THAWED")
                except OSError as error:
                    if error.errno not in (errno.ENOENT, errno.ENODEV):
                        raise


def remove(groups: list[Path]) -> None:
    def removed() -> bool:
        try:
            for group in groups:
                for directory, _, _ in group.walk(top_down=False):
                    directory.rmdir()
        except OSError as error:
            if error.errno in (errno.EBUSY, errno.ENOENT):
                return False
            raise
        return True

    wait_for(f"{groups[0].name} to empty", removed)
