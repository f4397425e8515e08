"""Access keys: who a signed request comes from, and what they may do."""

import base64
import secrets
from dataclasses import dataclass
from fnmatch import fnmatchcase

from fake_aws.names import WORLD, global_arn
from fake_aws.signing import MISMATCH, read_claim
from fake_aws.state import AccessKey, Role, State
from fake_aws.wire import Problem, Refusal, Request

ADMIN_ID = "AIDALABADMINISTRATOR2"


@dataclass(frozen=True)
class Principal:
    key: AccessKey
    role: Role | None
    """None for the administrator."""

    @property
    def arn(self) -> str:
        if self.role is None:
            return global_arn("iam", self.key.partition, "user/admin")
        session = f"assumed-role/{self.role.name}/{self.key.session}"
        return global_arn("sts", self.key.partition, session)

    @property
    def user_id(self) -> str:
        return ADMIN_ID if self.role is None else f"{self.role.id}:{self.key.session}"

    def require(self, action: str, resource: str) -> None:
        allowed = ["*"] if self.role is None else self.role.actions
        if not any(fnmatchcase(action.lower(), pattern.lower()) for pattern in allowed):
            raise Refusal(
                Problem.DENIED,
                f"User: {self.arn} is not authorized to perform: {action} on resource: {resource} "
                f"because no identity-based policy allows the {action} action",
            )


def unique_id(prefix: str, length: int = 20) -> str:
    return (prefix + base64.b32encode(secrets.token_bytes(15)).decode())[:length]


def random_base64(size: int) -> str:
    return base64.b64encode(secrets.token_bytes(size)).decode()


def admin_key(state: State, region: str) -> AccessKey:
    partition = WORLD[region].partition
    for key in state.access_keys.values():
        if key.role is None and key.partition == partition:
            return key
    key = AccessKey(unique_id("AKIA"), random_base64(30), partition)
    return state.access_keys.put(key.id, key)


def assume_role(state: State, role: Role, session: str, expires: float, client: str) -> Principal:
    # As long as a real token, and with the `+`, `/` and `=` that careless encoders get wrong.
    token = "IQoJ+/" + random_base64(601)[6:]
    secret = random_base64(30)
    key = AccessKey(
        unique_id("ASIA"), secret, role.partition, token, role.name, session, expires, client
    )
    return Principal(state.access_keys.put(key.id, key), role)


def owner(state: State, key: AccessKey) -> Principal:
    return Principal(key, None if key.role is None else state.roles[key.role])


def authenticate(state: State, request: Request, service: str) -> Principal:
    claim = read_claim(request, service)
    key = state.access_keys.get(claim.key_id)
    if key is None or (key.token, key.partition) != (claim.token, WORLD[request.region].partition):
        raise Refusal(Problem.UNKNOWN_KEY, "The security token included in the request is invalid.")
    if not claim.made_with(key.secret):
        raise Refusal(Problem.BAD_SIGNATURE, MISMATCH)
    principal = owner(state, key)
    request.principal = principal.arn
    if key.expires is not None and request.arrived >= key.expires:
        raise Refusal(Problem.EXPIRED_KEY, "The security token included in the request is expired")
    return principal
