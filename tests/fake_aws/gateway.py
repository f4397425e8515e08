"""Takes each request to its service, through any fault, and logs the outcome."""

import re
import traceback
from urllib.parse import unquote

from fake_aws import webhook
from fake_aws.cloudformation.api import CloudFormation
from fake_aws.control import Call
from fake_aws.ec2.api import Ec2
from fake_aws.ecr import Ecr
from fake_aws.eks.api import Eks
from fake_aws.faults import Faults
from fake_aws.iam.api import Iam
from fake_aws.names import SERVICES, look_up
from fake_aws.registry import LayerBucket, Registry
from fake_aws.rolesanywhere import RolesAnywhere
from fake_aws.s3 import S3
from fake_aws.service import Service
from fake_aws.ssm.api import Ssm
from fake_aws.state import State
from fake_aws.sts import Sts
from fake_aws.wire import Problem, Refusal, Reply, Request

INJECTED: dict[str, tuple[Problem | str, str]] = {
    "fail": (Problem.INTERNAL, "An internal error occurred"),
    "throttle": (Problem.THROTTLED, "Rate exceeded"),
    "deny": (Problem.DENIED, "No identity-based policy allows the action"),
    "time-out": ("RequestTimeout", "The connection was not written to in time"),
}
SCOPE = re.compile("/(?P<service>[a-z0-9]+)/aws4_request")


def _meant_service(request: Request) -> str:
    """Where the host does not say. Only SSM's registration and S3's reads come unsigned."""
    if scope := SCOPE.search(request.header("Authorization") or unquote(request.query)):
        return scope["service"]
    return "ssm" if "X-Amz-Target" in request.headers else "s3"


class Gateway:
    def __init__(self, state: State, faults: Faults, registry: tuple[str, int] | None) -> None:
        self.state = state
        self._faults = faults
        self._services: dict[str, Service] = {
            "cloudformation": CloudFormation(state),
            "ec2": Ec2(state),
            "ecr": Ecr(state),
            "eks": Eks(state),
            "iam": Iam(state),
            "layers": LayerBucket(state, registry),
            "registry": Registry(state, registry),
            "rolesanywhere": RolesAnywhere(state),
            "s3": S3(state),
            "ssm": Ssm(state),
            "sts": Sts(state),
            "webhook": webhook.Webhook(state),
        }

    def handle(self, request: Request) -> Reply | None:
        """The reply, or None if the connection is to be cut without one."""
        service = self._route(request)
        if service is None:
            return Reply(421, f"Nothing is served for {request.header('Host')}\n".encode())
        operation = service.operation(request)
        fault = self._faults.take(operation, request.client)
        if fault is None:
            return self._apply(service, operation, request)

        reply = None
        if fault.mode in INJECTED:
            reply = self._refuse(service, operation, request, Refusal(*INJECTED[fault.mode]))
        elif fault.mode == "drop":
            self._log(request, operation, 0)
        elif fault.mode != "hold":
            reply = self._apply(service, operation, request)
        self._faults.count_hit(fault)
        if fault.mode in ("hold", "apply-then-hold"):
            fault.removed.wait()
        if fault.mode == "hold":
            return self._apply(service, operation, request)
        return None if fault.mode == "apply-then-drop" else reply

    def _route(self, request: Request) -> Service | None:
        if found := look_up(SERVICES, request.host):
            name, request.region = found
        elif route := webhook.ROUTE.fullmatch(request.path):
            name = "webhook"
            request.region = route["region"]
        else:
            return None
        if name == "any" and (name := _meant_service(request)) == "iam":
            request.region = "us-east-1"
        return self._services.get(name)

    def _apply(self, service: Service, operation: str, request: Request) -> Reply:
        try:
            reply = service.serve(request, operation)
        except Refusal as refusal:
            return self._refuse(service, operation, request, refusal)
        except Exception as error:
            traceback.print_exc()
            return self._refuse(service, operation, request, Refusal("FakeBug", repr(error), 500))
        self._log(request, operation, reply.status)
        return reply

    def _refuse(self, service: Service, operation: str, request: Request, why: Refusal) -> Reply:
        status, code = why.spell(service.spelling)
        self._log(request, operation, status, code, why.message)
        return service.error(request, status, code, why.message)

    def _log(
        self, request: Request, operation: str, status: int, error: str = "", message: str = ""
    ) -> None:
        call = Call(
            time=request.arrived,
            client=request.client,
            host=request.host,
            region=request.region,
            operation=operation,
            principal=request.principal,
            status=status,
            error=error,
            message=message,
            user_agent=request.header("User-Agent"),
        )
        with self.state.lock:
            self.state.calls.put(request.id, call)
