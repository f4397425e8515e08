"""Access entries and their policies, which the webhook honours after a delay."""

import time
import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fake_aws.eks import clusters
from fake_aws.entities import AccessEntry, AccessPolicy, Cluster, Role, User
from fake_aws.iam import Caller, identities
from fake_aws.names import ACCOUNT
from fake_aws.protocols.modelled import Output
from fake_aws.state import State
from fake_aws.tags import request_tags, resource_tags
from fake_aws.wire import Refusal

ADMIN_POLICY = "AmazonEKSClusterAdminPolicy"
POLICIES = (ADMIN_POLICY, "AmazonEKSAdminPolicy", "AmazonEKSEditPolicy", "AmazonEKSViewPolicy")


def policy_arn(partition: str, name: str) -> str:
    return f"arn:{partition}:eks::aws:cluster-access-policy/{name}"


def honoured(cluster: Cluster, identity: Role | User) -> AccessEntry | None:
    entry = cluster.access.get(identity.arn)
    valid = entry and entry.principal_id == identity.id and time.time() >= entry.honoured_from
    return entry if valid else None


def is_administrator(entry: AccessEntry) -> bool:
    return any(
        arn.endswith(ADMIN_POLICY)
        and each.scope["type"] == "cluster"
        and time.time() >= each.honoured_from
        for arn, each in entry.policies.items()
    )


def put(state: State, cluster: Cluster, principal_arn: str, entry: AccessEntry | None) -> None:
    entries = {**cluster.access, principal_arn: entry}
    state.clusters.change(cluster.arn, access={arn: each for arn, each in entries.items() if each})


def entry_arn(caller: Caller, cluster_name: str, principal_arn: str) -> str:
    path = principal_arn.rpartition(":")[2].split("/")
    unique = uuid.uuid5(uuid.NAMESPACE_URL, principal_arn)
    return caller.arn("eks", f"access-entry/{cluster_name}/{path[0]}/{ACCOUNT}/{path[-1]}/{unique}")


def authorised(
    caller: Caller, actions: str, cluster_name: str, principal_arn: str, **keys: str
) -> tuple[Cluster, AccessEntry]:
    cluster = clusters.find(caller, cluster_name)
    entry = cluster.access.get(principal_arn)
    context = resource_tags("eks", entry.tags if entry else {}) | {
        f"eks:{key}": value for key, value in keys.items()
    }
    caller.require(f"eks:{actions}", entry_arn(caller, cluster_name, principal_arn), context)
    _check_mode(cluster)
    if entry is None:
        raise clusters.not_found("The specified principalArn could not be found.")
    return cluster, entry


def list_principals(
    caller: Caller, cluster_name: str, max_results: int = 100, next_token: str | None = None
) -> Output:
    cluster = clusters.authorised(caller, "ListAccessEntries", cluster_name)
    _check_mode(cluster)
    return clusters.listing(
        caller, "accessEntries", sorted(cluster.access), next_token, max_results
    )


def create(
    caller: Caller,
    cluster_name: str,
    principal_arn: str,
    type: str = "STANDARD",
    kubernetes_groups: Sequence[str] = (),
    tags: dict[str, str] | None = None,
    client_request_token: str | None = None,
) -> Output:
    context = {
        "eks:principalArn": principal_arn,
        "eks:accessEntryType": type,
        **request_tags(tags or {}),
    }
    cluster = clusters.authorised(caller, "CreateAccessEntry", cluster_name, context)
    if tags:
        for resource in (cluster.arn, entry_arn(caller, cluster_name, principal_arn)):
            caller.require("eks:TagResource", resource, context)
    if type not in ("STANDARD", "HYBRID_LINUX"):
        raise clusters.invalid("The fake serves the types STANDARD and HYBRID_LINUX")
    if type != "STANDARD":
        caller.pass_role(principal_arn, "eks")
    _check_mode(cluster)
    _check_groups(type, kubernetes_groups)
    identity = identities.by_arn(caller.state, principal_arn)
    fitting = identity if isinstance(identity, Role) or type == "STANDARD" else None
    if fitting is None or identities.is_new(fitting):
        raise clusters.invalid("The specified principalArn is invalid: invalid principal.")
    if principal_arn in cluster.access:
        raise clusters.in_use(
            "The specified access entry resource is already in use on this cluster."
        )
    entry = AccessEntry(
        type, list(kubernetes_groups), fitting.id, {}, tags or {}, _soon(caller.state)
    )
    put(caller.state, cluster, principal_arn, entry)
    return _description(caller, cluster_name, principal_arn, entry)


def describe(caller: Caller, cluster_name: str, principal_arn: str) -> Output:
    _, entry = authorised(caller, "DescribeAccessEntry", cluster_name, principal_arn)
    return _description(caller, cluster_name, principal_arn, entry)


def update(
    caller: Caller,
    cluster_name: str,
    principal_arn: str,
    kubernetes_groups: Sequence[str] = (),
    client_request_token: str | None = None,
) -> Output:
    cluster, entry = authorised(caller, "UpdateAccessEntry", cluster_name, principal_arn)
    _check_groups(entry.kind, kubernetes_groups)
    entry = replace(entry, groups=list(kubernetes_groups))
    put(caller.state, cluster, principal_arn, entry)
    return _description(caller, cluster_name, principal_arn, entry)


def delete(caller: Caller, cluster_name: str, principal_arn: str) -> None:
    cluster, _ = authorised(caller, "DeleteAccessEntry", cluster_name, principal_arn)
    put(caller.state, cluster, principal_arn, None)


def associate(
    caller: Caller,
    cluster_name: str,
    principal_arn: str,
    policy_arn: str,
    access_scope: dict[str, Any],
) -> Output:
    cluster, entry = authorised(
        caller, "AssociateAccessPolicy", cluster_name, principal_arn, policyArn=policy_arn
    )
    if entry.kind != "STANDARD":
        raise clusters.invalid(
            "This operation can only be performed on Access Entries with a type of STANDARD"
        )
    if policy_arn not in _policy_arns(caller):
        raise clusters.not_found("The specified policyArn could not be found.")
    if access_scope.get("type") != ("namespace" if access_scope.get("namespaces") else "cluster"):
        raise clusters.invalid("A scope is the cluster, or a list of namespaces")
    policies = entry.policies | {policy_arn: AccessPolicy(access_scope, _soon(caller.state))}
    put(caller.state, cluster, principal_arn, replace(entry, policies=policies))
    associated = {"policyArn": policy_arn, "accessScope": access_scope}
    return {
        "clusterName": cluster_name,
        "principalArn": principal_arn,
        "associatedAccessPolicy": associated,
    }


def disassociate(caller: Caller, cluster_name: str, principal_arn: str, policy_arn: str) -> None:
    cluster, entry = authorised(
        caller, "DisassociateAccessPolicy", cluster_name, principal_arn, policyArn=policy_arn
    )
    if policy_arn not in entry.policies:
        raise clusters.not_found("The specified policyArn is not associated with the entry.")
    policies = {arn: each for arn, each in entry.policies.items() if arn != policy_arn}
    put(caller.state, cluster, principal_arn, replace(entry, policies=policies))


def list_policies(
    caller: Caller, cluster_name: str, principal_arn: str, max_results: int = 100
) -> Output:
    _, entry = authorised(caller, "ListAssociatedAccessPolicies", cluster_name, principal_arn)
    associated = [
        {"policyArn": arn, "accessScope": each.scope} for arn, each in entry.policies.items()
    ]
    return {
        "clusterName": cluster_name,
        "principalArn": principal_arn,
        "associatedAccessPolicies": associated[:max_results],
        "nextToken": None,
    }


def _policy_arns(caller: Caller) -> list[str]:
    return [policy_arn(caller.partition, name) for name in POLICIES]


def _soon(state: State) -> float:
    return state.delays.access and time.time() + state.delays.access


def _check_mode(cluster: Cluster) -> None:
    if cluster.authentication_mode == "CONFIG_MAP":
        raise Refusal(
            "InvalidRequestException",
            "The cluster's authentication mode must be set to one of [API, API_AND_CONFIG_MAP] "
            "to perform this operation.",
        )


def _check_groups(kind: str, groups: Sequence[str]) -> None:
    if any(kind != "STANDARD" or each.startswith("system:") for each in groups):
        raise clusters.invalid("Only a STANDARD entry has groups, and none may start with system:")


def _description(
    caller: Caller, cluster_name: str, principal_arn: str, entry: AccessEntry
) -> Output:
    description = {
        "clusterName": cluster_name,
        "principalArn": principal_arn,
        "accessEntryArn": entry_arn(caller, cluster_name, principal_arn),
        "kubernetesGroups": entry.groups if entry.kind == "STANDARD" else ["system:nodes"],
        "type": entry.kind,
        "tags": entry.tags,
    }
    return {"accessEntry": description}
