"""The ECR API: GetAuthorizationToken."""

import base64
import time
from types import MappingProxyType

from fake_aws import iam
from fake_aws.entities import RegistryLogin
from fake_aws.names import registry_host
from fake_aws.protocols.json import JsonRpcService
from fake_aws.protocols.modelled import Output
from fake_aws.wire import JSON_RPC, Problem, Spelling

LOGIN_SECONDS = 12 * 3600
SPELLING: Spelling = {**JSON_RPC, Problem.INTERNAL: (500, "ServerException")}


def log_in(caller: iam.Caller, registry_ids: object = None) -> Output:
    """A password opens every registry, whichever were asked for."""
    caller.require("ecr:GetAuthorizationToken")
    password = iam.random_base64(1000)
    login = RegistryLogin(caller.principal.key.id, caller.region, time.time() + LOGIN_SECONDS)
    caller.state.logins.put(password, login)
    data = {
        "authorizationToken": base64.b64encode(f"AWS:{password}".encode()).decode(),
        "expiresAt": round(login.expires + caller.skew, 3),
        "proxyEndpoint": f"https://{registry_host(caller.region)}",
    }
    return {"authorizationData": [data]}


class Ecr(JsonRpcService):
    name = "ecr"
    spelling = SPELLING
    handlers = MappingProxyType({"GetAuthorizationToken": log_in})
