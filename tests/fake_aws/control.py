"""The client of the control socket, through which tests set up and observe the fake.

The wire format is one line of JSON each way. This module needs only the standard library.
"""

import json
import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from fake_aws.names import DEFAULT_REGION
from fake_aws.network import Interface, RouteTable, SecurityGroup, Snapshot, Subnet, Vpc
from fake_aws.records import decode

NODE_ACTIONS = (
    "ecr:BatchGetImage",
    "ecr:GetAuthorizationToken",
    "ecr:GetDownloadUrlForLayer",
    "eks:DescribeCluster",
    "eks:ListAccessEntries",
    "ssm:DeregisterManagedInstance",
    "ssm:DescribeInstanceInformation",
    "ssm:UpdateInstanceInformation",
)
"""What the documented hybrid node role may do, of the calls that the fake serves."""

KeyType = Literal["rsa", "p256", "p384"]
KeyFormat = Literal["pkcs1", "sec1", "pkcs8"]
Acls = Literal["disabled", "blocked", "allowed"]
FaultMode = Literal[
    "fail", "throttle", "deny", "time-out", "hold", "drop", "apply-then-hold", "apply-then-drop"
]


class ControlError(Exception):
    """The fake refused a control request."""


@dataclass(frozen=True)
class Credentials:
    access_key_id: str
    secret_access_key: str
    session_token: str | None

    def environment(self) -> dict[str, str]:
        variables = {
            "AWS_ACCESS_KEY_ID": self.access_key_id,
            "AWS_SECRET_ACCESS_KEY": self.secret_access_key,
        }
        if self.session_token:
            variables["AWS_SESSION_TOKEN"] = self.session_token
        return variables


@dataclass(frozen=True)
class Activation:
    id: str
    code: str
    region: str
    registrations: int


@dataclass(frozen=True)
class Instance:
    id: str
    activation_id: str
    fingerprint: str
    public_key: str
    """Base64 SubjectPublicKeyInfo, as it was uploaded."""
    key_rotations: int
    heartbeats: int
    information: dict[str, str]
    """The body of the latest heartbeat."""
    registered: bool


@dataclass(frozen=True)
class Certificate:
    serial: int
    certificate_pem: str
    chain_pem: str
    """The intermediates, nearest first. Empty when the anchor signed the certificate."""
    key_pem: str


@dataclass(frozen=True)
class Bucket:
    name: str
    region: str = DEFAULT_REGION
    public: bool = False
    """Whether its policy lets anyone read its objects."""
    acls: Acls = "disabled"
    """`disabled` is AWS's default. `blocked` takes ACLs, but no public one."""
    locked: bool = False
    """With a default retention, an upload must carry a checksum."""


@dataclass(frozen=True)
class StoredObject:
    sha256: str
    size: int
    acl: str
    """The canned ACL that it was uploaded with, if any."""


@dataclass(frozen=True)
class Call:
    time: float
    client: str
    host: str
    region: str
    operation: str
    principal: str
    """The ARN or instance ID that was authenticated, if any."""
    status: int
    """The HTTP status, or 0 if a fault cut the connection before the call was applied."""
    error: str
    """The error code, or empty on success."""
    message: str
    user_agent: str


class Control:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)

    def wait_until_ready(self, timeout: float = 30) -> int:
        """Wait for both listeners, and return the HTTPS port."""
        deadline = time.monotonic() + timeout
        while True:
            try:
                return int(self._call("port"))
            except (FileNotFoundError, ConnectionError):
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.02)

    def put_role(
        self,
        name: str,
        actions: Sequence[str] = NODE_ACTIONS,
        *,
        policies: Sequence[Mapping[str, Any]] | None = None,
        trust: Mapping[str, Any] | None = None,
        max_session_seconds: int = 3600,
        session_name_must_be_cn: bool = True,
        region: str = DEFAULT_REGION,
    ) -> str:
        """Create or replace a role, and return its ARN. Sessions feel a change at once.

        `name` may carry a path (`team/node`), and an action may carry `*`. `region` chooses
        the partition, but two partitions cannot share a role's name. `policies` are documents
        that take the place of `actions`. With no `trust` policy, any service may assume it.
        """
        return str(
            self._call(
                "put_role",
                name=name,
                actions=list(actions),
                policies=policies,
                trust=trust,
                max_session_seconds=max_session_seconds,
                session_name_must_be_cn=session_name_must_be_cn,
                region=region,
            )
        )

    def put_user(
        self, name: str, policies: Sequence[Mapping[str, Any]], *, region: str = DEFAULT_REGION
    ) -> str:
        """Create a user or replace their policy documents, and return their ARN."""
        return str(self._call("put_user", name=name, policies=policies, region=region))

    def user_credentials(self, name: str, *, region: str = DEFAULT_REGION) -> Credentials:
        """A user's one long-lived key."""
        return Credentials(**self._call("user_credentials", name=name, region=region))

    def admin_credentials(self, *, region: str = DEFAULT_REGION) -> Credentials:
        """The long-lived key of the user `admin`, who may do everything in that partition."""
        return Credentials(**self._call("admin_credentials", region=region))

    def role_credentials(self, role: str, session: str, *, seconds: float = 3600) -> Credentials:
        """A session of a role, given by name or ARN, without SSM or Roles Anywhere."""
        answer = self._call("role_credentials", role=role, session=session, seconds=seconds)
        return Credentials(**answer)

    def put_cluster(
        self,
        name: str,
        *,
        endpoint: str,
        ca_pem: str,
        version: str,
        region: str = DEFAULT_REGION,
        service_cidr: str = "10.100.0.0/16",
        remote_node_cidrs: Sequence[str] = (),
        remote_pod_cidrs: Sequence[str] = (),
        status: str = "ACTIVE",
    ) -> None:
        """Create or replace a cluster, keeping its access entries. `version` is like `1.34`."""
        self._call(
            "put_cluster",
            name=name,
            endpoint=endpoint,
            ca_pem=ca_pem,
            version=version,
            region=region,
            service_cidr=service_cidr,
            remote_node_cidrs=list(remote_node_cidrs),
            remote_pod_cidrs=list(remote_pod_cidrs),
            status=status,
        )

    def change_cluster(self, name: str, *, region: str = DEFAULT_REGION, **changes: object) -> None:
        """Set some of `put_cluster`'s settings, or any other member of `state.Cluster`.

        Those are `authentication_mode`, `ip_family`, `auto_mode`, `addons`, `vpc`, `subnets`,
        `security_group`, `public_access`, `public_access_cidrs` and `private_access`.
        """
        self._call("change_cluster", name=name, region=region, **changes)

    def cluster(self, name: str, *, region: str = DEFAULT_REGION) -> dict[str, Any]:
        """Its settings, and under `access` its access entries."""
        return dict(self._call("cluster", name=name, region=region))

    def add_access_entry(
        self,
        cluster: str,
        role: str,
        *,
        kind: Literal["HYBRID_LINUX", "STANDARD"] = "HYBRID_LINUX",
        groups: Sequence[str] = (),
        administrator: bool = False,
        region: str = DEFAULT_REGION,
    ) -> None:
        """Let a role or a user, given by name or ARN, into a cluster.

        `groups` and `administrator` (AmazonEKSClusterAdminPolicy) are for STANDARD entries.
        """
        self._call(
            "add_access_entry",
            cluster=cluster,
            role=role,
            kind=kind,
            groups=list(groups),
            administrator=administrator,
            region=region,
        )

    def remove_access_entry(self, cluster: str, role: str, *, region: str = DEFAULT_REGION) -> None:
        self._call("remove_access_entry", cluster=cluster, role=role, region=region)

    def create_activation(
        self,
        role: str,
        *,
        region: str = DEFAULT_REGION,
        limit: int = 10,
        expires_in: float = 86400,
        session_seconds: float = 3600,
    ) -> Activation:
        """A negative `expires_in` gives an expired activation, and `limit=0` a used-up one."""
        answer = self._call(
            "create_activation",
            role=role,
            region=region,
            limit=limit,
            expires_in=expires_in,
            session_seconds=session_seconds,
        )
        return Activation(**answer)

    def activation(self, activation_id: str) -> Activation:
        return Activation(**self._call("activation", activation_id=activation_id))

    def instance(self, instance_id: str) -> Instance:
        return Instance(**self._call("instance", instance_id=instance_id))

    def instances(self, activation_id: str) -> list[Instance]:
        """Every instance that an activation has registered, oldest first."""
        return [Instance(**each) for each in self._call("instances", activation_id=activation_id)]

    def request_key_rotation(self, instance_id: str) -> None:
        """Set `UpdateKeyPair` in the instance's role tokens until it uploads a new key."""
        self._call("request_key_rotation", instance_id=instance_id)

    def deregister_instance(self, instance_id: str) -> None:
        self._call("deregister_instance", instance_id=instance_id)

    def create_trust_anchor(self, *, region: str = DEFAULT_REGION) -> str:
        """Make a CA, trust it, and return the anchor's ARN."""
        return str(self._call("create_trust_anchor", region=region))

    def create_profile(
        self,
        roles: Sequence[str],
        *,
        region: str = DEFAULT_REGION,
        accept_session_name: bool = True,
        duration_seconds: int = 3600,
    ) -> str:
        """Make a Roles Anywhere profile for roles given by name or ARN, and return its ARN."""
        return str(
            self._call(
                "create_profile",
                roles=list(roles),
                region=region,
                accept_session_name=accept_session_name,
                duration_seconds=duration_seconds,
            )
        )

    def issue_certificate(
        self,
        anchor_arn: str,
        common_name: str,
        *,
        key_type: KeyType = "p256",
        key_format: KeyFormat = "pkcs8",
        intermediates: int = 0,
        valid_from: float = -86400,
        valid_until: float = 30 * 86400,
        serial: int | None = None,
        session_seconds: float | None = None,
    ) -> Certificate:
        """Issue a certificate and key under an anchor's CA.

        Validity is in seconds from now. The default serial is 159 random bits long.
        `session_seconds` cuts this certificate's sessions shorter than AWS would allow.
        """
        answer = self._call(
            "issue_certificate",
            anchor_arn=anchor_arn,
            common_name=common_name,
            key_type=key_type,
            key_format=key_format,
            intermediates=intermediates,
            valid_from=valid_from,
            valid_until=valid_until,
            serial=serial,
            session_seconds=session_seconds,
        )
        return Certificate(**answer)

    def revoke_certificate(self, serial: int) -> None:
        """Refuse new sessions. Those already granted last until they expire, as on AWS."""
        self._call("revoke_certificate", serial=serial)

    def put_vpc(self, vpc: Vpc) -> None:
        self._call("put_vpc", **asdict(vpc))

    def put_subnet(self, subnet: Subnet) -> None:
        self._call("put_subnet", **asdict(subnet))

    def put_security_group(self, group: SecurityGroup) -> None:
        self._call("put_security_group", **asdict(group))

    def set_address_pool(self, addresses: Sequence[str], *, region: str = DEFAULT_REGION) -> None:
        """A new Elastic IP is the first of these that is free."""
        self._call("set_address_pool", addresses=list(addresses), region=region)

    def network(self) -> Snapshot:
        """What the router was last told, or would have been."""
        return decode(Snapshot, self._call("network"))

    def put_route_table(self, table: RouteTable) -> None:
        self._call("put_route_table", **asdict(table))

    def routes(self, table: str) -> dict[str, str]:
        return dict(self._call("routes", table=table))

    def set_route(self, table: str, destination: str, target: str | None) -> None:
        """Create, replace or, with no target, delete a route. The call log does not show it."""
        self._call("set_route", table=table, destination=destination, target=target)

    def put_interface(self, interface: Interface) -> None:
        self._call("put_interface", **asdict(interface))

    def set_source_dest_check(self, interface: str, on: bool) -> None:
        self._call("set_source_dest_check", interface=interface, on=on)

    def put_bucket(self, bucket: Bucket) -> None:
        """Create a bucket or change its settings, keeping its objects."""
        self._call("put_bucket", **asdict(bucket))

    def put_object(self, bucket: str, key: str, text: str) -> None:
        self._call("put_object", bucket=bucket, key=key, text=text)

    def objects(self, bucket: str) -> dict[str, StoredObject]:
        """By key."""
        answer = self._call("objects", bucket=bucket)
        return {key: StoredObject(**each) for key, each in answer.items()}

    def set_clock_skew(self, client: str, seconds: float) -> None:
        """Run the fake's clock ahead (or behind, if negative) for one client address."""
        self._call("set_clock_skew", client=client, seconds=seconds)

    def calls(
        self, operation: str | None = None, *, client: str | None = None, since: float = 0
    ) -> list[Call]:
        """The call log, oldest first. `since` is a `time.time()`."""
        answer = self._call("calls", operation=operation, client=client, since=since)
        return [Call(**each) for each in answer]

    def issued_secrets(self, client: str) -> dict[str, list[str]]:
        """Every `secret key`, `session token` and `ECR password` that an address was given."""
        return dict(self._call("issued_secrets", client=client))

    def add_fault(
        self, operation: str, mode: FaultMode, *, client: str | None = None, times: int | None = 1
    ) -> int:
        """Disturb the next `times` calls (all of them if None), and return the fault's ID.

        `operation` is a name from the call log, or `*`. A held call goes on when its fault is
        removed.
        """
        answer = self._call("add_fault", operation=operation, mode=mode, client=client, times=times)
        return int(answer)

    def wait_for_fault(self, fault: int, *, hits: int = 1, timeout: float = 60) -> None:
        """Wait until a fault has hit `hits` calls; for `apply-then-*`, after their effect."""
        self._call("wait_for_fault", fault=fault, hits=hits, timeout=timeout)

    def faults_for_all(self) -> list[str]:
        """The operations of the faults that are not spent, and not limited to one client."""
        return list(self._call("faults_for_all"))

    def remove_fault(self, fault: int) -> None:
        self._call("remove_fault", fault=fault)

    def _call(self, method: str, **arguments: object) -> Any:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(self.path))
            connection.sendall(json.dumps([method, arguments]).encode() + b"\n")
            with connection.makefile("rb") as stream:
                line = stream.readline()
        if not line:
            raise ConnectionResetError(f"the fake AWS hung up during {method}")
        answer = json.loads(line)
        if "error" in answer:
            raise ControlError(f"{method}: {answer['error']}")
        return answer["result"]
