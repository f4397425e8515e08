"""What the parts of `Admin` share."""

from fake_aws.entities import Role, User
from fake_aws.faults import Faults
from fake_aws.iam import identities
from fake_aws.state import State


class Base:
    def __init__(self, state: State, faults: Faults, port: int) -> None:
        self._state = state
        self._faults = faults
        self._port = port

    def port(self) -> int:
        return self._port

    def _identity(self, name_or_arn: str, region: str) -> Role | User:
        user = identities.find_user(self._state, name_or_arn.rpartition(":user/")[2], region)
        return user or self._role(name_or_arn)

    def _role(self, name_or_arn: str) -> Role:
        role = self._state.find_role(name_or_arn)
        if role is None:
            raise KeyError(name_or_arn)
        return role
