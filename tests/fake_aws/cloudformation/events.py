"""A stack's status and events."""

import time
import uuid

from fake_aws.control import StackEvent
from fake_aws.entities import Stack, StackResource
from fake_aws.state import State

STACK_TYPE = "AWS::CloudFormation::Stack"


def set_status(state: State, stack_id: str, status: str, reason: str | None) -> None:
    stack = state.stacks.change(stack_id, status=status, reason=reason)
    itself = StackResource(stack.name, STACK_TYPE, stack.id, {}, {}, {}, [])
    record(state, stack, itself, status, reason)


def record(
    state: State, stack: Stack, resource: StackResource, status: str, reason: str | None = None
) -> None:
    event = StackEvent(
        id=str(uuid.uuid4()),
        stack=stack.id,
        time=time.time(),
        name=resource.name,
        type=resource.type,
        physical_id=resource.id,
        status=status,
        reason=reason,
        token=stack.tokens[-1],
    )
    state.events.put(event.id, event)


def of(state: State, stack: Stack) -> list[StackEvent]:
    """Oldest first."""
    return [each for each in state.events.values() if each.stack == stack.id]
