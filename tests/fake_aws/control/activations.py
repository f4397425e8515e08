"""SSM's activations and managed instances."""

from collections.abc import Mapping

from fake_aws.control.connection import Connection
from fake_aws.control.records import Activation, Instance
from fake_aws.names import DEFAULT_REGION


class Activations(Connection):
    def create_activation(
        self,
        role: str,
        *,
        region: str = DEFAULT_REGION,
        limit: int = 10,
        expires_in: float = 86400,
        session_seconds: float = 3600,
        tags: Mapping[str, str] | None = None,
    ) -> Activation:
        """A negative `expires_in` gives an expired activation, and `limit=0` a used-up one."""
        answer = self._call(
            "create_activation",
            role=role,
            region=region,
            limit=limit,
            expires_in=expires_in,
            session_seconds=session_seconds,
            tags=tags or {},
        )
        return Activation(**answer)

    def activation(self, activation_id: str) -> Activation:
        return Activation(**self._call("activation", activation_id=activation_id))

    def activations(self) -> list[Activation]:
        """Oldest first, with those that have been deleted."""
        return [Activation(**each) for each in self._call("activations")]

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
