"""Updates of a cluster's configuration, which take time and come one at a time."""

import json
import time
import uuid
from functools import partial
from itertools import pairwise
from typing import Any

from fake_aws.eks import clusters, remote_networks
from fake_aws.entities import Cluster, ClusterUpdate
from fake_aws.iam import Caller
from fake_aws.protocols.modelled import Output
from fake_aws.state import State

MODES = ("CONFIG_MAP", "API_AND_CONFIG_MAP", "API")
"""A cluster moves along these one step at a time, and never back."""


def start(
    caller: Caller,
    name: str,
    access_config: dict[str, str] | None = None,
    remote_network_config: dict[str, Any] | None = None,
    client_request_token: str | None = None,
) -> Output:
    state = caller.state
    cluster = clusters.authorised(caller, "UpdateClusterConfig", name)
    for each in _of(state, cluster).values():
        if client_request_token and each.token == client_request_token:
            return _description(each)
    if running := clusters.running_update(state, cluster):
        raise clusters.in_use(
            f"Cannot update because cluster {name} currently has update {running.id} in progress"
        )
    if cluster.status != "ACTIVE":
        raise clusters.in_use(f"Cannot update because cluster {name} is {cluster.status}")
    changes: dict[str, Any]
    if access_config is not None and remote_network_config is None:
        step = (cluster.authentication_mode, access_config.get("authenticationMode", ""))
        if step not in pairwise(MODES):
            raise clusters.invalid(
                f"Unsupported authentication mode update from {step[0]} to {step[1]}"
            )
        kind, params = "AccessConfigUpdate", {"AuthenticationMode": json.dumps(step[1])}
        changes = {"authentication_mode": step[1]}
    elif remote_network_config is not None and access_config is None:
        kind = "RemoteNetworkConfigUpdate"
        params = {"RemoteNetworkConfig": json.dumps(remote_network_config)}
        changes = remote_networks.changes(state, cluster, remote_network_config)
    else:
        raise clusters.invalid("Only one type of update can be allowed.")
    now = time.time()
    due = now + state.delays.cluster_update
    update = ClusterUpdate(
        str(uuid.uuid4()), cluster.arn, kind, params, changes, client_request_token, now, due
    )
    state.cluster_updates.put(update.id, update)
    state.at(due, partial(_finish, state, update))
    return _description(update)


def describe(caller: Caller, name: str, update_id: str) -> Output:
    update = _of(caller.state, clusters.authorised(caller, "DescribeUpdate", name)).get(update_id)
    if update is None:
        raise clusters.not_found(f"No update found for ID: {update_id}")
    return _description(update)


def list_ids(
    caller: Caller, name: str, max_results: int = 100, next_token: str | None = None
) -> Output:
    ids = _of(caller.state, clusters.authorised(caller, "ListUpdates", name))
    return clusters.listing(caller, "updateIds", ids, next_token, max_results)


def resume(state: State) -> None:
    """Go on with those that a restart interrupted."""
    for each in list(state.cluster_updates.values()):
        if each.status == "InProgress":
            state.at(each.due, partial(_finish, state, each))


def _finish(state: State, update: ClusterUpdate) -> None:
    if failure := state.failures.discard(update.cluster):
        state.cluster_updates.change(update.id, status="Failed", error=failure.message)
    else:
        remote_networks.keep_rules(state, state.clusters.change(update.cluster, **update.changes))
        state.cluster_updates.change(update.id, status="Successful")


def _of(state: State, cluster: Cluster) -> dict[str, ClusterUpdate]:
    return {key: each for key, each in state.cluster_updates.items() if each.cluster == cluster.arn}


def _description(update: ClusterUpdate) -> Output:
    error = {"errorCode": "Unknown", "errorMessage": update.error, "resourceIds": None}
    description = {
        "id": update.id,
        "status": update.status,
        "type": update.type,
        "params": [{"type": kind, "value": value} for kind, value in update.params.items()],
        "createdAt": round(update.created, 3),
        "errors": [error] if update.error else [],
    }
    return {"update": description}
