"""The managed instances that activations have registered."""

import re
import time
from collections.abc import Sequence
from typing import Any

from fake_aws.entities import Instance
from fake_aws.iam import Caller
from fake_aws.paging import page
from fake_aws.protocols.modelled import Output
from fake_aws.state import State
from fake_aws.tags import resource_tags
from fake_aws.wire import Refusal

ONLINE_SECONDS = 15 * 60
DESCRIBED_MEMBERS = (
    "AgentVersion",
    "ComputerName",
    "IPAddress",
    "PlatformName",
    "PlatformType",
    "PlatformVersion",
)
FILTERED_MEMBERS = {
    "ActivationIds": "ActivationId",
    "IamRole": "IamRole",
    "InstanceIds": "InstanceId",
    "PingStatus": "PingStatus",
    "ResourceType": "ResourceType",
}


def find(state: State, region: str, instance_id: str) -> Instance:
    instance = state.instances.get(instance_id)
    if instance is None or not _visible(state, region, instance):
        raise Refusal("InvalidInstanceId", f"Not existing InstanceId {instance_id}")
    return instance


def authorised(caller: Caller, action: str, instance_id: str) -> Instance:
    """The instance, if the caller may act on it. An unknown one has no tags to allow that by."""
    state = caller.state
    known = state.instances.get(instance_id)
    tags = state.activations[known.activation_id].tags if known and known.registered else {}
    resource = caller.arn("ssm", f"managed-instance/{instance_id}")
    caller.require(action, resource, resource_tags("ssm", tags))
    return find(state, caller.region, instance_id)


def deregister(caller: Caller, instance_id: str) -> None:
    authorised(caller, "ssm:DeregisterManagedInstance", instance_id)
    caller.state.instances.change(instance_id, registered=False)


def describe(
    caller: Caller,
    filters: Sequence[dict[str, Any]] = (),
    max_results: int = 10,
    next_token: str | None = None,
) -> Output:
    caller.require("ssm:DescribeInstanceInformation", caller.arn("ssm", "*"))
    found = {
        key: _description(caller, each)
        for key, each in caller.state.instances.items()
        if _visible(caller.state, caller.region, each)
    }
    for each in filters:
        if (member := FILTERED_MEMBERS.get(each["Key"])) is None:
            raise Refusal("InvalidFilterKey")
        shaped = all(re.fullmatch(r"m?i-\w{8,17}", value) for value in each["Values"])
        if member == "InstanceId" and not shaped:
            raise Refusal("InvalidInstanceInformationFilterValue")
        found = {key: one for key, one in found.items() if one[member] in each["Values"]}
    shown, more = page(caller.state, found, next_token, max_results, "InvalidNextToken")
    return {"InstanceInformationList": shown, "NextToken": more}


def _visible(state: State, region: str, instance: Instance) -> bool:
    return instance.registered and state.activations[instance.activation_id].region == region


def _description(caller: Caller, instance: Instance) -> Output:
    activation = caller.state.activations[instance.activation_id]
    description: Output = {
        "InstanceId": instance.id,
        "ActivationId": activation.id,
        "IamRole": activation.role,
        "RegistrationDate": round(instance.created + caller.skew, 3),
        "ResourceType": "ManagedInstance",
        "PingStatus": "ConnectionLost",
    }
    if activation.instance_name:
        description["Name"] = activation.instance_name
    if instance.last_heartbeat is not None:
        description["LastPingDateTime"] = round(instance.last_heartbeat + caller.skew, 3)
        if time.time() - instance.last_heartbeat < ONLINE_SECONDS:
            description["PingStatus"] = "Online"
    reported = instance.information
    return description | {key: reported[key] for key in DESCRIBED_MEMBERS if key in reported}
