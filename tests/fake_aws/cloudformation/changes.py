"""Makes a stack's resources those of a template, in the order of their dependencies."""

import traceback
import uuid
from collections.abc import Callable, Generator
from dataclasses import replace
from functools import partial

from fake_aws import iam
from fake_aws.cloudformation import events
from fake_aws.cloudformation.functions import resolve
from fake_aws.cloudformation.template import Declaration, Template, pseudo_parameters
from fake_aws.cloudformation.types import TYPES
from fake_aws.cloudformation.types.base import NotYet, ResourceType
from fake_aws.entities import Stack, StackResource
from fake_aws.state import State
from fake_aws.wire import Problem, Refusal

type Steps[T] = Generator[float, None, T]
"""Work that is done under the state's lock, and yields the seconds to wait without it."""

RETRY_SECONDS = 0.1
REPLACEMENT = (
    "Requested update requires the creation of a new physical resource; hence creating one."
)


class Changes:
    def __init__(self, state: State, stack_id: str) -> None:
        self.state = state
        self._id = stack_id

    @property
    def stack(self) -> Stack:
        return self.state.stacks[self._id]

    def converge(self, template: Template, tags: dict[str, str]) -> Steps[list[str]]:
        """Create and update, but delete nothing. Return the names of those that failed."""
        waiting = dict(template.resources)
        while waiting:
            ready = [
                name for name, each in waiting.items() if waiting.keys().isdisjoint(each.needs)
            ]
            wanted = [self._wanted(name, waiting.pop(name), tags) for name in ready]
            if failed := (yield from self._change_together(wanted)):
                return failed
        outputs = {
            name: resolve(each["Value"], self._lookup) for name, each in template.outputs.items()
        }
        self.state.stacks.change(self._id, outputs=outputs)
        return []

    def delete_all(self) -> Steps[list[str]]:
        """Whatever a resource that cannot be deleted needs stays too."""
        return (
            yield from self._delete(
                [*self.stack.replaced, *self.stack.resources.values()], abandon=False
            )
        )

    def delete_unwanted(self, template: Template) -> Steps[list[str]]:
        dropped = [
            each for name, each in self.stack.resources.items() if name not in template.resources
        ]
        return (yield from self._delete([*self.stack.replaced, *dropped], abandon=True))

    def _lookup(self, name: str, attribute: str | None) -> str:
        if (resource := self.stack.resources.get(name)) is None:
            return pseudo_parameters(self.stack)[name]
        return resource.id if attribute is None else resource.attributes[attribute]

    def _wanted(self, name: str, declared: Declaration, tags: dict[str, str]) -> StackResource:
        kind = TYPES[declared.type]
        properties = resolve(declared.properties, self._lookup)
        if "Tags" in kind.schema:
            own = {"stack-name": self.stack.name, "stack-id": self._id, "logical-id": name}
            system = {f"aws:cloudformation:{key}": value for key, value in own.items()}
            properties = kind.with_tags(properties, tags | system if kind.system_tags else tags)
        metadata = resolve(declared.metadata, self._lookup)
        old = self.stack.resources.get(name, StackResource(name, declared.type, "", {}, {}, {}, []))
        return replace(old, properties=properties, metadata=metadata, needs=declared.needs)

    def _change_together(self, wanted: list[StackResource]) -> Steps[list[str]]:
        """Those after the first failure are cancelled."""
        changing = []
        for each in wanted:
            old = self.stack.resources.get(each.name)
            if old and (old.properties, old.metadata) == (each.properties, each.metadata):
                self._keep(each)
                continue
            verb = "UPDATE" if old else "CREATE"
            replacing = old and TYPES[each.type].replaces(old.properties, each.properties)
            self._event(each, f"{verb}_IN_PROGRESS", REPLACEMENT if replacing else None)
            changing.append((verb, each))
        if changing:
            yield self.state.delays.resource
        failed: list[str] = []
        for verb, each in changing:
            reason: str | None = (
                f"Resource {'creation' if verb == 'CREATE' else 'update'} cancelled"
            )
            if not failed:
                reason = yield from self._attempt(each, partial(self._change, each))
            if reason:
                failed.append(each.name)
                self._event(each, f"{verb}_FAILED", reason)
            else:
                self._event(self.stack.resources[each.name], f"{verb}_COMPLETE")
        return failed

    def _change(self, wanted: StackResource, handler: ResourceType) -> None:
        properties = handler.conform(wanted.properties)
        old = self.stack.resources.get(wanted.name)
        if old and not handler.replaces(old.properties, wanted.properties):
            if old.properties != wanted.properties:
                handler.update(old.id, handler.conform(old.properties), properties)
            return self._keep(wanted)
        if old and handler.deleted_first:
            handler.delete(old.id, handler.conform(old.properties))
            self._forget(old)
            old = None
        # A rollback goes back to the resource that the update replaced.
        former = [
            each
            for each in self.stack.replaced
            if (each.name, each.properties) == (wanted.name, wanted.properties)
        ]
        if former:
            self._forget(former[0])
            physical_id, attributes = former[0].id, former[0].attributes
        else:
            physical_id, attributes = handler.create(properties)
        if old:
            self.state.stacks.change(self._id, replaced=[*self.stack.replaced, old])
        return self._keep(replace(wanted, id=physical_id, attributes=attributes))

    def _delete(self, doomed: list[StackResource], *, abandon: bool) -> Steps[list[str]]:
        failed: list[StackResource] = []
        while True:
            needed = {name for each in doomed + ([] if abandon else failed) for name in each.needs}
            ready = [each for each in doomed if each.name not in needed]
            if not ready:
                return [each.name for each in failed]
            for each in ready:
                self._event(each, "DELETE_IN_PROGRESS")
            yield self.state.delays.resource
            for each in ready:
                doomed.remove(each)
                reason = yield from self._attempt(each, partial(_delete_if_there, each))
                self._event(each, "DELETE_FAILED" if reason else "DELETE_COMPLETE", reason)
                if reason:
                    failed.append(each)
                if abandon or not reason:
                    self._forget(each)

    def _attempt(
        self, resource: StackResource, action: Callable[[ResourceType], None]
    ) -> Steps[str | None]:
        """Return why it failed, if it did."""
        state = self.state
        while True:
            try:
                if failure := state.failures.discard(resource.name):
                    raise Refusal(Problem.INTERNAL, failure.message)
                principal = iam.owner(state, state.access_keys[self.stack.caller])
                caller = iam.Caller(
                    state, principal, self.stack.region, via="cloudformation.amazonaws.com"
                )
                action(TYPES[resource.type](caller, self.stack.name, resource.name))
                return None
            except NotYet:
                yield RETRY_SECONDS
            except Refusal as refusal:
                code = (
                    "AccessDenied"
                    if refusal.reason is Problem.DENIED
                    else "GeneralServiceException"
                )
                return (
                    f'Resource handler returned message: "{refusal.message}" '
                    f"(RequestToken: {uuid.uuid4()}, HandlerErrorCode: {code})"
                )
            except Exception as error:
                traceback.print_exc()
                return f"FakeBug: {error!r}"

    def _keep(self, resource: StackResource) -> None:
        if self.stack.resources.get(resource.name) != resource:
            self.state.stacks.change(
                self._id, resources=self.stack.resources | {resource.name: resource}
            )

    def _forget(self, resource: StackResource) -> None:
        self.state.stacks.change(
            self._id,
            resources={
                name: each for name, each in self.stack.resources.items() if each != resource
            },
            replaced=[each for each in self.stack.replaced if each != resource],
        )

    def _event(self, resource: StackResource, status: str, reason: str | None = None) -> None:
        events.record(self.state, self.stack, resource, status, reason)


def _delete_if_there(resource: StackResource, handler: ResourceType) -> None:
    try:
        handler.delete(resource.id, handler.conform(resource.properties))
    except Refusal as refusal:
        if "NotFound" not in str(refusal.reason):
            raise
