"""The IAM API: GetRole and SimulatePrincipalPolicy."""

import json
import re
from collections.abc import Sequence
from types import MappingProxyType
from typing import Any
from urllib.parse import quote

from fake_aws.iam import Caller, identities, managed, policy
from fake_aws.paging import page
from fake_aws.protocols.modelled import Output
from fake_aws.protocols.query import QueryService
from fake_aws.tags import tag_list
from fake_aws.wire import Refusal

STRICTEST_FIRST = ("explicitDeny", "implicitDeny", "allowed")


def get_role(caller: Caller, role_name: str) -> Output:
    role = caller.state.roles.get(role_name)
    if role is None or role.partition != caller.partition:
        caller.require("iam:GetRole", caller.arn("iam", f"role/{role_name}"))
        raise Refusal("NoSuchEntity", f"The role with name {role_name} cannot be found.", 404)
    caller.require("iam:GetRole", role.arn)
    description = {
        "Path": role.arn.partition(":role")[2].removesuffix(role.name),
        "RoleName": role.name,
        "RoleId": role.id,
        "Arn": role.arn,
        "CreateDate": role.created,
        "AssumeRolePolicyDocument": role.trust and quote(json.dumps(role.trust)),
        "MaxSessionDuration": role.max_session_seconds,
        "Tags": tag_list(role.tags) or None,
    }
    return {"Role": description}


def is_well_formed(arn: str) -> bool:
    """Of the ARNs that are simulated, only an access entry's has more parts than a name or two."""
    resource = arn.rpartition(":")[2]
    form = r"access-entry/[^/]+/(role|user)/\d{12}/[^/]+/[^/]+"
    return not resource.startswith("access-entry/") or bool(re.fullmatch(form, resource))


def simulate(
    caller: Caller,
    policy_source_arn: str,
    action_names: list[str],
    resource_arns: Sequence[str] = (),
    context_entries: Sequence[dict[str, Any]] = (),
    max_items: int = 100,
    marker: str | None = None,
) -> Output:
    """One result for each action, which is the strictest of those for its resources."""
    caller.require("iam:SimulatePrincipalPolicy", policy_source_arn)
    if not re.fullmatch(r"arn:[\w-]+:iam::\d{12}:(user|role)/.+", policy_source_arn):
        raise Refusal("InvalidInput", f"Invalid Entity Arn: {policy_source_arn}")
    identity = identities.by_arn(caller.state, policy_source_arn)
    if identity is None:
        raise Refusal("NoSuchEntity", f"{policy_source_arn} cannot be found.", 404)
    documents = managed.documents(identity)
    context = {each["ContextKeyName"]: each["ContextKeyValues"] for each in context_entries}

    def result(action: str) -> Output:
        decisions = {
            each: policy.decide(documents if is_well_formed(each) else [], action, each, context)
            for each in resource_arns or ["*"]
        }
        absent = policy.missing_keys(documents, action, context)
        specific = [
            {
                "EvalResourceName": each,
                "EvalResourceDecision": decisions[each],
                "MissingContextValues": absent,
            }
            for each in resource_arns
        ]
        return {
            "EvalActionName": action,
            "EvalResourceName": "*",
            "EvalDecision": min(decisions.values(), key=STRICTEST_FIRST.index),
            "MissingContextValues": absent,
            "ResourceSpecificResults": specific or None,
        }

    actions = {each: each for each in action_names}
    shown, more = page(caller.state, actions, marker, max_items, "InvalidInput")
    results = [result(each) for each in shown]
    return {"EvaluationResults": results, "IsTruncated": more is not None, "Marker": more}


class Iam(QueryService):
    name = "iam"
    handlers = MappingProxyType({"GetRole": get_role, "SimulatePrincipalPolicy": simulate})
