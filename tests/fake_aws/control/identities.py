"""Roles, users and their keys."""

from collections.abc import Mapping, Sequence
from typing import Any

from fake_aws.control.connection import Connection
from fake_aws.control.records import (
    NODE_ACTIONS,
    Credentials,
)
from fake_aws.names import DEFAULT_REGION


class Identities(Connection):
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

    def remove_role(self, name: str) -> None:
        """Its sessions and access entries die, even if a role of that name is made again."""
        self._call("remove_role", name=name)

    def roles(self) -> list[str]:
        """Their ARNs."""
        return list(self._call("roles"))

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
