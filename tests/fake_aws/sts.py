"""STS: GetCallerIdentity, signed in the header or presigned, and AssumeRoleWithWebIdentity."""

from types import MappingProxyType

from fake_aws import iam
from fake_aws.names import ACCOUNT
from fake_aws.protocols.model import Invalid
from fake_aws.protocols.modelled import Output
from fake_aws.protocols.query import QueryService, error_content
from fake_aws.wire import Refusal, Reply, Request, json_reply

OPERATION = "GetCallerIdentity"
WEB_IDENTITY = "AssumeRoleWithWebIdentity"
VERSION = "2011-06-15"


def get_caller_identity(caller: iam.Caller) -> Output:
    """It needs no permission."""
    return {"Arn": caller.principal.arn, "UserId": caller.principal.user_id, "Account": ACCOUNT}


def _wants_json(request: Request) -> bool:
    return request.header("Accept") == "application/json"


class Sts(QueryService):
    name = "sts"
    handlers = MappingProxyType({OPERATION: get_caller_identity})

    def operation(self, request: Request) -> str:
        unsigned = request.form().get("Action") == WEB_IDENTITY
        return WEB_IDENTITY if unsigned else super().operation(request)

    def answer(self, request: Request, operation: str) -> Reply:
        if operation == WEB_IDENTITY:
            return self.write(request, operation, self._assume(request))
        return super().answer(request, operation)

    def _assume(self, request: Request) -> Output:
        """There is no issuer: a role's own name is the one token that it trusts."""
        try:
            members = self.members(request, WEB_IDENTITY)
        except Invalid as invalid:
            raise self.refusal(invalid) from None
        expires = request.arrived + 3600
        role = self.state.find_role(members["RoleArn"])
        if role is None or members["WebIdentityToken"] != role.name:
            raise Refusal("InvalidIdentityToken", "The token is not one that the role trusts")
        key = iam.assume_role(self.state, role, members["RoleSessionName"], expires, "").key
        credentials = {
            "AccessKeyId": key.id,
            "SecretAccessKey": key.secret,
            "SessionToken": key.token,
            "Expiration": expires,
        }
        return {"Credentials": credentials}

    def write(self, request: Request, operation: str, output: Output) -> Reply:
        if not _wants_json(request):
            return super().write(request, operation, output)
        content = {f"{operation}Result": output, "ResponseMetadata": {"RequestId": request.id}}
        return json_reply({f"{operation}Response": content})

    def error(self, request: Request, status: int, code: str, message: str) -> Reply:
        if _wants_json(request):
            return json_reply(error_content(request, status, code, message), status)
        return super().error(request, status, code, message)
