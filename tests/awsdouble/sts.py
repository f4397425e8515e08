"""STS: GetCallerIdentity, signed in the header or presigned, answered in XML or JSON."""

from urllib.parse import parse_qsl

from awsdouble import iam
from awsdouble.names import ACCOUNT
from awsdouble.service import UNKNOWN_OPERATION, Service
from awsdouble.state import State
from awsdouble.wire import QUERY, STS_NAMESPACE, Refusal, Reply, Request, json_reply, xml_reply

OPERATION = "GetCallerIdentity"
VERSION = "2011-06-15"


def caller(state: State, request: Request) -> iam.Principal:
    """Who made a GetCallerIdentity call, which needs no permission."""
    action, version = _action(request)
    if (action, version) != (OPERATION, VERSION):
        raise Refusal("InvalidAction", f"Could not find operation {action} for version {version}")
    return iam.authenticate(state, request, "sts")


def _action(request: Request) -> tuple[str, str]:
    form = dict(request.parameters())
    if request.headers.get_content_type() == "application/x-www-form-urlencoded":
        form.update(parse_qsl(request.body.decode(errors="replace")))
    return form.get("Action", ""), form.get("Version", "NO_VERSION_SPECIFIED")


def _wants_json(request: Request) -> bool:
    return request.header("Accept") == "application/json"


class Sts(Service):
    spelling = QUERY

    def operation(self, request: Request) -> str:
        return OPERATION if _action(request)[0] == OPERATION else UNKNOWN_OPERATION

    def answer(self, request: Request, operation: str) -> Reply:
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
