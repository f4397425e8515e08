"""Access keys: who a signed request comes from, and what they may do."""

import base64
import secrets
from dataclasses import dataclass
from typing import Any

from fake_aws import policy
from fake_aws.names import WORLD, global_arn
from fake_aws.signing import MISMATCH, read_claim
from fake_aws.state import AccessKey, Role, State, User
from fake_aws.wire import Problem, Refusal, Request

ADMIN = "admin"


@dataclass(frozen=True)
class Principal:
    key: AccessKey
    identity: Role | User

    @property
    def arn(self) -> str:
        if isinstance(self.identity, User):
            return self.identity.arn
        session = f"assumed-role/{self.identity.name}/{self.key.session}"
        return global_arn("sts", self.key.partition, session)

    @property
    def user_id(self) -> str:
        return ":".join(filter(None, (self.identity.id, self.key.session)))

    def require(self, action: str, resource: str) -> None:
        if policy.decide(self.identity.policies.values(), action, resource, {}) != "allowed":
            raise Refusal(
                Problem.DENIED,
                f"User: {self.arn} is not authorized to perform: {action} on resource: {resource} "
                f"because no identity-based policy allows the {action} action",
            )


def unique_id(prefix: str, length: int = 20) -> str:
    return (prefix + base64.b32encode(secrets.token_bytes(15)).decode())[:length]


def random_base64(size: int) -> str:
    return base64.b64encode(secrets.token_bytes(size)).decode()


def put_user(state: State, name: str, region: str, policies: dict[str, Any]) -> User:
    arn = user_arn(name, region)
    old = state.users.get(arn)
    return state.users.put(arn, User(name, arn, old.id if old else unique_id("AIDA", 21), policies))


def user_arn(name: str, region: str) -> str:
    return global_arn("iam", WORLD[region].partition, f"user/{name}")


def find_user(state: State, name: str, region: str) -> User | None:
    """The administrator is made when first asked for."""
    user = state.users.get(user_arn(name, region))
    if user is None and name == ADMIN:
        return put_user(state, ADMIN, region, {"all": policy.allowing(["*"])})
    return user


def user_key(state: State, user: User) -> AccessKey:
    for key in state.access_keys.values():
        if key.user == user.arn:
            return key
    key = AccessKey(unique_id("AKIA"), random_base64(30), user.arn.split(":")[1], user=user.arn)
    return state.access_keys.put(key.id, key)


def admin_key(state: State, region: str) -> AccessKey:
    admin = find_user(state, ADMIN, region)
    assert admin
    return user_key(state, admin)


def assume_role(state: State, role: Role, session: str, expires: float, client: str) -> Principal:
    # As long as a real token, and with the `+`, `/` and `=` that careless encoders get wrong.
    token = "IQoJ+/" + random_base64(601)[6:]
    secret = random_base64(30)
    key = AccessKey(
        unique_id("ASIA"), secret, role.partition, token, role.name, session, expires, client
    )
    return Principal(state.access_keys.put(key.id, key), role)


def owner(state: State, key: AccessKey) -> Principal:
    return Principal(key, state.users[key.user] if key.role is None else state.roles[key.role])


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
