"""Hybrid activations."""

import time
import uuid
from collections.abc import Sequence
from typing import Any

from fake_aws import iam
from fake_aws.entities import Activation, Role
from fake_aws.iam import identities
from fake_aws.paging import page
from fake_aws.protocols.modelled import Output
from fake_aws.state import State
from fake_aws.tags import request_tags, tag_list, tags_of
from fake_aws.wire import Refusal

DAY = 86400
FILTERED_MEMBERS = {"ActivationIds": "ActivationId"}


def activate(state: State, role: Role, region: str, **settings: Any) -> Activation:
    activation = Activation(
        id=str(uuid.uuid4()),
        code=iam.random_base64(15),
        region=region,
        role=role.arn.partition(":role/")[2],
        created=time.time(),
        **settings,
    )
    return state.activations.put(activation.id, activation)


def create(
    caller: iam.Caller,
    iam_role: str,
    registration_limit: int = 1,
    expiration_date: float | None = None,
    default_instance_name: str | None = None,
    description: str | None = None,
    tags: Sequence[dict[str, str]] = (),
) -> Output:
    context = request_tags(tags_of(tags))
    caller.require("ssm:CreateActivation", "*", context)
    if tags:
        caller.require("ssm:AddTagsToResource", "*", context)
    role_arn = caller.arn("iam", f"role/{iam_role}")
    caller.pass_role(role_arn, "ssm")
    role = identities.by_arn(caller.state, role_arn)
    if (
        not isinstance(role, Role)
        or identities.is_new(role)
        or not identities.trusts(role, "ssm", caller.region)
    ):
        message = f"Nonexistent role or missing ssm service principal in trust policy: {role_arn}"
        raise Refusal("ValidationException", message)
    now = time.time()
    expires = now + DAY if expiration_date is None else expiration_date - caller.skew
    if not now <= expires <= now + 30 * DAY:
        raise Refusal("ValidationException", "ExpirationDate must be within the next 30 days")
    activation = activate(
        caller.state,
        role,
        caller.region,
        limit=registration_limit,
        expires=expires,
        session_seconds=3600,
        tags=tags_of(tags),
        instance_name=default_instance_name,
        description=description,
    )
    return {"ActivationId": activation.id, "ActivationCode": activation.code}


def describe(
    caller: iam.Caller,
    filters: Sequence[dict[str, Any]] = (),
    max_results: int = 10,
    next_token: str | None = None,
) -> Output:
    caller.require("ssm:DescribeActivations", caller.arn("ssm", "*"))
    found = {key: _description(caller, each) for key, each in _existing(caller).items()}
    for each in filters:
        if not (each.get("FilterKey") and each.get("FilterValues")):
            raise Refusal("InvalidFilter")
        member = FILTERED_MEMBERS.get(each["FilterKey"], each["FilterKey"])
        found = {key: one for key, one in found.items() if one.get(member) in each["FilterValues"]}
    shown, more = page(caller.state, found, next_token, max_results, "InvalidNextToken")
    return {"ActivationList": shown, "NextToken": more}


def delete(caller: iam.Caller, activation_id: str) -> None:
    caller.require("ssm:DeleteActivation", caller.arn("ssm", "*"))
    if activation_id not in _existing(caller):
        raise Refusal("InvalidActivation")
    caller.state.activations.change(activation_id, deleted=True)


def _existing(caller: iam.Caller) -> dict[str, Activation]:
    every = caller.state.activations.items()
    return {key: each for key, each in every if each.region == caller.region and not each.deleted}


def _description(caller: iam.Caller, activation: Activation) -> Output:
    members = {
        "ActivationId": activation.id,
        "Description": activation.description,
        "DefaultInstanceName": activation.instance_name,
        "IamRole": activation.role,
        "RegistrationLimit": activation.limit,
        "RegistrationsCount": len(caller.state.instances_of(activation.id)),
        "ExpirationDate": round(activation.expires + caller.skew, 3),
        "Expired": time.time() >= activation.expires,
        "CreatedDate": round(activation.created + caller.skew, 3),
        "Tags": tag_list(activation.tags) or None,
    }
    return {name: value for name, value in members.items() if value is not None}
