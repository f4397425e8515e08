"""A VPC's objects, and the snapshot of them that the lab follows.

This module needs only the standard library.
"""

import json
from dataclasses import asdict, dataclass, field
from typing import Literal

from fake_aws.names import DEFAULT_REGION
from fake_aws.records import decode

LOCAL = "local"
ANY_PROTOCOL = "-1"

Architecture = Literal["x86_64", "arm64"]


@dataclass(frozen=True)
class Vpc:
    id: str
    cidrs: list[str]
    """The primary range comes first."""
    region: str = DEFAULT_REGION


@dataclass(frozen=True)
class Subnet:
    id: str
    vpc: str
    cidr: str
    zone: str
    pool: str = ""
    """The part of `cidr` in which a new interface gets the lowest free address. By default all."""
    map_public_ip: bool = False
    tags: dict[str, str] = field(default_factory=dict)
    region: str = DEFAULT_REGION


@dataclass(frozen=True)
class RouteTable:
    id: str
    vpc: str
    routes: dict[str, str]
    """By CIDR or prefix list: `local`, or the ID of an interface or a gateway."""
    subnets: list[str] = field(default_factory=list)
    """Those that are associated with it explicitly."""
    main: bool = False
    """Whether it serves the VPC's subnets that have no association."""
    region: str = DEFAULT_REGION


@dataclass(frozen=True)
class PrefixList:
    id: str
    cidrs: list[str]
    region: str = DEFAULT_REGION


@dataclass(frozen=True)
class Interface:
    id: str
    vpc: str
    instance: str
    """Empty while it is attached to none."""
    mac: str
    address: str
    prefixes: list[str] = field(default_factory=list)
    source_dest_check: bool = True
    subnet: str = ""
    groups: list[str] = field(default_factory=list)
    public_address: str | None = None
    description: str = ""
    tags: dict[str, str] = field(default_factory=dict)
    region: str = DEFAULT_REGION


@dataclass(frozen=True)
class Address:
    """An Elastic IP."""

    id: str
    address: str
    association: str | None = None
    interface: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    region: str = DEFAULT_REGION


@dataclass(frozen=True)
class Rule:
    """Admits traffic from, or to, either `cidr` or the interfaces in `group`."""

    protocol: str = ANY_PROTOCOL
    """`tcp`, `udp`, `icmp`, another protocol's number, or `-1`."""
    from_port: int = -1
    to_port: int = -1
    """For ICMP these are the type and the code. -1 is any."""
    cidr: str | None = None
    group: str | None = None
    description: str = field(default="", compare=False)
    id: str = field(default="", compare=False)
    """The fake gives one to a rule that has none."""


@dataclass(frozen=True)
class SecurityGroup:
    id: str
    vpc: str
    name: str
    ingress: list[Rule] = field(default_factory=list)
    egress: list[Rule] = field(default_factory=lambda: [Rule(cidr="0.0.0.0/0")])
    description: str = ""
    tags: dict[str, str] = field(default_factory=dict)
    region: str = DEFAULT_REGION


@dataclass(frozen=True)
class Ec2Instance:
    id: str
    interface: str
    role: str | None
    """The name of the role in its instance profile."""
    image: str
    architecture: Architecture
    user_data: str
    """Decoded. It can change while the instance is stopped, and is then not run again."""
    state: Literal["running", "stopped"] = "running"
    type: str = ""
    tags: dict[str, str] = field(default_factory=dict)
    region: str = DEFAULT_REGION


@dataclass(frozen=True)
class Snapshot:
    """All that the lab must make true. What has been deleted or terminated is absent."""

    route_tables: list[RouteTable]
    subnets: list[Subnet]
    interfaces: list[Interface]
    security_groups: list[SecurityGroup]
    instances: list[Ec2Instance]
    addons: list[str]
    """The names of the EKS add-ons of all clusters."""

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def from_json(line: str | bytes) -> "Snapshot":
        return decode(Snapshot, json.loads(line))
