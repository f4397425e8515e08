"""A lab whose cluster has not been prepared for nodes. Its hubs are what a stack makes."""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass
from ipaddress import IPv4Network
from itertools import count
from pathlib import Path

from fake_aws.control import Delays
from fake_aws.network import Ec2Instance, Interface, Snapshot
from fake_aws.records import decode
from lab import addresses as at
from lab import cloudinit
from lab.assets.cloud_image import cloud_image
from lab.disk import Image
from lab.host import LabError, locked, write
from lab.hub import Hub
from lab.instance import erase
from lab.machine import Machine
from lab.vpc import layouts
from lab.vpc.instance import VpcLab

DELAYS = Delays.all(1)


@dataclass(frozen=True)
class Launched:
    """An instance, as the lab last made it true."""

    instance: Ec2Instance
    interface: Interface


@dataclass(frozen=True)
class InstanceHub(Hub):
    @property
    def name(self) -> str:
        """Its user data may have renamed the host."""
        return f"hub.{self.machine.sh('uname -n')}"

    @property
    def host(self) -> str:
        return self.machine.source_address


class BareLab(VpcLab):
    layout = layouts.BARE

    @property
    def marker(self) -> Path:
        """Exists while the lab of this name is a bare one."""
        return self.subnet.directory / "bare"

    @property
    def node_networks(self) -> list[IPv4Network]:
        return [IPv4Network(each) for each in self.aws.cluster(at.CLUSTER)["remote_node_cidrs"]]

    @property
    def node_role(self) -> str:
        for role, entry in self.aws.cluster(at.CLUSTER)["access"].items():
            if entry["kind"] == "HYBRID_LINUX":
                return str(role)
        raise LabError("the cluster has no role for nodes yet: run `nodegraft setup` first")

    @property
    def hubs(self) -> list[Hub]:
        if hubs := self.existing_hubs():
            return hubs
        raise LabError("this lab has no hub yet: run `nodegraft setup` first")

    def existing_hubs(self) -> list[Hub]:
        return [self._hub_of(name, each.interface) for name, each in self._launched().items()]

    def machine(self, name: str) -> Machine:
        """An instance can be had by its host name too."""
        self.require_up()
        for hub in self.existing_hubs():
            if name in (hub.machine.name, hub.machine.directory.name):
                return hub.machine
        if name in at.HUB_NAMES:
            raise LabError(f"no stack has made an instance for {name} yet")
        return super().machine(name)

    def terminated(self) -> dict[str, str]:
        """The last words of each instance that has been shut down for good, by its ID."""
        logs = sorted(self.subnet.directory.glob("terminated/*.log"))
        return {each.stem: each.read_text() for each in logs}

    def report(self) -> dict[str, str]:
        """What a failed test should show."""
        sections = {"log of the lab's servers": self.servers.last_output()}
        sections |= {f"journal of {name}, now gone": log for name, log in self.terminated().items()}
        for hub in self.existing_hubs():
            with suppress(LabError):
                name = f"{hub.machine.directory.name} ({hub.machine.name})"
                sections[f"journal of {name}"] = hub.machine.journal()
                sections[f"cloud-init of {name}"] = hub.machine.read(cloudinit.OUTPUT)
        for record in self.directory.glob("machines/*/machine.json"):
            with suppress(LabError):
                name = record.parent.name
                sections[f"journal of {name}"] = self.machine(name).journal()
        return sections

    def _wire(self) -> None:
        write(self.marker, "")
        cloud_image(self.assets)
        super()._wire()

    def _populate_account(self) -> None:
        self.account.put_cluster(at.REGION, self.cluster.ca.certificate)
        self.aws.add_access_entry(at.CLUSTER, "admin", kind="STANDARD", administrator=True)
        self.aws.set_delays(DELAYS)

    def _start_hubs(self) -> None:
        pass

    def _instances_lock(self) -> AbstractContextManager[None]:
        return locked(self.directory.with_name(f".{self.name}.instances.lock"))

    def _remove(self) -> None:
        # The servers start the instances' processes, and must not end halfway through that.
        with self._instances_lock():
            self.servers.kill()
        super()._remove()

    def _launched(self) -> dict[str, Launched]:
        """By the name that `lab exec` takes."""
        found = {}
        for directory in sorted(self.directory.glob("hubs/*")):
            with suppress(FileNotFoundError):
                saved = json.loads((directory / "instance.json").read_text())
                found[directory.name] = decode(Launched, saved)
        return found

    def _hub_of(self, name: str, interface: Interface) -> Hub:
        host_name = f"ip-{interface.address.replace('.', '-')}"
        link = self._attach(interface)
        return InstanceHub(
            self._assemble(self.directory / "hubs" / name, link, host_name), self.cluster
        )

    def follow_instances(self, snapshot: Snapshot) -> None:
        """An instance takes the first name that is free, and so that of the one it replaces."""
        interfaces = {each.id: each for each in snapshot.interfaces}
        wanted = {
            each.id: Launched(each, interfaces[each.interface]) for each in snapshot.instances
        }
        with self._instances_lock():
            for name, old in self._launched().items():
                new = wanted.pop(old.instance.id, None)
                if new is None:
                    self._terminate(name, old)
                elif new != old:
                    self._change(name, old, new)
            for new in wanted.values():
                self._launch(next(self._free_names()), new)

    def _free_names(self) -> Iterator[str]:
        taken = self._launched()
        names = (f"hub-{number}" if number > 1 else "hub" for number in count(1))
        return (name for name in names if name not in taken)

    def _launch(self, name: str, new: Launched) -> None:
        machine = self._hub_of(name, new.interface).machine
        machine.power_off()
        erase(machine.directory)
        image = Image.of(self.assets).with_snapshot(cloud_image(self.assets))
        ca = self.key_pair("internet-ca").certificate
        machine.disk.create(self.assets, image, machine.name, machine.address, ca, volatile=True)
        machine.start_without_systemd()
        cloudinit.write_seed(machine, new.instance.id, new.instance.user_data)
        machine.power_off()
        self._change(name, None, new)

    def _change(self, name: str, old: Launched | None, new: Launched) -> None:
        machine = self._hub_of(name, new.interface).machine
        self._serve_metadata(new.interface, new.instance.role)
        write(self.mailbox(machine.address).user_data, new.instance.user_data)
        if new.instance.state == "stopped":
            machine.shut_down()
        elif old is None or old.instance.state == "stopped":
            machine.power_on()
        write(machine.directory / "instance.json", json.dumps(asdict(new)))

    def _terminate(self, name: str, old: Launched) -> None:
        machine = self._hub_of(name, old.interface).machine
        machine.shut_down()
        machine.start_without_systemd()
        journal = machine.journal()
        machine.power_off()
        (machine.directory / "instance.json").unlink()
        erase(machine.directory)
        write(self.subnet.directory / "terminated" / f"{old.instance.id}.log", journal)
