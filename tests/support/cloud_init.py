"""A machine that knows nothing but its user data."""

from typing import Any

from lab import addresses as at
from lab.cloudinit import SEED, write_seed
from lab.host import wait_for
from lab.instance import Lab
from lab.machine import Machine, install
from support.workstation import BINARY

# Any file of the lab's server will do, since the test serves the binary in its place.
FILE = "key.asc"
URL = f"http://{at.APT_HOST}/{FILE}?signature='$(reboot)'&a=[1]"
TRICKY = """  node:
    labels: {answer: no, version: 1.10}
  kubelet:
    flags: ["--kernel-memcg-notification=false"]  # it's "$(touch /pwned)" `id` {{ x }} \\n
"""


def seed(machine: Machine, text: str) -> None:
    """Leaves an image that has cloud-init and this user data, and no nodegraft."""
    install(machine, "cloud-init")
    write_seed(machine, machine.name, text)
    assert "Valid" in machine.sh(f"cloud-init schema --config-file {SEED}/user-data")
    machine.run("rm", BINARY)


def ready_node(lab: Lab, machine: Machine) -> Any:
    def find() -> Any:
        nodes = (lab.cluster.find("nodes") or {}).get("items", [])
        return [
            each for each in nodes if each["status"]["nodeInfo"]["machineID"] == machine.identifier
        ]

    (node,) = wait_for("the Node", find, 180)
    lab.cluster.wait_until_ready("node", node["metadata"]["name"])
    return node
