"""The NoCloud seed: the product's user data as printed, and beside it all that is the lab's."""

import io
import json
import os
import tarfile
from dataclasses import dataclass, field
from pathlib import Path

import images
from vm import Vm

from lab import addresses as at
from lab.host import run, write
from lab.network import Link

INSIDE = Path(__file__).with_name("inside")
HOME = "/var/lib/lab"

# The user data's keys replace these, so none may be `write_files` or `runcmd`.
VENDOR_DATA = {
    "bootcmd": ["mkdir -p /run/lab && mount -o ro LABEL=cidata /run/lab && bash /run/lab/setup.sh"],
    "users": [],
    "locale": False,
    "ssh_genkeytypes": ["ed25519"],
}


def network_config(link: Link) -> object:
    subnet = {
        "type": "static",
        "address": f"{link.address}/{link.site.lan.prefixlen}",
        "gateway": str(link.site.lan[1]),
        "dns_nameservers": [at.DNS],
    }
    card = {"type": "physical", "name": "eth0", "mac_address": link.mac, "subnets": [subnet]}
    return {"version": 1, "config": [card]}


@dataclass
class Seed:
    link: Link
    files: dict[str, tuple[bytes, int]] = field(default_factory=dict)

    def write(self, path: str, content: str | bytes, mode: int = 0o644) -> None:
        """Have a file put on the machine at its first boot."""
        self.files[path] = (content.encode() if isinstance(content, str) else content, mode)

    def add_swap(self) -> None:
        self.write(f"{HOME}/swap.sh", (INSIDE / "swap.sh").read_bytes())

    def burn(self, vm: Vm, user_data: str, ca: Path) -> None:
        self.write(f"{HOME}/ca.crt", ca.read_bytes())
        self.write(f"{HOME}/wg", images.wg().read_bytes(), 0o755)
        self.write(f"{HOME}/shell.sh", (INSIDE / "shell.sh").read_bytes())
        if folder := os.environ.get("VM_PACKAGES"):
            for package in Path(folder).iterdir():
                self.write(f"{HOME}/packages/{package.name}", package.read_bytes())
        unit = "lab-shell.service"
        self.write(f"/etc/systemd/system/{unit}", (INSIDE / unit).read_bytes())

        tree = vm.directory / "seed"
        write(tree / "user-data", user_data)
        write(tree / "vendor-data", f"#cloud-config\n{json.dumps(VENDOR_DATA)}\n")
        write(tree / "meta-data", f"instance-id: {vm.name}\nlocal-hostname: {vm.name}\n")
        write(tree / "network-config", json.dumps(network_config(self.link)))
        write(tree / "setup.sh", (INSIDE / "setup.sh").read_bytes())
        with tarfile.open(tree / "files.tar", "w") as archive:
            for path, (content, mode) in self.files.items():
                entry = tarfile.TarInfo(path.lstrip("/"))
                entry.size = len(content)
                entry.mode = mode
                archive.addfile(entry, io.BytesIO(content))
        run("genisoimage", "-volid", "cidata", "-joliet", "-rock", "-output", vm.seed, tree)
