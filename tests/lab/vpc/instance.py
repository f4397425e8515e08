"""A lab with a VPC: the control plane, two hubs, a cloud node and a load balancer."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path

from fake_aws.network import RouteTable
from lab import addresses as at
from lab.assets import Assets
from lab.assets.addons import with_addons
from lab.host import write
from lab.hub import GROUP, Hub, HubSettings
from lab.instance import Lab
from lab.machine import Machine
from lab.process import Daemon, Namespace
from lab.product import product_binary
from lab.vpc import cloudnode, plan
from lab.vpc.endpoint import API_SERVER_FLAGS, Endpoint
from lab.vpc.router import Attachment, Subnet, create_router

GATEWAY = HubSettings(networks=[str(plan.NETWORK)], route_tables=[*plan.TABLES], passthrough=True)
INSTANCES = (*at.HUB_NAMES, plan.CLOUD_NODE, "balancer")
ROUTES = {
    str(plan.NETWORK): "local",
    "0.0.0.0/0": plan.INTERNET_GATEWAY,
    str(plan.SITES): plan.TRANSIT_GATEWAY,
    str(plan.SITE_PODS): plan.TRANSIT_GATEWAY,
    "pl-68a54001": "vpce-0123456789abcdef0",
}
"""What both tables hold before any hub has started."""


def open_lab(name: str) -> Lab:
    """The lab of that name, of whichever kind it is."""
    lab = VpcLab(name)
    return lab if lab.subnet.directory.exists() else Lab(name)


class VpcLab(Lab):
    hub_settings = GATEWAY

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
        subnet = replace(self.subnet, index=int(name == "balancer"))
        return Attachment(subnet, INSTANCES.index(name))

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
            return [self.attachment(host.partition(".")[0]).source_address]
        return (
            self.endpoint.resolve(client) if host == at.API_HOST else super().resolve(client, host)
        )

    def _wire(self) -> None:
        super()._wire()
        create_router(self.subnet)
        self.endpoint.create()
        self.balancer.create()
        self.attachment("balancer").connect(self.balancer)

    def _install_hub(self, hub: Hub) -> None:
        self._populate_account()
        self.endpoint.publish()
        with ThreadPoolExecutor() as pool:
            node = pool.submit(self._join_cloud_node, product_binary())
            second = pool.submit(self._boot_hub, at.HUB_NAMES[1], product_binary(), hub.settings)
            hub.apply_manifest()
            hub.install_service()
            second.result().install_service()
            node.result()

    def _populate_account(self) -> None:
        aws = self.aws
        for table in plan.TABLES:
            aws.put_route_table(RouteTable(table, plan.ID, ROUTES))
        self.endpoint.set_access("both")
        role = aws.put_role(plan.HUB_ROLE, plan.HUB_ACTIONS)
        aws.add_access_entry(at.CLUSTER, role, kind="STANDARD", groups=[GROUP])
        for name in INSTANCES:
            link = self.attachment(name)
            is_hub = name in at.HUB_NAMES
            prefixes = [str(plan.CLOUD_PODS)] if name == plan.CLOUD_NODE else []
            interface = replace(link.interface, prefixes=prefixes, source_dest_check=not is_hub)
            aws.put_interface(interface)
            if is_hub:
                instance = asdict(interface) | {"role": plan.HUB_ROLE}
                write(self.mailbox(link.source_address).instance, json.dumps(instance))
                self.cloud.nft(f"add element ip lab metadata_clients {{ {link.source_address} }}\n")

    def _join_cloud_node(self, product: Path) -> None:
        machine = self.cloud_node
        self._install_disk(machine, product)
        machine.boot()
        cloudnode.install(machine)
        cloudnode.start_kubelet(machine, self.cluster)
