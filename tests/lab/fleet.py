"""Machines for one test. This is the type of the `new_machine` fixture."""

import secrets
from contextlib import ExitStack

from lab.instance import Lab
from lab.machine import Machine
from lab.network import Nat


class Fleet:
    """Makes machines that last for one test, under names that no other test uses."""

    def __init__(self, lab: Lab, cleanup: ExitStack, preinstalled: str | None = None) -> None:
        self.lab = lab
        self.cleanup = cleanup
        self.preinstalled = preinstalled
        """The Kubernetes version that its machines have installed, unless a call names one."""
        self.made: list[Machine] = []

    def __call__(
        self,
        *,
        site: str | None = None,
        nat: Nat | None = None,
        systemd: bool = True,
        preinstalled: str | None = None,
        workstation: bool = False,
    ) -> Machine:
        name = f"m-{secrets.token_hex(4)}"
        machine = self.lab.new_machine(
            name,
            site=site,
            nat=nat,
            systemd=systemd,
            preinstalled=preinstalled or self.preinstalled,
            workstation=workstation,
        )
        self.cleanup.callback(self.lab.remove_machine, name)
        self.made.append(machine)
        return machine
