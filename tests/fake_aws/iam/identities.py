"""Roles and users, as the other services find them."""

import time
from typing import Any

from fake_aws.entities import AccessKey, Role, User
from fake_aws.iam import policy
from fake_aws.iam.keys import random_base64, unique_id
from fake_aws.names import ACCOUNT, WORLD, arn, global_arn
from fake_aws.state import State

ADMIN = "admin"


def put_user(state: State, name: str, region: str, policies: dict[str, Any]) -> User:
    key = _user_arn(name, region)
    old = state.users.get(key)
    return state.users.put(key, User(name, key, old.id if old else unique_id("AIDA", 21), policies))


def find_user(state: State, name: str, region: str) -> User | None:
    """The administrator is made when first asked for."""
    return admin(state, region) if name == ADMIN else state.users.get(_user_arn(name, region))


def admin(state: State, region: str) -> User:
    user = state.users.get(_user_arn(ADMIN, region))
    return user or put_user(state, ADMIN, region, {"all": policy.allowing(["*"])})


def user_key(state: State, user: User) -> AccessKey:
    for key in state.access_keys.values():
        if key.user == user.arn:
            return key
    key = AccessKey(unique_id("AKIA"), random_base64(30), user.arn.split(":")[1], user=user.arn)
    return state.access_keys.put(key.id, key)


def by_arn(state: State, identity_arn: str) -> Role | User | None:
    """A role's ARN must have its path."""
    role = state.find_role(identity_arn)
    return role if role and role.arn == identity_arn else state.users.get(identity_arn)


def is_new(identity: Role | User | None) -> bool:
    """Whether it has yet to spread from IAM to the other services."""
    return isinstance(identity, Role) and time.time() < identity.known_from


def trusts(role: Role, service: str, region: str) -> bool:
    context = {"aws:SourceAccount": ACCOUNT, "aws:SourceArn": arn(service, region, "*")}
    return role.trust is None or policy.trusts(role.trust, f"{service}.amazonaws.com", context)


def _user_arn(name: str, region: str) -> str:
    return global_arn("iam", WORLD[region].partition, f"user/{name}")
