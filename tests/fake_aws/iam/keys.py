"""Access keys: who a signed request comes from, and what they may do."""

import base64
import secrets
from dataclasses import dataclass

from fake_aws.entities import AccessKey, Role, User
from fake_aws.iam import managed, policy
from fake_aws.names import WORLD, global_arn
from fake_aws.signing import MISMATCH, read_claim
from fake_aws.state import State
from fake_aws.wire import Problem, Refusal, Request

INVALID_TOKEN = "The security token included in the request is invalid."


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

    def require(self, action: str, resource: str, context: policy.Context | None = None) -> None:
        decision = policy.decide(managed.documents(self.identity), action, resource, context or {})
        if decision == "allowed":
            return
        why = f"because no identity-based policy allows the {action} action"
        if decision == "explicitDeny":
            why = "with an explicit deny in an identity-based policy"
        raise Refusal(
            Problem.DENIED,
            f"User: {self.arn} is not authorized to perform: {action} "
            f"on resource: {resource} {why}",
        )


def unique_id(prefix: str, length: int = 20) -> str:
    return (prefix + base64.b32encode(secrets.token_bytes(15)).decode())[:length]


def random_base64(size: int) -> str:
    return base64.b64encode(secrets.token_bytes(size)).decode()


def assume_role(state: State, role: Role, session: str, expires: float, client: str) -> Principal:
    # As long as a real token, and with the `+`, `/` and `=` that careless encoders get wrong.
    token = "IQoJ+/" + random_base64(601)[6:]
    secret = random_base64(30)
    key = AccessKey(
        unique_id("ASIA"),
        secret,
        role.partition,
        token,
        role.name,
        role.id,
        session,
        expires,
        client,
    )
    return Principal(state.access_keys.put(key.id, key), role)


def owner(state: State, key: AccessKey) -> Principal:
    if key.role is None:
        return Principal(key, state.users[key.user])
    role = state.roles.get(key.role)
    if role is None or role.id != key.role_id:
        raise Refusal(Problem.UNKNOWN_KEY, INVALID_TOKEN)
    return Principal(key, role)


def authenticate(state: State, request: Request, service: str) -> Principal:
    claim = read_claim(request, service)
    key = state.access_keys.get(claim.key_id)
    if key is None or (key.token, key.partition) != (claim.token, WORLD[request.region].partition):
        raise Refusal(Problem.UNKNOWN_KEY, INVALID_TOKEN)
    if not claim.made_with(key.secret):
        raise Refusal(Problem.BAD_SIGNATURE, MISMATCH)
    principal = owner(state, key)
    request.principal = principal.arn
    if key.expires is not None and request.arrived >= key.expires:
        raise Refusal(Problem.EXPIRED_KEY, "The security token included in the request is expired")
    return principal
