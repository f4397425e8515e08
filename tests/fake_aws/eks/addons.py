"""A cluster's add-ons. The lab installs those that the snapshot names."""

import uuid

from fake_aws.eks import clusters
from fake_aws.iam import Caller
from fake_aws.protocols.modelled import Output
from fake_aws.tags import request_tags

KNOWN = ("coredns", "eks-pod-identity-agent", "kube-proxy", "vpc-cni")


def list_names(
    caller: Caller, cluster_name: str, max_results: int = 100, next_token: str | None = None
) -> Output:
    cluster = clusters.authorised(caller, "ListAddons", cluster_name)
    return clusters.listing(caller, "addons", sorted(cluster.addons), next_token, max_results)


def create(
    caller: Caller,
    cluster_name: str,
    addon_name: str,
    resolve_conflicts: str | None = None,
    tags: dict[str, str] | None = None,
    client_request_token: str | None = None,
) -> Output:
    context = request_tags(tags or {})
    cluster = clusters.authorised(caller, "CreateAddon", cluster_name, context)
    if tags:
        caller.require("eks:TagResource", _arn(caller, cluster_name, addon_name), context)
    if addon_name not in KNOWN:
        raise clusters.invalid(f"Addon {addon_name} specified is not supported")
    if addon_name in cluster.addons:
        raise clusters.in_use("Addon already exists.")
    caller.state.clusters.change(cluster.arn, addons=[*cluster.addons, addon_name])
    caller.state.tell_router()
    return _description(caller, cluster_name, addon_name, "CREATING")


def describe(caller: Caller, cluster_name: str, addon_name: str) -> Output:
    caller.require("eks:DescribeAddon", _arn(caller, cluster_name, addon_name))
    if addon_name not in clusters.find(caller, cluster_name).addons:
        raise clusters.not_found(f"No addon: {addon_name} found in cluster: {cluster_name}")
    return _description(caller, cluster_name, addon_name, "ACTIVE")


def _arn(caller: Caller, cluster: str, name: str) -> str:
    return caller.arn("eks", f"addon/{cluster}/{name}/{uuid.uuid5(uuid.NAMESPACE_URL, name)}")


def _description(caller: Caller, cluster: str, name: str, status: str) -> Output:
    arn = _arn(caller, cluster, name)
    return {"addon": {"addonName": name, "clusterName": cluster, "status": status, "addonArn": arn}}
