"""Everything that the fake remembers, in journals that outlive a restart."""

import hashlib
import json
import socket
import threading
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fake_aws.control import Bucket, Call, StoredObject
from fake_aws.names import arn
from fake_aws.network import (
    Ec2Instance,
    Interface,
    RouteTable,
    SecurityGroup,
    Snapshot,
    Subnet,
    Vpc,
)
from fake_aws.records import decode

if TYPE_CHECKING:
    from _typeshed import DataclassInstance


@dataclass(frozen=True)
class Role:
    name: str
    arn: str
    id: str
    policies: dict[str, Any]
    """The inline documents, by name."""
    trust: Any
    """None trusts every service."""
    max_session_seconds: int
    session_name_must_be_cn: bool
    partition: str


@dataclass(frozen=True)
class User:
    name: str
    arn: str
    id: str
    policies: dict[str, Any]


@dataclass(frozen=True)
class AccessKey:
    """A role's session, or a user's long-lived key."""

    id: str
    secret: str
    partition: str
    token: str | None = None
    role: str | None = None
    session: str = ""
    expires: float | None = None
    client: str = ""
    """The address that it was issued to."""
    user: str = ""
    """The user's ARN."""


@dataclass(frozen=True)
class Cluster:
    name: str
    region: str
    endpoint: str
    ca_pem: str
    version: str
    service_cidr: str
    remote_node_cidrs: list[str]
    remote_pod_cidrs: list[str]
    status: str
    created: float
    access: dict[str, dict[str, Any]]
    """The `kind` and `groups` of each access entry, by its principal's ARN."""
    public_access: bool = True
    private_access: bool = False
    public_access_cidrs: list[str] = field(default_factory=lambda: ["0.0.0.0/0"])
    vpc: str | None = None
    subnets: list[str] = field(default_factory=list)
    security_group: str | None = None
    authentication_mode: str = "API"
    ip_family: str = "ipv4"
    auto_mode: bool = False
    addons: list[str] = field(default_factory=list)

    @property
    def arn(self) -> str:
        return cluster_arn(self.region, self.name)


def cluster_arn(region: str, name: str) -> str:
    return arn("eks", region, f"cluster/{name}")


@dataclass(frozen=True)
class Activation:
    id: str
    code: str
    region: str
    role: str
    limit: int
    expires: float
    session_seconds: float


@dataclass(frozen=True)
class Instance:
    id: str
    activation_id: str
    fingerprint: str
    public_key: str
    created: float
    registered: bool = True
    must_rotate: bool = False
    key_rotations: int = 0
    heartbeats: int = 0
    last_heartbeat: float | None = None
    information: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class TrustAnchor:
    region: str
    certificate_pem: str
    key_pem: str


@dataclass(frozen=True)
class Profile:
    region: str
    role_arns: list[str]
    accept_session_name: bool
    duration_seconds: int


@dataclass(frozen=True)
class IssuedCertificate:
    session_seconds: float | None
    revoked: bool = False


@dataclass(frozen=True)
class RegistryLogin:
    access_key_id: str
    region: str
    expires: float


@dataclass(frozen=True)
class AddressPool:
    addresses: list[str]


@dataclass(frozen=True)
class Clock:
    skew: float


class Table[T: DataclassInstance](Mapping[str, T]):
    """Records by key, oldest first. Each write appends a line to the table's journal."""

    def __init__(self, path: Path, kind: type[T]) -> None:
        self._records: dict[str, T] = {}
        self._journal = path.open("a+b")
        self._journal.seek(0)
        written = self._journal.read()
        # A kill in the middle of a write leaves half a line, which was never acknowledged.
        complete = written[: written.rfind(b"\n") + 1]
        self._journal.truncate(len(complete))
        for line in complete.splitlines():
            key, members = json.loads(line)
            self._records[key] = decode(kind, members)

    def __getitem__(self, key: str) -> T:
        return self._records[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)

    def put(self, key: str, record: T) -> T:
        self._journal.write(json.dumps([key, asdict(record)]).encode() + b"\n")
        self._journal.flush()
        self._records[key] = record
        return record

    def change(self, key: str, **members: object) -> T:
        return self.put(key, replace(self[key], **members))


class State:
    """The tables. Hold `lock` while using any of them."""

    def __init__(self, directory: Path, router: Path | None = None) -> None:
        self._router = router
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.lock = threading.RLock()
        self.roles = Table(directory / "roles.jsonl", Role)
        self.users = Table(directory / "users.jsonl", User)
        """By ARN."""
        self.access_keys = Table(directory / "access-keys.jsonl", AccessKey)
        self.clusters = Table(directory / "clusters.jsonl", Cluster)
        self.activations = Table(directory / "activations.jsonl", Activation)
        self.instances = Table(directory / "instances.jsonl", Instance)
        self.anchors = Table(directory / "anchors.jsonl", TrustAnchor)
        self.profiles = Table(directory / "profiles.jsonl", Profile)
        self.certificates = Table(directory / "certificates.jsonl", IssuedCertificate)
        self.logins = Table(directory / "logins.jsonl", RegistryLogin)
        self.vpcs = Table(directory / "vpcs.jsonl", Vpc)
        self.subnets = Table(directory / "subnets.jsonl", Subnet)
        self.groups = Table(directory / "groups.jsonl", SecurityGroup)
        self.address_pools = Table(directory / "address-pools.jsonl", AddressPool)
        """By region."""
        self.ec2_instances = Table(directory / "ec2-instances.jsonl", Ec2Instance)
        self.route_tables = Table(directory / "route-tables.jsonl", RouteTable)
        self.interfaces = Table(directory / "interfaces.jsonl", Interface)
        self.buckets = Table(directory / "buckets.jsonl", Bucket)
        self.objects = Table(directory / "objects.jsonl", StoredObject)
        """By `BUCKET/KEY`."""
        self._contents = directory / "contents"
        self._contents.mkdir(exist_ok=True)
        self.clocks = Table(directory / "clocks.jsonl", Clock)
        self.calls = Table(directory / "calls.jsonl", Call)

    def skew(self, client: str) -> float:
        return self.clocks.get(client, Clock(0)).skew

    def find_role(self, name_or_arn: str) -> Role | None:
        """IAM role names are unique in an account, whatever their paths."""
        return self.roles.get(name_or_arn.rpartition("/")[2])

    def content_file(self, stored: StoredObject) -> Path:
        return self._contents / stored.sha256

    def put_object(self, bucket: str, key: str, content: bytes, acl: str = "") -> StoredObject:
        stored = StoredObject(hashlib.sha256(content).hexdigest(), len(content), acl)
        if all(each.sha256 != stored.sha256 for each in self.objects.values()):
            self.content_file(stored).write_bytes(content)
        return self.objects.put(f"{self.buckets[bucket].name}/{key}", stored)

    def set_route(self, table: str, destination: str, target: str | None) -> None:
        routes = {**self.route_tables[table].routes, destination: target}
        self.route_tables.change(table, routes={cidr: to for cidr, to in routes.items() if to})
        self.tell_router()

    def set_source_dest_check(self, interface: str, on: bool) -> None:
        self.interfaces.change(interface, source_dest_check=on)
        self.tell_router()

    def snapshot(self) -> Snapshot:
        return Snapshot(
            route_tables=list(self.route_tables.values()),
            subnets=list(self.subnets.values()),
            interfaces=list(self.interfaces.values()),
            security_groups=list(self.groups.values()),
            instances=list(self.ec2_instances.values()),
            addons=sorted({name for each in self.clusters.values() for name in each.addons}),
        )

    def tell_router(self) -> None:
        """Send the snapshot as one line of JSON, and wait for a line in answer."""
        if self._router:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect(str(self._router))
                connection.sendall(self.snapshot().to_json().encode() + b"\n")
                if not connection.recv(1):
                    raise ValueError("the router did not take the change")

    def instances_of(self, activation_id: str) -> list[Instance]:
        return [each for each in self.instances.values() if each.activation_id == activation_id]
