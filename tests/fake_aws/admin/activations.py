"""SSM's activations and managed instances."""

import time
from typing import Any

from fake_aws import control
from fake_aws.admin.base import Base
from fake_aws.ssm.activations import activate


class Activations(Base):
    def create_activation(
        self, role: str, region: str, expires_in: float, **settings: Any
    ) -> control.Activation:
        expires = time.time() + expires_in
        return self.activation(
            activate(self._state, self._role(role), region, expires=expires, **settings).id
        )

    def activation(self, activation_id: str) -> control.Activation:
        found = self._state.activations[activation_id]
        return control.Activation(
            id=found.id,
            code=found.code,
            region=found.region,
            registrations=len(self._state.instances_of(found.id)),
            role=found.role,
            limit=found.limit,
            expires=found.expires,
            tags=found.tags,
            instance_name=found.instance_name,
            deleted=found.deleted,
        )

    def activations(self) -> list[control.Activation]:
        return [self.activation(each) for each in self._state.activations]

    def instance(self, instance_id: str) -> control.Instance:
        found = self._state.instances[instance_id]
        return control.Instance(
            id=found.id,
            activation_id=found.activation_id,
            fingerprint=found.fingerprint,
            public_key=found.public_key,
            key_rotations=found.key_rotations,
            heartbeats=found.heartbeats,
            information=found.information,
            registered=found.registered,
        )

    def instances(self, activation_id: str) -> list[control.Instance]:
        activation = self._state.activations[activation_id]
        return [self.instance(each.id) for each in self._state.instances_of(activation.id)]

    def request_key_rotation(self, instance_id: str) -> None:
        self._state.instances.change(instance_id, must_rotate=True)

    def deregister_instance(self, instance_id: str) -> None:
        self._state.instances.change(instance_id, registered=False)
