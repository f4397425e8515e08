"""A lab with a VPC: the control plane, two hubs, a cloud node and a load balancer."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, replace
from ipaddress import IPv4Address
from pathlib import Path

from fake_aws.network import Interface, Rule, Snapshot
from lab import addresses as at
from lab.assets import Assets
from lab.assets.addons import with_addons
from lab.host import write
from lab.hub import GROUP, Hub, HubSettings
from lab.instance import Lab
from lab.machine import Machine
from lab.process import Daemon, Namespace
from lab.vpc import cloudnode, layouts, plan
from lab.vpc.endpoint import API_SERVER_FLAGS, Endpoint
from lab.vpc.router import Attachment, Subnet, create_router

GATEWAY = HubSettings(networks=[str(plan.NETWORK)], route_tables=[*plan.TABLES], passthrough=True)


class VpcLab(Lab):
    hub_settings = GATEWAY
    layout = layouts.PREPARED

    def __init__(self, name: str, *, volatile: bool = False) -> None:
        super().__init__(name, volatile=volatile)
        home = self.directory / "vpc"
        self.subnet = Subnet(home, self.cloud, 0, "none")
        self.balancer = Namespace(Daemon(home / "balancer.pid"))
        """A client in the subnet of the second route table."""
        plane = Namespace(Daemon(home / "control-plane.pid"))
        self.cluster = replace(
            self.cluster, cloud=plane, flags=API_SERVER_FLAGS, reachable_by_address=False
        )
        self.kubectl = self.cluster.kubectl
        self.router_socket = home / "changes"
        self.account = replace(self.account, router=self.router_socket)
        self.endpoint = Endpoint(self.cluster, self.subnet, self.aws)

    @property
    def assets(self) -> Assets:
        return with_addons(super().assets)

    @property
    def control_plane_address(self) -> str:
        return self.endpoint.private_addresses[0]

    def attachment(self, name: str) -> Attachment:
        return self._attach(self.layout.interfaces[name])

    def _attach(self, interface: Interface) -> Attachment:
        address = IPv4Address(interface.address)
        (index,) = (index for index, each in enumerate(plan.SUBNETS) if address in each)
        offset = int(address) - int(plan.NETWORK[0])
        return Attachment(replace(self.subnet, index=index), offset, interface)

    def _hub(self, name: str) -> Hub:
        machine = self._assemble(self.directory / "hubs" / name, self.attachment(name))
        return Hub(machine, self.cluster)

    @property
    def cloud_node(self) -> Machine:
        name = plan.CLOUD_NODE
        return self._assemble(self.directory / "machines" / name, self.attachment(name))

    def machine(self, name: str) -> Machine:
        return self.cloud_node if name == plan.CLOUD_NODE else super().machine(name)

    @property
    def reserved_names(self) -> dict[str, str]:
        return super().reserved_names | {plan.CLOUD_NODE: "the cloud node"}

    def resolve(self, client: str, host: str) -> list[str]:
        if self.mailbox(client).name_file(host).exists():
            return super().resolve(client, host)
        if host in at.HUB_HOSTS:
            interface = self.layout.interfaces.get(host.partition(".")[0])
            return [self._attach(interface).source_address] if interface else []
        return (
            self.endpoint.resolve(client) if host == at.API_HOST else super().resolve(client, host)
        )

    @contextmanager
    def admitting(self, group: str, *rules: Rule) -> Iterator[None]:
        """Give a security group more inbound rules, for a `with` block."""
        (before,) = (each for each in self.aws.network().security_groups if each.id == group)
        self.aws.put_security_group(replace(before, ingress=[*before.ingress, *rules]))
        try:
            yield
        finally:
            self.aws.put_security_group(before)

    def follow_instances(self, snapshot: Snapshot) -> None:
        """This lab has its hubs already, and boots no instance that a stack makes."""

    def _wire(self) -> None:
        super()._wire()
        create_router(self.subnet, self.layout.overlay)
        self.endpoint.create()
        self.balancer.create()
        self.attachment(plan.BALANCER).connect(self.balancer)

    def _boot_machines(self, product: Path, settings: HubSettings) -> None:
        with ThreadPoolExecutor() as pool:
            names = [name for name in at.HUB_NAMES if name in self.layout.interfaces]
            hubs = [pool.submit(self._boot_hub, name, product, settings) for name in names]
            self._install_disk(self.cloud_node, product)
            self.cloud_node.boot()
            for hub in hubs:
                hub.result()

    def _set_up_machines(self) -> None:
        self.layout.describe(self.aws)
        self.endpoint.describe()
        self.endpoint.set_access("both")
        self.endpoint.publish()
        with ThreadPoolExecutor() as pool:
            hubs = pool.submit(self._start_hubs)
            cloudnode.install(self.cloud_node)
            cloudnode.start_kubelet(self.cloud_node, self.cluster)
            hubs.result()

    def _start_hubs(self) -> None:
        role = self.aws.put_role(plan.HUB_ROLE, plan.HUB_ACTIONS)
        self.aws.add_access_entry(at.CLUSTER, role, kind="STANDARD", groups=[GROUP])
        self.hub.apply_manifest()
        for hub in self.hubs:
            self._serve_metadata(self.attachment(hub.machine.name).interface, plan.HUB_ROLE)
            hub.install_service()

    def _serve_metadata(self, interface: Interface, role: str | None) -> None:
        instance = asdict(interface) | {"role": role}
        write(self.mailbox(interface.address).instance, json.dumps(instance))
        self.cloud.nft(f"add element ip lab metadata_clients {{ {interface.address} }}\n")
