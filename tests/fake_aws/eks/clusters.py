"""Finding and describing a cluster."""

import base64
import time
from collections.abc import Iterable

from fake_aws.entities import Cluster, ClusterUpdate, cluster_arn
from fake_aws.iam import Caller
from fake_aws.iam.policy import Context
from fake_aws.paging import page
from fake_aws.protocols.modelled import Output
from fake_aws.state import State
from fake_aws.wire import Refusal

REMOTE = {"remoteNodeNetworks": "remote_node_cidrs", "remotePodNetworks": "remote_pod_cidrs"}


def invalid(message: str) -> Refusal:
    return Refusal("InvalidParameterException", message)


def not_found(message: str) -> Refusal:
    return Refusal("ResourceNotFoundException", message, 404)


def in_use(message: str) -> Refusal:
    return Refusal("ResourceInUseException", message, 409)


def find(caller: Caller, name: str) -> Cluster:
    cluster = caller.state.clusters.get(cluster_arn(caller.region, name))
    if cluster is None:
        raise not_found(f"No cluster found for name: {name}.")
    return cluster


def authorised(caller: Caller, action: str, name: str, context: Context | None = None) -> Cluster:
    caller.require(f"eks:{action}", cluster_arn(caller.region, name), context)
    return find(caller, name)


def listing(
    caller: Caller, member: str, names: Iterable[str], token: str | None, size: int
) -> Output:
    items = {each: each for each in names}
    shown, more = page(caller.state, items, token, size, "InvalidParameterException")
    return {member: shown, "nextToken": more}


def running_update(state: State, cluster: Cluster) -> ClusterUpdate | None:
    wanted = (cluster.arn, "InProgress")
    every = state.cluster_updates.values()
    return next((each for each in every if (each.cluster, each.status) == wanted), None)


def describe(caller: Caller, name: str) -> Output:
    """EKS writes `null` for what it does not have, rather than leaving the member out."""
    cluster = authorised(caller, "DescribeCluster", name)
    reachable = cluster.status not in ("CREATING", "PENDING")
    ca_data = base64.b64encode(cluster.ca_pem.encode()).decode()
    remote = {
        member: [{"cidrs": cidrs}] if (cidrs := getattr(cluster, field)) else None
        for member, field in REMOTE.items()
    }
    ipv4 = cluster.ip_family == "ipv4"
    description = {
        "name": cluster.name,
        "arn": cluster.arn,
        "createdAt": round(cluster.created, 3),
        "version": cluster.version,
        "platformVersion": "eks.1",
        "status": _status(caller.state, cluster),
        "endpoint": cluster.endpoint if reachable else None,
        "certificateAuthority": {"data": ca_data if reachable else None},
        "roleArn": caller.arn("iam", "role/eks-cluster"),
        "resourcesVpcConfig": {
            "vpcId": cluster.vpc,
            "subnetIds": cluster.subnets,
            "securityGroupIds": [],
            "clusterSecurityGroupId": cluster.security_group,
            "endpointPublicAccess": cluster.public_access,
            "endpointPrivateAccess": cluster.private_access,
            "publicAccessCidrs": cluster.public_access_cidrs,
        },
        "kubernetesNetworkConfig": {
            "serviceIpv4Cidr": cluster.service_cidr if ipv4 else None,
            "serviceIpv6Cidr": None if ipv4 else "fd00:ec2::/108",
            "ipFamily": cluster.ip_family,
        },
        "remoteNetworkConfig": remote if any(remote.values()) else None,
        "accessConfig": {"authenticationMode": cluster.authentication_mode},
        "computeConfig": {"enabled": True, "nodePools": []} if cluster.auto_mode else None,
        "outpostConfig": None,
        "tags": {},
    }
    return {"cluster": description}


def _status(state: State, cluster: Cluster) -> str:
    """It lags, and shows an update only in that one's second half."""
    update = running_update(state, cluster)
    shown = update and time.time() > (update.created + update.due) / 2
    return "UPDATING" if shown else cluster.status
