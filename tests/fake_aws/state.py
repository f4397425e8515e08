"""Everything that the fake remembers, in journals that outlive a restart."""

import hashlib
import json
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from fake_aws.control import Bucket, Call, Delays, StackEvent, StoredObject
from fake_aws.entities import (
    AccessKey,
    Activation,
    AddressPool,
    Clock,
    Cluster,
    ClusterUpdate,
    Failure,
    Image,
    Instance,
    InstanceProfile,
    IssuedCertificate,
    Profile,
    RegistryLogin,
    Role,
    Settings,
    Stack,
    TrustAnchor,
    User,
)
from fake_aws.network import (
    Address,
    Ec2Instance,
    Interface,
    PrefixList,
    RouteTable,
    SecurityGroup,
    Snapshot,
    Subnet,
    Vpc,
)
from fake_aws.records import decode

if TYPE_CHECKING:
    from _typeshed import DataclassInstance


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
            if members is None:
                del self._records[key]
            else:
                self._records[key] = decode(kind, members)

    def __getitem__(self, key: str) -> T:
        return self._records[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)

    def put(self, key: str, record: T) -> T:
        self._append(key, asdict(record))
        self._records[key] = record
        return record

    def change(self, key: str, **members: object) -> T:
        return self.put(key, replace(self[key], **members))

    def discard(self, key: str) -> T | None:
        if key in self:
            self._append(key, None)
        return self._records.pop(key, None)

    def _append(self, key: str, members: object) -> None:
        self._journal.write(json.dumps([key, members]).encode() + b"\n")
        self._journal.flush()


class State:
    """The tables. Hold `lock` while using any of them."""

    def __init__(self, directory: Path, router: Path | None = None) -> None:
        self._router = router
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.lock = threading.RLock()
        self.roles = Table(directory / "roles.jsonl", Role)
        self.instance_profiles = Table(directory / "instance-profiles.jsonl", InstanceProfile)
        self.users = Table(directory / "users.jsonl", User)
        """By ARN."""
        self.access_keys = Table(directory / "access-keys.jsonl", AccessKey)
        self.clusters = Table(directory / "clusters.jsonl", Cluster)
        self.cluster_updates = Table(directory / "cluster-updates.jsonl", ClusterUpdate)
        self.activations = Table(directory / "activations.jsonl", Activation)
        self.instances = Table(directory / "instances.jsonl", Instance)
        self.anchors = Table(directory / "anchors.jsonl", TrustAnchor)
        self.profiles = Table(directory / "profiles.jsonl", Profile)
        self.certificates = Table(directory / "certificates.jsonl", IssuedCertificate)
        self.logins = Table(directory / "logins.jsonl", RegistryLogin)
        self.vpcs = Table(directory / "vpcs.jsonl", Vpc)
        self.subnets = Table(directory / "subnets.jsonl", Subnet)
        self.prefix_lists = Table(directory / "prefix-lists.jsonl", PrefixList)
        self.groups = Table(directory / "groups.jsonl", SecurityGroup)
        self.address_pools = Table(directory / "address-pools.jsonl", AddressPool)
        """By region."""
        self.addresses = Table(directory / "addresses.jsonl", Address)
        self.images = Table(directory / "images.jsonl", Image)
        self.ec2_instances = Table(directory / "ec2-instances.jsonl", Ec2Instance)
        self.route_tables = Table(directory / "route-tables.jsonl", RouteTable)
        self.interfaces = Table(directory / "interfaces.jsonl", Interface)
        self.buckets = Table(directory / "buckets.jsonl", Bucket)
        self.objects = Table(directory / "objects.jsonl", StoredObject)
        """By `BUCKET/KEY`."""
        self._contents = directory / "contents"
        self._contents.mkdir(exist_ok=True)
        self.stacks = Table(directory / "stacks.jsonl", Stack)
        self.events = Table(directory / "events.jsonl", StackEvent)
        self.busy_stacks: set[str] = set()
        """Those that have a worker."""
        self.failures = Table(directory / "failures.jsonl", Failure)
        """By the cluster's ARN or the resource's logical ID whose next change is to fail."""
        self._settings = Table(directory / "settings.jsonl", Settings)
        self.clocks = Table(directory / "clocks.jsonl", Clock)
        self.calls = Table(directory / "calls.jsonl", Call)

    @property
    def settings(self) -> Settings:
        return self._settings.get("", Settings())

    @settings.setter
    def settings(self, settings: Settings) -> None:
        self._settings.put("", settings)

    @property
    def delays(self) -> Delays:
        return self.settings.delays

    def at(self, moment: float, action: Callable[[], None]) -> None:
        """Run `action` under the lock at that time, or before returning if that has passed."""

        def locked() -> None:
            with self.lock:
                action()

        if moment <= time.time():
            return locked()
        timer = threading.Timer(moment - time.time(), locked)
        timer.daemon = True
        return timer.start()

    def skew(self, client: str) -> float:
        return self.clocks.get(client, Clock(0)).skew

    def find_role(self, name_or_arn: str) -> Role | None:
        """IAM role names are unique in an account, whatever their paths."""
        return self.roles.get(name_or_arn.rpartition("/")[2])

    def content_file(self, stored: StoredObject) -> Path:
        return self._contents / stored.sha256

    def put_object(self, bucket: str, key: str, content: bytes, acl: str = "") -> StoredObject:
        stored = StoredObject(hashlib.sha256(content).hexdigest(), len(content), acl, time.time())
        if all(each.sha256 != stored.sha256 for each in self.objects.values()):
            self.content_file(stored).write_bytes(content)
        return self.objects.put(f"{self.buckets[bucket].name}/{key}", stored)

    def objects_of(self, bucket: str) -> dict[str, StoredObject]:
        prefix = f"{self.buckets[bucket].name}/"
        everything = sorted(self.objects.items())
        return {at.removeprefix(prefix): each for at, each in everything if at.startswith(prefix)}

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
