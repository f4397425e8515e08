"""CloudFormation's stacks."""

from fake_aws.control.connection import Connection
from fake_aws.control.records import Stack
from fake_aws.names import DEFAULT_REGION
from fake_aws.records import decode


class Stacks(Connection):
    def stack(self, name_or_id: str, *, region: str = DEFAULT_REGION) -> Stack | None:
        """A deleted stack is found by its ID alone."""
        answer = self._call("stack", name_or_id=name_or_id, region=region)
        return None if answer is None else decode(Stack, answer)

    def fail_resource(self, logical_id: str, message: str = "An internal error occurred") -> None:
        """Let the next creation, update or deletion of a stack's resource fail."""
        self._call("fail_resource", logical_id=logical_id, message=message)
