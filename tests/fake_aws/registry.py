"""ECR's pull endpoint and its layer bucket, in front of a plain registry that holds the images."""

import base64
import hmac
import http.client
import re
from urllib.parse import urlencode

from fake_aws import iam
from fake_aws.iam import identities
from fake_aws.names import WORLD, layer_host
from fake_aws.service import UNKNOWN_OPERATION, Service
from fake_aws.state import State
from fake_aws.wire import (
    QUERY,
    Problem,
    Refusal,
    Reply,
    Request,
    Spelling,
    json_reply,
    xml_reply,
)

ROUTE = re.compile("/v2/(?P<repository>[a-z0-9._/-]+)/(?P<kind>manifests|blobs)/[^/]+")
OPERATIONS = {"manifests": "BatchGetImage", "blobs": "GetDownloadUrlForLayer"}
PING = "RegistryPing"
LINK_SECONDS = 3600
FORWARDED = ("Accept", "Range")
RETURNED = (
    "Accept-Ranges",
    "Content-Length",
    "Content-Range",
    "Content-Type",
    "Docker-Content-Digest",
)

REGISTRY_SPELLING: Spelling = {
    Problem.UNSIGNED: (401, "UNAUTHORIZED"),
    Problem.DENIED: (403, "DENIED"),
    Problem.THROTTLED: (429, "TOOMANYREQUESTS"),
    Problem.INTERNAL: (500, "UNKNOWN"),
}
BUCKET_SPELLING: Spelling = {
    **QUERY,
    Problem.THROTTLED: (503, "SlowDown"),
    Problem.INTERNAL: (500, "InternalError"),
}


class Front(Service):
    """A service that relays to the backing registry, which it does without the state's lock."""

    def __init__(self, state: State, backend: tuple[str, int] | None) -> None:
        super().__init__(state)
        self._backend = backend

    def serve(self, request: Request, operation: str) -> Reply:
        return self.answer(request, operation)

    def relay(self, request: Request, method: str) -> Reply:
        if self._backend is None:
            raise Refusal("NAME_UNKNOWN", "The repository does not exist in the registry", 404)
        headers = {name: request.header(name) for name in FORWARDED if name in request.headers}
        connection = http.client.HTTPConnection(*self._backend, timeout=60)
        try:
            connection.request(method, request.path, headers=headers)
            response = connection.getresponse()
            kept = {name: value for name in RETURNED if (value := response.getheader(name))}
            return Reply(response.status, response.read(), kept)
        except (OSError, http.client.HTTPException) as error:
            raise Refusal(Problem.INTERNAL, f"The backing registry failed: {error}") from None
        finally:
            connection.close()

    def link_signature(self, request: Request, expires: str) -> str:
        with self.state.lock:
            secret = identities.user_key(
                self.state, identities.admin(self.state, request.region)
            ).secret
        link = f"{request.region} {request.path} {expires}"
        return hmac.digest(secret.encode(), link.encode(), "sha256").hex()


class Registry(Front):
    spelling = REGISTRY_SPELLING

    def operation(self, request: Request) -> str:
        if request.method not in ("GET", "HEAD"):
            return UNKNOWN_OPERATION
        if request.path == "/v2/":
            return PING
        route = ROUTE.fullmatch(request.path)
        return OPERATIONS[route["kind"]] if route else UNKNOWN_OPERATION

    def answer(self, request: Request, operation: str) -> Reply:
        principal = self._log_in(request)
        if operation == PING:
            return Reply(200, headers={"Docker-Distribution-Api-Version": "registry/2.0"})
        route = ROUTE.fullmatch(request.path)
        if route is None or operation == UNKNOWN_OPERATION:
            raise Refusal("UNSUPPORTED", "This registry serves only pulls", 405)
        account = request.header("Host").partition(".")[0]
        owner = f"{WORLD[request.region].partition}:ecr:{request.region}:{account}"
        repository = f"arn:{owner}:repository/{route['repository']}"
        principal.require(f"ecr:{operation}", repository)
        if route["kind"] == "manifests" or request.method == "HEAD":
            return self.relay(request, request.method)
        if self.relay(request, "HEAD").status == 404:
            raise Refusal("BLOB_UNKNOWN", "The layer does not exist in the repository", 404)
        expires = str(int(request.arrived) + LINK_SECONDS)
        query = urlencode({"Expires": expires, "Signature": self.link_signature(request, expires)})
        link = f"https://{layer_host(request.region)}{request.path}?{query}"
        return Reply(307, headers={"Location": link})

    def _log_in(self, request: Request) -> iam.Principal:
        scheme, _, encoded = request.header("Authorization").partition(" ")
        try:
            user, _, password = base64.b64decode(encoded, validate=True).decode().partition(":")
        except ValueError:
            user = password = ""
        with self.state.lock:
            login = self.state.logins.get(password)
            if login is None or (scheme, user, login.region) != ("Basic", "AWS", request.region):
                raise Refusal(Problem.UNSIGNED, "Not Authorized")
            principal = iam.owner(self.state, self.state.access_keys[login.access_key_id])
        request.principal = principal.arn
        if request.arrived >= login.expires:
            raise Refusal(Problem.DENIED, "Your authorization token has expired.")
        return principal

    def error(self, request: Request, status: int, code: str, message: str) -> Reply:
        if status != 401:
            return json_reply({"errors": [{"code": code, "message": message}]}, status)
        challenge = f'Basic realm="https://{request.header("Host")}/",service="ecr.amazonaws.com"'
        headers = {"Content-Type": "text/plain; charset=utf-8", "WWW-Authenticate": challenge}
        return Reply(status, f"{message}\n".encode(), headers)


class LayerBucket(Front):
    spelling = BUCKET_SPELLING

    def operation(self, request: Request) -> str:
        return "GetObject" if request.method == "GET" else UNKNOWN_OPERATION

    def answer(self, request: Request, operation: str) -> Reply:
        if "Authorization" in request.headers:
            raise Refusal("InvalidArgument", "Only one auth mechanism allowed")
        query = dict(request.parameters())
        expires = query.get("Expires", "")
        expected = self.link_signature(request, expires)
        if operation == UNKNOWN_OPERATION or query.get("Signature") != expected:
            raise Refusal(Problem.BAD_SIGNATURE, "The link's signature does not match")
        if request.arrived >= int(expires):
            raise Refusal(Problem.DENIED, "Request has expired")
        return self.relay(request, "GET")

    def error(self, request: Request, status: int, code: str, message: str) -> Reply:
        content = {"Code": code, "Message": message, "RequestId": request.id}
        return xml_reply("Error", content, status)
