"""The API endpoint as EKS makes it: two interfaces in the VPC, and a public address before them."""

from dataclasses import dataclass
from ipaddress import IPv4Address
from typing import Literal

from fake_aws.control import Control
from fake_aws.network import Interface
from lab import addresses as at
from lab.cluster import Cluster
from lab.host import write
from lab.network import tune
from lab.vpc import plan
from lab.vpc.router import Subnet
from lab.vpc.rules import listed

Access = Literal["public", "both", "private"]

API_SERVER_FLAGS = ("--endpoint-reconciler-type=none", "--enable-aggregator-routing")

RULES = f"""
table ip lab {{
    chain endpoint {{
        type nat hook prerouting priority dstnat;
        tcp dport 443 dnat to {at.API}
    }}
}}
"""


@dataclass(frozen=True)
class Endpoint:
    cluster: Cluster
    subnet: Subnet
    aws: Control

    @property
    def access(self) -> str:
        return (self.subnet.directory / "access").read_text()

    @property
    def _generation(self) -> int:
        return int((self.subnet.directory / "generation").read_text())

    @property
    def private_addresses(self) -> list[str]:
        """The API server calls from the first."""
        return [str(plan.MAIN_SUBNET[512 + 2 * self._generation + each]) for each in (0, 1)]

    @property
    def public_address(self) -> str:
        return str(plan.PUBLIC_ENDPOINTS[self._generation])

    def resolve(self, client: str) -> list[str]:
        inside = IPv4Address(client) in plan.PUBLIC
        private = self.access == "private" or (self.access == "both" and inside)
        return self.private_addresses if private else [self.public_address]

    def create(self) -> None:
        plane = self.cluster.cloud
        plane.create()
        tune(plane, forward=False)
        self.subnet.router.ip(
            "link add control master lan up type veth"
            f" peer name eth0 address {plan.CONTROL_PLANE_MAC} netns {plane.holder.pid}",
            "link set control type bridge_slave isolated on",
        )
        plane.ip("link set lo up", "link set eth0 up", f"address add {at.API}/32 dev lo")
        plane.nft(RULES)
        self._take_addresses(0)

    def _take_addresses(self, generation: int) -> None:
        write(self.subnet.directory / "generation", str(generation))
        self.cluster.cloud.ip(
            "address flush dev eth0",
            *(f"address add {each}/20 dev eth0" for each in self.private_addresses),
            f"route replace default via {plan.MAIN_SUBNET[1]}",
        )
        forward = f"{self.public_address} : {self.private_addresses[0]}"
        self.subnet.router.nft(f"add element ip vpc endpoints {{ {forward} }}\n")

    def describe(self) -> None:
        """Tell EC2 of the interfaces, which puts them in the cluster's security group."""
        for index, address in enumerate(self.private_addresses):
            interface = Interface(
                id=f"eni-0e45{index:013x}",
                vpc=plan.ID,
                instance="",
                mac=plan.CONTROL_PLANE_MAC,
                address=address,
                subnet=plan.subnet_id(plan.MAIN_SUBNET),
                groups=[plan.CLUSTER_GROUP],
                description=f"Amazon EKS {at.CLUSTER}",
            )
            self.aws.put_interface(interface)

    def set_public_access_cidrs(self, *cidrs: str) -> None:
        """What any other address sends to the public address vanishes."""
        chain = "ip vpc public_access_cidrs"
        outsiders = f"iifname internet ip daddr {plan.PUBLIC_ENDPOINTS} ip saddr != {listed(cidrs)}"
        self.subnet.router.nft(f"flush chain {chain}\nadd rule {chain} {outsiders} drop\n")
        self.aws.change_cluster(at.CLUSTER, public_access_cidrs=cidrs)

    def set_access(self, access: Access) -> None:
        """Going private resets the connections to the public address."""
        write(self.subnet.directory / "access", access)
        rules = "flush chain ip vpc endpoint\n"
        if access == "private":
            closed = f"ip daddr {plan.PUBLIC_ENDPOINTS} reject with tcp reset"
            rules += f"add rule ip vpc endpoint {closed}\n"
        self.subnet.router.nft(rules)
        self.aws.change_cluster(
            at.CLUSTER, public_access=access != "private", private_access=access != "public"
        )

    def move(self) -> None:
        """Replace every address, as an upgrade does. The old ones fall silent."""
        self._take_addresses(self._generation + 1)
        self.describe()
        self.publish()

    def publish(self) -> None:
        """Name the interfaces as the `kubernetes` Service's endpoints, whatever the access."""
        addresses = self.private_addresses
        ports = [{"name": "https", "port": 443}]
        old = {
            "apiVersion": "v1",
            "kind": "Endpoints",
            "metadata": {
                "name": "kubernetes",
                "labels": {"endpointslice.kubernetes.io/skip-mirror": "true"},
            },
            "subsets": [{"addresses": [{"ip": each} for each in addresses], "ports": ports}],
        }
        new = {
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {
                "name": "kubernetes",
                "labels": {"kubernetes.io/service-name": "kubernetes"},
            },
            "addressType": "IPv4",
            "endpoints": [
                {"addresses": [each], "conditions": {"ready": True}} for each in addresses
            ],
            "ports": ports,
        }
        self.cluster.apply(old, new)
