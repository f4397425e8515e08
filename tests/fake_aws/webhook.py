"""The TokenReview webhook, through which an API server authenticates `k8s-aws-v1` tokens."""

import base64
import re
from dataclasses import replace
from email.message import Message
from urllib.parse import urlsplit

from fake_aws import iam, sts
from fake_aws.eks import access
from fake_aws.entities import Cluster, cluster_arn
from fake_aws.names import ACCOUNT, SERVICES, WORLD
from fake_aws.service import Service
from fake_aws.wire import QUERY, Input, Problem, Refusal, Reply, Request, Spelling, json_reply

ROUTE = re.compile("/authenticate/(?P<region>[^/]+)/(?P<cluster>[^/]+)")
TOKEN = re.compile(r"k8s-aws-v1\.(?P<url>[A-Za-z0-9_-]+)")
MAX_TOKEN_BYTES = 4096
CLUSTER_HEADER = "x-k8s-aws-id"
PARAMETERS = {
    "action",
    "version",
    "x-amz-algorithm",
    "x-amz-credential",
    "x-amz-date",
    "x-amz-expires",
    "x-amz-security-token",
    "x-amz-signature",
    "x-amz-signedheaders",
}

# A refusal is an HTTP error, as from aws-iam-authenticator, so the API server does not cache it.
SPELLING: Spelling = {
    **{problem: (403, code) for problem, (_, code) in QUERY.items()},
    Problem.THROTTLED: (429, "Throttling"),
    Problem.INTERNAL: (500, "InternalFailure"),
}


class Webhook(Service):
    spelling = SPELLING

    def operation(self, request: Request) -> str:
        return "TokenReview"

    def answer(self, request: Request, operation: str) -> Reply:
        route = ROUTE.fullmatch(request.path)
        known = route and route["region"] in WORLD and cluster_arn(*route.groups())
        cluster = self.state.clusters.get(known or "")
        if cluster is None:
            raise Refusal("UnknownCluster", f"No cluster is served at {request.path}", 404)
        match request.method, Input(request.body).members:
            case "POST", {"apiVersion": str(version), "spec": {"token": str(token)}}:
                principal = self._bearer(request, token, cluster)
            case _:
                raise Refusal("BadRequest", "Expected a TokenReview to be posted")
        user = _user(principal, self._twin(cluster, principal.key.partition))
        status = {"authenticated": True, "user": user}
        return json_reply({"apiVersion": version, "kind": "TokenReview", "status": status})

    def _twin(self, cluster: Cluster, partition: str) -> Cluster:
        """One API server may play a cluster in each partition, under one name and endpoint."""
        wanted = (cluster.name, cluster.endpoint, partition)
        for each in (cluster, *self.state.clusters.values()):
            if (each.name, each.endpoint, WORLD[each.region].partition) == wanted:
                return each
        raise _invalid("is from another partition")

    def _bearer(self, review: Request, token: str, cluster: Cluster) -> iam.Principal:
        replay = _presigned_call(review, token, cluster.name)
        # The token's timestamp came from the node's clock, not from the API server's.
        key_id = dict(replay.parameters()).get("X-Amz-Credential", "").partition("/")[0]
        key = self.state.access_keys.get(key_id)
        if key and key.client:
            replay.skew = self.state.skew(key.client)
        try:
            return iam.authenticate(self.state, replay, "sts")
        finally:
            review.principal = replay.principal

    def error(self, request: Request, status: int, code: str, message: str) -> Reply:
        return json_reply({"status": {"authenticated": False}}, status)


def _presigned_call(review: Request, token: str, cluster: str) -> Request:
    """The STS call inside a token, as the authenticator would replay it for this cluster."""
    shape = TOKEN.fullmatch(token)
    if shape is None or len(token) > MAX_TOKEN_BYTES:
        raise _invalid("is not k8s-aws-v1 and unpadded base64url, in 4096 bytes at most")
    try:
        url = urlsplit(base64.urlsafe_b64decode(shape["url"] + "==").decode("ascii"))
    except ValueError:
        raise _invalid("does not hold a URL") from None
    service, region = SERVICES.get(url.netloc, ("", ""))
    if (url.scheme, service, url.path) != ("https", "sts", "/"):
        raise _invalid("does not name the root of an STS endpoint, over HTTPS")
    headers = Message()
    headers["Host"] = url.netloc
    headers[CLUSTER_HEADER] = cluster
    call = replace(
        review, method="GET", path="/", query=url.query, headers=headers, body=b"", region=region
    )
    query = {name.lower(): value for name, value in call.parameters()}
    if len(query) != len(call.parameters()) or not query.keys() <= PARAMETERS:
        raise _invalid("has a repeated or unexpected parameter")
    if (call.form().get("Action"), call.form().get("Version")) != (sts.OPERATION, sts.VERSION):
        raise _invalid(f"is not for {sts.OPERATION}")
    if CLUSTER_HEADER not in query.get("x-amz-signedheaders", "").lower().split(";"):
        raise _invalid(f"does not sign {CLUSTER_HEADER}")
    expires = query.get("x-amz-expires", "")
    if not expires.isdecimal() or int(expires) > 900:
        raise _invalid("needs an X-Amz-Expires from 0 to 900")
    return call


def _user(principal: iam.Principal, cluster: Cluster) -> dict[str, object]:
    entry = access.honoured(cluster, principal.identity)
    if entry is None:
        raise Refusal("NoAccessEntry", f"{principal.arn} has no access entry", 403)
    session = principal.key.session
    if entry.kind == "HYBRID_LINUX":
        username = f"system:node:{session.replace('@', '-')}"
        groups = ["system:nodes"]
    else:
        username = principal.arn
        groups = entry.groups + (["system:masters"] if access.is_administrator(entry) else [])
    return {
        "username": username,
        "uid": f"aws-iam-authenticator:{ACCOUNT}:{principal.identity.id}",
        "groups": groups,
        "extra": {
            "accessKeyId": [principal.key.id],
            "arn": [principal.arn],
            "canonicalArn": [re.sub("/.*/", "/", principal.identity.arn)],
            "principalId": [principal.identity.id],
            "sessionName": [session],
        },
    }


def _invalid(reason: str) -> Refusal:
    return Refusal("InvalidToken", f"The token {reason}", 403)
