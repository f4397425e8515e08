"""The faults. Which come, where and when follows from the seed alone."""

import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import get_args

from lab import routers
from lab.instance import Lab, Service
from lab.miniupnpd import Protocol
from soak.fleet import GROUP, Node
from support.groups import Group, condition
from support.node import outage
from support.upgrade import NEW_LINE, OLD_LINE, upgrade_command

PAUSE = (15, 60)
FILES = (
    "/usr/bin/kubelet",
    "/usr/local/bin/containerd",
    "/usr/local/sbin/runc",
    "/opt/cni/bin/bridge",
    "/etc/containerd/config.toml",
    "/etc/kubernetes/kubelet/config.json",
    "/etc/kubernetes/pki/ca.crt",
    "/etc/cni/net.d/05-nodegraft.conflist",
    "/etc/systemd/system/kubelet.service",
    "/var/lib/kubelet/kubeconfig",
    "/var/lib/nodegraft/ledger.json",
    "/var/lib/nodegraft/overlay.json",
)
HARMS = ("rm -f {0}", "rm -f {0}; echo junk > {0}", "chmod 000 {0}")

type Injector = Callable[[Lab, Node, random.Random], None]


def cut_power(_: Lab, node: Node, chance: random.Random) -> None:
    node.machine.power_off()
    time.sleep(chance.uniform(0, 20))
    node.machine.boot()


def damage_files(_: Lab, node: Node, chance: random.Random) -> None:
    for path in chance.sample(FILES, 2):
        harm = chance.choice(HARMS).format(path)
        print(f"         {harm}", flush=True)
        node.machine.run("sh", "-c", harm, check=False)


def change_mappings(lab: Lab, node: Node, chance: random.Random) -> None:
    """A router that maps ports restarts, with any protocol. Another gets a new address."""
    if node.router:
        node.router.start(chance.choice(get_args(Protocol)))
    else:
        routers.change_public_address(node.site, lab.spare_public_address())


def reboot_without_wan(_: Lab, node: Node, chance: random.Random) -> None:
    with routers.wan_cut(node.site):
        time.sleep(chance.uniform(0, 20))
        node.machine.reboot()
        time.sleep(chance.uniform(10, 45))


def cut_hub_power(lab: Lab, _: Node, chance: random.Random) -> None:
    hub = chance.choice(lab.hubs)
    hub.machine.power_off()
    time.sleep(chance.uniform(5, 40))
    hub.machine.boot()


def set_max_pods(lab: Lab, count: int) -> None:
    Group(lab.cluster, GROUP).edit(config={"kubelet": {"config": {"maxPods": count}}})


def roll_out(lab: Lab, _: Node, chance: random.Random) -> None:
    """It goes on under the faults that follow."""
    before = condition(Group(lab.cluster, GROUP).status(), "Ready")
    print(f"         the last one: {before.get('reason')}: {before.get('message')}", flush=True)
    set_max_pods(lab, chance.randrange(50, 110))


def stopping(service: Service) -> Injector:
    def inject(lab: Lab, _: Node, chance: random.Random) -> None:
        with outage(lab, service):
            time.sleep(chance.uniform(5, 60))

    return inject


def upgrade(_: Lab, node: Node, chance: random.Random) -> None:
    """Up or down, and one in three loses power on the way."""
    cut = chance.uniform(0, 15) if chance.random() < 1 / 3 else None
    is_old = f"v{OLD_LINE}." in node.machine.run("kubectl", "version", "--client").stdout
    command = upgrade_command(NEW_LINE if is_old else OLD_LINE, "--allow-downgrade", "-t", "2m")
    with node.machine.spawn(*command) as running:
        if cut is not None:
            time.sleep(cut)
            node.machine.reboot()
        said = running.communicate(timeout=600)[1]
    print(f"         exit code {running.returncode}{said.partition('error')[2]}", flush=True)


FLEET_WIDE = ("stop", "cut a hub", "roll out")
INJECTORS: dict[str, Injector] = {
    "cut power": cut_power,
    "damage files": damage_files,
    "change NAT mappings": change_mappings,
    "stop AWS": stopping("aws"),
    "stop the hubs": stopping("hub"),
    "stop the API server": stopping("api"),
    "upgrade": upgrade,
    "reboot without the WAN": reboot_without_wan,
    "cut a hub's power": cut_hub_power,
    "roll out a setting": roll_out,
}


@dataclass(frozen=True)
class Fault:
    at: float
    kind: str
    node: int
    seed: int

    def __str__(self) -> str:
        return self.kind if self.kind.startswith(FLEET_WIDE) else f"{self.kind}: node {self.node}"

    def inject(self, lab: Lab, nodes: list[Node]) -> None:
        INJECTORS[self.kind](lab, nodes[self.node], random.Random(self.seed))


def series(seed: int, seconds: float, nodes: int) -> Iterator[Fault]:
    """Each kind once in every round. Node 0 keeps its power, so that a leak has time to show."""
    chance = random.Random(seed)
    at = 0.0
    while True:
        for kind in chance.sample(list(INJECTORS), len(INJECTORS)):
            if (at := at + chance.uniform(*PAUSE)) > seconds:
                return
            first = 1 if kind in ("cut power", "upgrade", "reboot without the WAN") else 0
            yield Fault(at, kind, chance.randrange(first, nodes), chance.getrandbits(32))
