"""STS: GetCallerIdentity, signed in the header or presigned, and AssumeRoleWithWebIdentity."""

import time
from urllib.parse import parse_qsl

from fake_aws import iam
from fake_aws.names import ACCOUNT
from fake_aws.service import UNKNOWN_OPERATION, Service
from fake_aws.state import State
from fake_aws.wire import QUERY, STS_NAMESPACE, Refusal, Reply, Request, json_reply, xml_reply

OPERATION = "GetCallerIdentity"
WEB_IDENTITY = "AssumeRoleWithWebIdentity"
VERSION = "2011-06-15"


def caller(state: State, request: Request) -> iam.Principal:
    """Who made a GetCallerIdentity call, which needs no permission."""
    action, version = _action(request)
    if (action, version) != (OPERATION, VERSION):
        raise Refusal("InvalidAction", f"Could not find operation {action} for version {version}")
    return iam.authenticate(state, request, "sts")


def _form(request: Request) -> dict[str, str]:
    form = dict(request.parameters())
    if request.headers.get_content_type() == "application/x-www-form-urlencoded":
        form.update(parse_qsl(request.body.decode(errors="replace")))
    return form


def _action(request: Request) -> tuple[str, str]:
    form = _form(request)
    return form.get("Action", ""), form.get("Version", "NO_VERSION_SPECIFIED")


def _wants_json(request: Request) -> bool:
    return request.header("Accept") == "application/json"


class Sts(Service):
    spelling = QUERY

    def operation(self, request: Request) -> str:
        action = _action(request)[0]
        return action if action in (OPERATION, WEB_IDENTITY) else UNKNOWN_OPERATION

    def _assume(self, request: Request) -> Reply:
        """There is no issuer: a role's own name is the one token that it trusts."""
        form = _form(request)
        expires = request.arrived + 3600
        role = self.state.roles.get(form.get("RoleArn", "").rpartition("/")[2])
        if role is None or form.get("WebIdentityToken") != role.name:
            raise Refusal("InvalidIdentityToken", "The token is not one that the role trusts")
        key = iam.assume_role(self.state, role, form["RoleSessionName"], expires, "").key
        credentials = {
            "AccessKeyId": key.id,
            "SecretAccessKey": key.secret,
            "SessionToken": key.token,
            "Expiration": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(expires)),
        }
        content = {f"{WEB_IDENTITY}Result": {"Credentials": credentials}}
        return xml_reply(f"{WEB_IDENTITY}Response", content, ns=STS_NAMESPACE)

    def answer(self, request: Request, operation: str) -> Reply:
        if operation == WEB_IDENTITY:
            return self._assume(request)
        principal = caller(self.state, request)
        content = {
            f"{OPERATION}Result": {
                "Arn": principal.arn,
                "UserId": principal.user_id,
                "Account": ACCOUNT,
            },
            "ResponseMetadata": {"RequestId": request.id},
        }
        if _wants_json(request):
            return json_reply({f"{OPERATION}Response": content})
        return xml_reply(f"{OPERATION}Response", content, ns=STS_NAMESPACE)

    def error(self, request: Request, status: int, code: str, message: str) -> Reply:
        fault = "Receiver" if status >= 500 else "Sender"
        content = {
            "Error": {"Type": fault, "Code": code, "Message": message},
            "RequestId": request.id,
        }
        if _wants_json(request):
            return json_reply(content, status)
        return xml_reply("ErrorResponse", content, status, STS_NAMESPACE)
