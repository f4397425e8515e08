"""CloudFormation's stacks."""

from fake_aws import control
from fake_aws.admin.base import Base
from fake_aws.cloudformation import events
from fake_aws.cloudformation.api import find
from fake_aws.entities import Failure


class Stacks(Base):
    def stack(self, name_or_id: str, region: str) -> control.Stack | None:
        stack = find(self._state, region, name_or_id)
        if stack is None:
            return None
        return control.Stack(
            id=stack.id,
            status=stack.status,
            reason=stack.reason,
            template=stack.template,
            tags=stack.tags,
            outputs=stack.outputs,
            resources={name: each.id for name, each in stack.resources.items()},
            events=events.of(self._state, stack),
        )

    def fail_resource(self, logical_id: str, message: str) -> None:
        self._state.failures.put(logical_id, Failure(message))
