"""NodeGroups, as an administrator applies and watches them."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from lab.cluster import Cluster
from lab.host import LabError, wait_for

GROUPS = "/apis/nodegraft.io/v1alpha1/nodegroups"
APPLY = {"Content-Type": "application/apply-patch+yaml"}
MERGE_PATCH = {"Content-Type": "application/merge-patch+json"}


def group_object(name: str, spec: dict[str, Any]) -> dict[str, Any]:
    kind = {"apiVersion": "nodegraft.io/v1alpha1", "kind": "NodeGroup"}
    return kind | {"metadata": {"name": name}, "spec": spec}


def condition(status: Any, kind: str) -> Any:
    return next((each for each in status.get("conditions", []) if each["type"] == kind), {})


@dataclass(frozen=True)
class Group:
    cluster: Cluster
    name: str

    @property
    def path(self) -> str:
        return f"{GROUPS}/{self.name}"

    def apply(self, **spec: Any) -> None:
        """Make it, or replace its spec. What `edit` has set stays."""
        path = f"{self.path}?fieldManager=lab&force=true"
        self.cluster.api.call("PATCH", path, group_object(self.name, spec), APPLY)

    def edit(self, **spec: Any) -> None:
        """Merge these into its spec. None removes a key."""
        self.cluster.api.call("PATCH", self.path, {"spec": spec}, MERGE_PATCH)

    def delete(self) -> None:
        self.cluster.api.call("DELETE", self.path)

    def status(self) -> Any:
        """Empty until the controller has seen the latest spec."""
        found = self.cluster.api.call("GET", self.path)
        is_fresh = found["status"]["observedGeneration"] == found["metadata"]["generation"]
        return found["status"] if is_fresh else {}

    def wait_until(self, what: str, holds: Callable[[Any], object], timeout: float = 60) -> Any:
        """Returns the first status of the latest spec of which that is true."""

        def probe() -> Any:
            status = self.status()
            return status if status and holds(status) else None

        try:
            return wait_for(f"the group {self.name}: {what}", probe, timeout)
        except LabError as error:
            error.add_note(json.dumps(self.cluster.api.call("GET", self.path)["status"], indent=1))
            raise

    def wait_for_reason(self, reason: str, timeout: float = 60) -> Any:
        """That of the condition Ready. A failure that was not asked for ends the wait at once."""

        def has_reason(status: Any) -> bool:
            found = condition(status, "Ready")["reason"]
            if found != reason and found == "NodeFailed":
                raise LabError(f"the rollout of {self.name} has failed")
            return bool(found == reason)

        return self.wait_until(reason, has_reason, timeout)

    def wait_until_ready(self, timeout: float = 60) -> Any:
        return self.wait_for_reason("NodesCurrent", timeout)


@contextmanager
def node_group(cluster: Cluster, name: str, **spec: Any) -> Iterator[Group]:
    group = Group(cluster, name)
    group.apply(**spec)
    try:
        yield group
    finally:
        group.delete()
