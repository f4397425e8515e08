"""Takes a stack from each *_IN_PROGRESS status to the next, in the background.

All progress is in the stack's record, so that a phase can start again after a restart.
"""

import threading
import time
from collections.abc import Callable

from fake_aws.cloudformation.changes import Changes, Steps
from fake_aws.cloudformation.events import set_status
from fake_aws.cloudformation.template import parse
from fake_aws.state import State

AFTER_FAILED_CREATION = {
    "ROLLBACK": "ROLLBACK_IN_PROGRESS",
    "DELETE": "DELETE_IN_PROGRESS",
    "DO_NOTHING": "CREATE_FAILED",
}

type Outcome = tuple[str, str | None]
"""The next status, and its reason."""


def begin(state: State, stack_id: str, status: str) -> None:
    set_status(state, stack_id, status, "User Initiated")
    _start_worker(state, stack_id)


def resume(state: State) -> None:
    for each in state.stacks.values():
        if each.status in PHASES:
            _start_worker(state, each.id)


def _start_worker(state: State, stack_id: str) -> None:
    if stack_id not in state.busy_stacks:
        state.busy_stacks.add(stack_id)
        threading.Thread(target=_work, args=(state, stack_id), daemon=True).start()


def _work(state: State, stack_id: str) -> None:
    """A phase yields the seconds that it waits. DeleteStack can cut it short meanwhile."""
    status = ""
    while True:
        with state.lock:
            if state.stacks[stack_id].status != status:
                status = state.stacks[stack_id].status
                if status not in PHASES:
                    state.busy_stacks.remove(stack_id)
                    return
                steps = PHASES[status](Changes(state, stack_id))
            try:
                seconds = next(steps)
            except StopIteration as finished:
                set_status(state, stack_id, *finished.value)
                seconds = state.delays.resource if finished.value[0] in PHASES else 0
        time.sleep(seconds)


def _create(changes: Changes) -> Steps[Outcome]:
    stack = changes.stack
    if failed := (yield from changes.converge(parse(stack.template), stack.tags)):
        return AFTER_FAILED_CREATION[stack.on_failure], _blame("create", failed)
    return "CREATE_COMPLETE", None


def _roll_back(changes: Changes) -> Steps[Outcome]:
    if failed := (yield from changes.delete_all()):
        return "ROLLBACK_FAILED", _blame("delete", failed)
    return "ROLLBACK_COMPLETE", None


def _update(changes: Changes) -> Steps[Outcome]:
    stack = changes.stack
    if failed := (yield from changes.converge(parse(stack.template), stack.tags)):
        changes.state.stacks.change(
            stack.id, template=stack.previous_template, tags=stack.previous_tags
        )
        verb = "update" if failed[0] in changes.stack.resources else "create"
        return "UPDATE_ROLLBACK_IN_PROGRESS", _blame(verb, failed)
    return "UPDATE_COMPLETE_CLEANUP_IN_PROGRESS", None


def _roll_back_update(changes: Changes) -> Steps[Outcome]:
    stack = changes.stack
    if failed := (yield from changes.converge(parse(stack.template), stack.tags)):
        return "UPDATE_ROLLBACK_FAILED", _blame("update", failed)
    return "UPDATE_ROLLBACK_COMPLETE_CLEANUP_IN_PROGRESS", None


def _clean_up(changes: Changes) -> Steps[Outcome]:
    """What cannot be deleted now is left behind, and the update still succeeds."""
    stack = changes.stack
    failed = yield from changes.delete_unwanted(parse(stack.template))
    reason = "Update successful. One or more resources could not be deleted." if failed else None
    return stack.status.removesuffix("_CLEANUP_IN_PROGRESS"), reason


def _delete(changes: Changes) -> Steps[Outcome]:
    if failed := (yield from changes.delete_all()):
        return "DELETE_FAILED", _blame("delete", failed)
    changes.state.stacks.change(changes.stack.id, deleted=time.time())
    return "DELETE_COMPLETE", None


def _blame(verb: str, names: list[str]) -> str:
    return f"The following resource(s) failed to {verb}: [{', '.join(names)}]. "


PHASES: dict[str, Callable[[Changes], Steps[Outcome]]] = {
    "CREATE_IN_PROGRESS": _create,
    "ROLLBACK_IN_PROGRESS": _roll_back,
    "UPDATE_IN_PROGRESS": _update,
    "UPDATE_COMPLETE_CLEANUP_IN_PROGRESS": _clean_up,
    "UPDATE_ROLLBACK_IN_PROGRESS": _roll_back_update,
    "UPDATE_ROLLBACK_COMPLETE_CLEANUP_IN_PROGRESS": _clean_up,
    "DELETE_IN_PROGRESS": _delete,
}
