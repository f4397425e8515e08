"""The ECR API: GetAuthorizationToken."""

import base64
from collections.abc import Mapping

from fake_aws import iam
from fake_aws.names import registry_host
from fake_aws.service import JsonOperation, JsonRpcService
from fake_aws.state import RegistryLogin
from fake_aws.wire import JSON_RPC, Input, Problem, Request, Spelling

LOGIN_SECONDS = 12 * 3600
SPELLING: Spelling = {**JSON_RPC, Problem.INTERNAL: (500, "ServerException")}


class Ecr(JsonRpcService):
    spelling = SPELLING
    target = "AmazonEC2ContainerRegistry_V20150921"

    def operations(self) -> Mapping[str, JsonOperation]:
        return {"GetAuthorizationToken": self._log_in}

    def _log_in(self, request: Request, body: Input) -> Mapping[str, object]:
        principal = iam.authenticate(self.state, request, "ecr")
        principal.require("ecr:GetAuthorizationToken", "*")
        password = iam.random_base64(1000)
        login = RegistryLogin(principal.key.id, request.region, request.arrived + LOGIN_SECONDS)
        self.state.logins.put(password, login)
        data = {
            "authorizationToken": base64.b64encode(f"AWS:{password}".encode()).decode(),
            "expiresAt": round(login.expires + request.skew, 3),
            "proxyEndpoint": f"https://{registry_host(request.region)}",
        }
        return {"authorizationData": [data]}
