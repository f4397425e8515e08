"""EKS: a cluster's description, its remote networks and its access entries."""

import base64
import re
from ipaddress import IPv4Network
from itertools import combinations
from urllib.parse import unquote

from fake_aws import iam
from fake_aws.names import WORLD, global_arn
from fake_aws.service import UNKNOWN_OPERATION, RestJsonService
from fake_aws.state import Cluster, cluster_arn
from fake_aws.wire import Input, Refusal, Reply, Request, json_reply

ROUTES = {
    "DescribeCluster": "GET /clusters/[^/]+",
    "UpdateClusterConfig": "POST /clusters/[^/]+/update-config",
    "ListAccessEntries": "GET /clusters/[^/]+/access-entries",
    "CreateAccessEntry": "POST /clusters/[^/]+/access-entries",
    "UpdateAccessEntry": "POST /clusters/[^/]+/access-entries/[^/]+",
}
REMOTE = {"remoteNodeNetworks": "remote_node_cidrs", "remotePodNetworks": "remote_pod_cidrs"}


class Eks(RestJsonService):
    def operation(self, request: Request) -> str:
        for name, route in ROUTES.items():
            if re.fullmatch(route, f"{request.method} {request.path}"):
                return name
        return UNKNOWN_OPERATION

    def answer(self, request: Request, operation: str) -> Reply:
        principal = iam.authenticate(self.state, request, "eks")
        if operation == UNKNOWN_OPERATION:
            raise Refusal("UnknownOperationException", status=404)
        name = unquote(request.path.split("/")[2])
        arn = cluster_arn(request.region, name)
        principal.require(f"eks:{operation}", arn)
        cluster = self.state.clusters.get(arn)
        if cluster is None:
            raise Refusal("ResourceNotFoundException", f"No cluster found for name: {name}.", 404)
        if operation == "DescribeCluster":
            return json_reply({"cluster": _description(cluster)})
        if operation == "ListAccessEntries":
            return json_reply(_access_entries(cluster, dict(request.parameters())))
        body = Input(request.body)
        if operation == "UpdateClusterConfig":
            self.state.clusters.change(arn, **_remote_networks(cluster, body))
            update = {"id": request.id, "status": "Successful", "type": "RemoteNetworkConfigUpdate"}
            return json_reply({"update": update})
        if operation == "CreateAccessEntry":
            role = body.text("principalArn")
            kind = self._new_entry(cluster, role, body)
        elif (role := unquote(request.path.split("/")[4])) in cluster.access:
            kind = cluster.access[role]["kind"]
        else:
            raise Refusal("ResourceNotFoundException", f"{role} has no access entry.", 404)
        groups = body.members.get("kubernetesGroups", [])
        if any(kind != "STANDARD" or each.startswith("system:") for each in groups):
            raise _invalid("Only a STANDARD entry has groups, and none may start with system:")
        access = cluster.access | {role: {"kind": kind, "groups": groups}}
        self.state.clusters.change(arn, access=access)
        entry = {"clusterName": name, "principalArn": role, "kubernetesGroups": groups}
        return json_reply({"accessEntry": entry | {"type": kind}})

    def _new_entry(self, cluster: Cluster, role: str, body: Input) -> str:
        if role not in [each.arn for each in self.state.roles.values()]:
            raise _invalid("The specified principalArn is invalid: invalid principal.")
        if role in cluster.access:
            raise Refusal("ResourceInUseException", f"{role} already has an access entry.", 409)
        return body.optional_text("type", "STANDARD|HYBRID_LINUX") or "STANDARD"


def _invalid(message: str) -> Refusal:
    return Refusal("InvalidParameterException", message)


def _remote_networks(cluster: Cluster, body: Input) -> dict[str, list[str]]:
    """A list that is given replaces the cluster's, and one that is left out stays."""
    given = body.members.get("remoteNetworkConfig")
    if not given:
        raise _invalid("The fake updates remoteNetworkConfig only.")
    lists = {field: getattr(cluster, field) for field in REMOTE.values()}
    for member, networks in given.items():
        if len(networks) > 1:
            raise _invalid(f"Only one item is allowed in {member}.")
        lists[REMOTE[member]] = [cidr for each in networks for cidr in each["cidrs"]]
    try:
        ranges = [IPv4Network(cidr) for cidrs in lists.values() for cidr in cidrs]
    except ValueError as error:
        raise _invalid(str(error)) from None
    for one, other in combinations([*ranges, IPv4Network(cluster.service_cidr)], 2):
        if one.overlaps(other):
            raise _invalid(f"{one} overlaps {other}.")
    return lists


def _description(cluster: Cluster) -> dict[str, object]:
    """EKS writes `null` for what it does not have, rather than leaving the member out."""
    reachable = cluster.status not in ("CREATING", "PENDING")
    ca_data = base64.b64encode(cluster.ca_pem.encode()).decode()
    remote = {
        member: [{"cidrs": cidrs}] if (cidrs := getattr(cluster, field)) else None
        for member, field in REMOTE.items()
    }
    return {
        "name": cluster.name,
        "arn": cluster.arn,
        "createdAt": round(cluster.created, 3),
        "version": cluster.version,
        "platformVersion": "eks.1",
        "status": cluster.status,
        "endpoint": cluster.endpoint if reachable else None,
        "certificateAuthority": {"data": ca_data if reachable else None},
        "roleArn": global_arn("iam", WORLD[cluster.region].partition, "role/eks-cluster"),
        "resourcesVpcConfig": {
            "vpcId": cluster.vpc,
            "subnetIds": cluster.subnets,
            "clusterSecurityGroupId": cluster.security_group,
            "publicAccessCidrs": cluster.public_access_cidrs,
            "endpointPublicAccess": cluster.public_access,
            "endpointPrivateAccess": cluster.private_access,
        },
        "kubernetesNetworkConfig": {
            "serviceIpv4Cidr": cluster.service_cidr,
            "serviceIpv6Cidr": None,
            "ipFamily": cluster.ip_family,
        },
        "remoteNetworkConfig": remote if any(remote.values()) else None,
        "accessConfig": {"authenticationMode": cluster.authentication_mode},
        "outpostConfig": None,
        "tags": {},
    }


def _access_entries(cluster: Cluster, query: dict[str, str]) -> dict[str, object]:
    size = query.get("maxResults", "100")
    token = query.get("nextToken", "0")
    if not (size.isdecimal() and 1 <= int(size) <= 100 and token.isdecimal()):
        raise _invalid("maxResults or nextToken is not valid")
    arns = sorted(cluster.access)
    end = int(token) + int(size)
    return {
        "accessEntries": arns[int(token) : end],
        "nextToken": str(end) if end < len(arns) else None,
    }
