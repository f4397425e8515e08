"""EKS: DescribeCluster and ListAccessEntries."""

import base64
import re
from urllib.parse import unquote

from awsdouble import iam
from awsdouble.names import ACCOUNT
from awsdouble.service import UNKNOWN_OPERATION, RestJsonService
from awsdouble.state import Cluster, cluster_arn
from awsdouble.wire import Refusal, Reply, Request, json_reply

ROUTES = {
    "DescribeCluster": "/clusters/[^/]+",
    "ListAccessEntries": "/clusters/[^/]+/access-entries",
}


class Eks(RestJsonService):
    def operation(self, request: Request) -> str:
        for name, route in ROUTES.items():
            if request.method == "GET" and re.fullmatch(route, request.path):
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
        return json_reply(_access_entries(cluster, dict(request.parameters())))


def _description(cluster: Cluster) -> dict[str, object]:
    """EKS writes `null` for what it does not have, rather than leaving the member out."""
    reachable = cluster.status not in ("CREATING", "PENDING")
    authority = base64.b64encode(cluster.ca_pem.encode()).decode()
    remote = {
        member: [{"cidrs": cidrs}] if cidrs else None
        for member, cidrs in (
            ("remoteNodeNetworks", cluster.remote_node_cidrs),
            ("remotePodNetworks", cluster.remote_pod_cidrs),
        )
    }
    return {
        "name": cluster.name,
        "arn": cluster.arn,
        "createdAt": round(cluster.created, 3),
        "version": cluster.version,
        "platformVersion": "eks.1",
        "status": cluster.status,
        "endpoint": cluster.endpoint if reachable else None,
        "certificateAuthority": {"data": authority if reachable else None},
        "roleArn": f"arn:aws:iam::{ACCOUNT}:role/eks-cluster",
        "kubernetesNetworkConfig": {
            "serviceIpv4Cidr": cluster.service_cidr,
            "serviceIpv6Cidr": None,
            "ipFamily": "ipv4",
        },
        "remoteNetworkConfig": remote if any(remote.values()) else None,
        "accessConfig": {"authenticationMode": "API"},
        "outpostConfig": None,
        "tags": {},
    }


def _access_entries(cluster: Cluster, query: dict[str, str]) -> dict[str, object]:
    size, token = query.get("maxResults", "100"), query.get("nextToken", "0")
    if not (size.isdecimal() and 1 <= int(size) <= 100 and token.isdecimal()):
        raise Refusal("InvalidParameterException", "maxResults or nextToken is not valid")
    arns = sorted(cluster.access)
    end = int(token) + int(size)
    return {
        "accessEntries": arns[int(token) : end],
        "nextToken": str(end) if end < len(arns) else None,
    }
