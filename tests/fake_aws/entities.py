"""The records of the account that only the server sees."""

from dataclasses import dataclass, field
from typing import Any

from fake_aws.control import Delays
from fake_aws.names import arn
from fake_aws.network import Architecture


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
    managed: list[str] = field(default_factory=list)
    """The ARNs of its managed policies."""
    tags: dict[str, str] = field(default_factory=dict)
    created: float = 0
    known_from: float = 0
    """When the other services learn of it."""


@dataclass(frozen=True)
class InstanceProfile:
    name: str
    arn: str
    role: str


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
    role_id: str = ""
    session: str = ""
    expires: float | None = None
    client: str = ""
    """The address that it was issued to."""
    user: str = ""
    """The user's ARN."""


@dataclass(frozen=True)
class AccessPolicy:
    scope: dict[str, Any]
    honoured_from: float = 0


@dataclass(frozen=True)
class AccessEntry:
    kind: str
    groups: list[str]
    principal_id: str
    """A new role of the same ARN has another, and so gains nothing from the entry."""
    policies: dict[str, AccessPolicy] = field(default_factory=dict)
    """By ARN."""
    tags: dict[str, str] = field(default_factory=dict)
    honoured_from: float = 0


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
    access: dict[str, AccessEntry]
    """By the principal's ARN."""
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
class ClusterUpdate:
    id: str
    cluster: str
    """Its ARN."""
    type: str
    params: dict[str, str]
    changes: dict[str, Any]
    """The members of `Cluster` that it sets if it succeeds."""
    token: str | None
    created: float
    due: float
    status: str = "InProgress"
    error: str | None = None


@dataclass(frozen=True)
class Activation:
    id: str
    code: str
    region: str
    role: str
    limit: int
    expires: float
    session_seconds: float
    tags: dict[str, str] = field(default_factory=dict)
    """Its instances inherit them."""
    instance_name: str | None = None
    description: str | None = None
    created: float = 0
    deleted: bool = False
    """Its instances stay registered."""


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
class Image:
    id: str
    architecture: Architecture
    region: str


@dataclass(frozen=True)
class StackResource:
    name: str
    """The logical ID."""
    type: str
    id: str
    """The physical ID, which `Ref` gives."""
    attributes: dict[str, str]
    properties: dict[str, Any]
    """With the intrinsic functions resolved, and the stack's tags added."""
    metadata: Any
    needs: list[str]


@dataclass(frozen=True)
class Stack:
    id: str
    name: str
    region: str
    status: str
    template: str
    tags: dict[str, str]
    capabilities: list[str]
    caller: str
    """The ID of the access key that began the latest operation."""
    tokens: list[str | None]
    """Each operation's ClientRequestToken."""
    created: float
    on_failure: str = "ROLLBACK"
    reason: str | None = None
    updated: float | None = None
    deleted: float | None = None
    previous_template: str = ""
    previous_tags: dict[str, str] = field(default_factory=dict)
    outputs: dict[str, str] = field(default_factory=dict)
    resources: dict[str, StackResource] = field(default_factory=dict)
    replaced: list[StackResource] = field(default_factory=list)
    """Those that still exist beside their successors."""


@dataclass(frozen=True)
class Failure:
    message: str


@dataclass(frozen=True)
class Settings:
    delays: Delays = field(default_factory=Delays)
    page_size: int | None = None


@dataclass(frozen=True)
class Clock:
    skew: float
