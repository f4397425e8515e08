"""Roles, users and their keys."""

import time
from typing import Any

from fake_aws import control, iam
from fake_aws.admin.base import Base
from fake_aws.entities import (
    AccessKey,
    Role,
)
from fake_aws.iam import identities, policy
from fake_aws.names import WORLD, global_arn


class Identities(Base):
    def put_role(
        self,
        name: str,
        region: str,
        actions: list[str],
        policies: list[Any] | None,
        **settings: Any,
    ) -> str:
        old = self._state.find_role(name)
        partition = WORLD[region].partition
        if old and old.partition != partition:
            raise ValueError(f"{old.arn} has that name already")
        if settings["trust"]:
            policy.check(settings["trust"], trust=True)
        role = Role(
            name=name.rpartition("/")[2],
            arn=global_arn("iam", partition, f"role/{name}"),
            partition=partition,
            id=old.id if old else iam.unique_id("AROA", 21),
            policies={"actions": policy.allowing(actions)}
            if policies is None
            else _named(policies),
            **settings,
        )
        return self._state.roles.put(role.name, role).arn

    def remove_role(self, name: str) -> None:
        self._state.roles.discard(self._role(name).name)

    def roles(self) -> list[str]:
        return [each.arn for each in self._state.roles.values()]

    def put_user(self, name: str, policies: list[Any], region: str) -> str:
        return identities.put_user(self._state, name, region, _named(policies)).arn

    def user_credentials(self, name: str, region: str) -> control.Credentials:
        user = identities.find_user(self._state, name, region)
        if user is None:
            raise KeyError(name)
        return _credentials(identities.user_key(self._state, user))

    def admin_credentials(self, region: str) -> control.Credentials:
        return self.user_credentials(identities.ADMIN, region)

    def role_credentials(self, role: str, session: str, seconds: float) -> control.Credentials:
        expires = time.time() + seconds
        return _credentials(
            iam.assume_role(self._state, self._role(role), session, expires, "").key
        )


def _named(documents: list[Any]) -> dict[str, Any]:
    for each in documents:
        policy.check(each)
    return {f"policy-{index}": each for index, each in enumerate(documents)}


def _credentials(key: AccessKey) -> control.Credentials:
    return control.Credentials(key.id, key.secret, key.token)
