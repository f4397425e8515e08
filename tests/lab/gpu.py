"""Gives a machine NVIDIA cards: a PCI tree, and a modprobe that binds them."""

from collections.abc import Sequence
from dataclasses import dataclass

from lab.assets.nvidia import SOURCES
from lab.machine import Machine

K80, P4, H100, L4, B200, NVSWITCH = 0x102D, 0x1BB3, 0x2330, 0x27B8, 0x2901, 0x22A3
STATE = "/var/lib/lab-gpu"
FAULTS = "/run/lab-gpu"

PLUG = f"""\
#!/bin/sh
set -e
mkdir -p {FAULTS}
mountpoint -q /sys/module || mount -t tmpfs modules /sys/module
mountpoint -q /sys/bus || mount -t tmpfs bus /sys/bus
rm -rf /sys/bus/pci /sys/module/nouveau
cp -r {STATE}/pci /sys/bus/pci
[ ! -e {STATE}/nouveau ] || modprobe nouveau
"""
UNIT = f"""\
[Unit]
DefaultDependencies=no
Before=sysinit.target

[Service]
Type=oneshot
ExecStart={STATE}/plug

[Install]
WantedBy=sysinit.target
"""
RMMOD = """\
#!/bin/sh
[ "$1" = nvidia ] && rm -rf /sys/module/nvidia /dev/nvidia* /sys/bus/pci/devices/*/driver
"""
# nouveau loads from the initramfs, and so heeds only a blacklist that has been copied there.
UPDATE_INITRAMFS = f"#!/bin/sh\ncat /etc/modprobe.d/*.conf >{STATE}/initramfs 2>/dev/null || true\n"


@dataclass(frozen=True)
class Card:
    machine: Machine
    index: int

    @property
    def address(self) -> str:
        return f"0000:{0x10 + self.index:02x}:00.0"

    @property
    def uuid(self) -> str:
        return f"GPU-00000000-0000-0000-0000-0000000000{0x10 + self.index:02x}"

    @property
    def node(self) -> str:
        return f"/dev/nvidia{self.index}"

    def bridge_to(self, other: "Card") -> None:
        """By an NVLink, until the next boot."""
        for near, far in ((self, other), (other, self)):
            self.machine.write(f"{FAULTS}/{near.address}.nvlink", f"{far.address}\n")

    def set_mig_mode(self, *, is_on: bool) -> None:
        """Until the next boot."""
        mark = f"{FAULTS}/{self.address}.mig"
        self.machine.sh(f"touch {mark}" if is_on else f"rm {mark}")

    def report_xid(self, number: int) -> None:
        self.machine.write(f"{FAULTS}/{self.address}.xid", f"{number}\n")

    def has_unread_xid(self) -> bool:
        return self.machine.exists(f"{FAULTS}/{self.address}.xid")

    def fall_off_the_bus(self) -> None:
        """Until the next boot."""
        self.machine.write(f"{FAULTS}/{self.address}.lost", "")


def fit(
    machine: Machine, devices: Sequence[int], *, nouveau: bool = False, console: bool = False
) -> list[Card]:
    """Replace the machine's PCI devices. With `console`, nouveau cannot be unloaded."""
    cards = [Card(machine, index) for index in range(len(devices))]
    lines = [f"rm -rf {STATE}; mkdir -p {STATE}/pci/devices; cd {STATE}"]
    for card, device in zip(cards, devices, strict=True):
        kind = "0x068000" if device == NVSWITCH else "0x030200"
        files = {"vendor": "0x10de", "device": f"{device:#06x}", "class": kind, "numa_node": "0"}
        lines.append(f"mkdir pci/devices/{card.address}")
        lines += (f"echo {text} >pci/devices/{card.address}/{name}" for name, text in files.items())
    lines += (f"touch {name}" for name, on in (("nouveau", nouveau), ("console", console)) if on)
    machine.sh("\n".join(lines))
    machine.write(f"{STATE}/plug", PLUG, 0o755)
    if not machine.exists("/etc/systemd/system/lab-gpu.service"):
        machine.write("/usr/local/sbin/modprobe", (SOURCES / "modprobe").read_text(), 0o755)
        machine.write("/usr/local/sbin/rmmod", RMMOD, 0o755)
        machine.write("/usr/local/sbin/update-initramfs", UPDATE_INITRAMFS, 0o755)
        machine.write("/etc/systemd/system/lab-gpu.service", UNIT)
        machine.run("systemctl", "enable", "lab-gpu")
    machine.run(f"{STATE}/plug")
    return cards
