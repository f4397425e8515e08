"""What tests give to the control client, and get from it."""

from dataclasses import dataclass, field
from typing import Literal

from fake_aws.names import DEFAULT_REGION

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
    role: str
    limit: int
    expires: float
    tags: dict[str, str]
    instance_name: str | None
    deleted: bool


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
    modified: float = field(default=0, compare=False)


@dataclass(frozen=True)
class StackEvent:
    id: str
    stack: str
    time: float
    name: str
    """The logical ID, or the stack's own name."""
    type: str
    physical_id: str
    status: str
    reason: str | None
    token: str | None


@dataclass(frozen=True)
class Stack:
    id: str
    status: str
    reason: str | None
    template: str
    tags: dict[str, str]
    outputs: dict[str, str]
    resources: dict[str, str]
    """The physical IDs, by logical ID."""
    events: list[StackEvent]
    """Oldest first."""


@dataclass(frozen=True)
class Delays:
    """In seconds. What a test sets up through `Control` takes effect at once."""

    role: float = 0
    """Until EKS, SSM and instance profiles know of a new role."""
    access: float = 0
    """Until the webhook honours a new access entry or access policy."""
    registration: float = 0
    """Until a new managed instance gets a role token."""
    cluster_update: float = 0
    resource: float = 0
    """For each step of a stack. Resources that do not need each other share a step."""

    @staticmethod
    def all(seconds: float) -> "Delays":
        return Delays(seconds, seconds, seconds, seconds, seconds)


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
