"""Systems Manager: hybrid activations, and the managed instances that they register."""

import base64
import re
import secrets
import uuid
from collections.abc import Mapping

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from fake_aws import iam
from fake_aws.names import arn, global_arn
from fake_aws.service import JsonOperation, JsonRpcService
from fake_aws.signing import read_claim
from fake_aws.state import Activation, Instance, Role, State
from fake_aws.wire import Input, Problem, Refusal, Request

DAY = 86400
UUID = "[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}"
INSTANCE_ID = "mi-[0-9a-f]{17}"
PUBLIC_KEY = ".{392,}"
ONLINE_SECONDS = 15 * 60
PSS = padding.PSS(padding.MGF1(hashes.SHA256()), salt_length=32)

HEARTBEAT_MEMBERS = {
    "AgentName": ".+",
    "AgentStatus": ".+",
    "AgentVersion": ".{5,}",
    "AvailabilityZone": ".*",
    "AvailabilityZoneId": ".*",
    "ComputerName": ".{1,255}",
    "IPAddress": ".{1,46}",
    "InstanceId": INSTANCE_ID,
    "PlatformName": ".*",
    "PlatformType": "Linux|Windows|MacOS",
    "PlatformVersion": ".*",
    "SSMConnectionChannel": ".*",
}
DESCRIBED_MEMBERS = (
    "AgentVersion",
    "ComputerName",
    "IPAddress",
    "PlatformName",
    "PlatformType",
    "PlatformVersion",
)
FILTERED_MEMBERS = {
    "ActivationIds": "ActivationId",
    "IamRole": "IamRole",
    "InstanceIds": "InstanceId",
    "PingStatus": "PingStatus",
    "ResourceType": "ResourceType",
}

type Output = Mapping[str, object]


def activate(
    state: State, role: Role, region: str, limit: int, expires: float, session_seconds: float
) -> Activation:
    code = iam.random_base64(15)
    activation = Activation(
        str(uuid.uuid4()), code, region, role.name, limit, expires, session_seconds
    )
    return state.activations.put(activation.id, activation)


class Ssm(JsonRpcService):
    target = "AmazonSSM"

    def operations(self) -> Mapping[str, JsonOperation]:
        return {
            "CreateActivation": self._create_activation,
            "RegisterManagedInstance": self._register,
            "RequestManagedInstanceRoleToken": self._role_token,
            "UpdateManagedInstancePublicKey": self._update_key,
            "UpdateInstanceInformation": self._heartbeat,
            "DescribeInstanceInformation": self._describe,
            "DeregisterManagedInstance": self._deregister,
        }

    def _create_activation(self, request: Request, body: Input) -> Output:
        principal = iam.authenticate(self.state, request, "ssm")
        principal.require("ssm:CreateActivation", _arn(request, "*"))
        name = body.text("IamRole", ".{1,64}")
        role_arn = global_arn("iam", principal.key.partition, f"role/{name}")
        principal.require("iam:PassRole", role_arn)
        role = self.state.find_role(name)
        if role is None or role.arn != role_arn:
            raise Refusal("ValidationException", f"Not existing role: {role_arn}")
        limit = int(body.number("RegistrationLimit", 1, 1000, default=1))
        now = request.now
        expires = body.number("ExpirationDate", now, now + 30 * DAY, default=now + DAY)
        activation = activate(self.state, role, request.region, limit, expires - request.skew, 3600)
        return {"ActivationId": activation.id, "ActivationCode": activation.code}

    def _register(self, request: Request, body: Input) -> Output:
        activation_id = body.text("ActivationId", UUID)
        code = body.text("ActivationCode", ".{20,250}")
        fingerprint = body.text("Fingerprint", ".+")
        public_key = body.text("PublicKey", PUBLIC_KEY)
        body.text("PublicKeyType", "Rsa")
        activation = self.state.activations.get(activation_id)
        if activation is None or (activation.code, activation.region) != (code, request.region):
            raise Refusal("InvalidActivation")
        if request.arrived >= activation.expires:
            raise Refusal("ActivationExpired")
        if len(self.state.instances_of(activation.id)) >= activation.limit:
            raise Refusal("RegistrationLimitExceeded")
        _public_key(public_key)
        instance_id = "mi-0" + secrets.token_hex(8)
        instance = Instance(instance_id, activation.id, fingerprint, public_key, request.arrived)
        self.state.instances.put(instance_id, instance)
        request.principal = instance_id
        return {"InstanceId": instance_id}

    def _role_token(self, request: Request, body: Input) -> Output:
        instance = self._key_holder(request)
        if body.text("Fingerprint") != instance.fingerprint:
            raise Refusal("MachineFingerprintDoesNotMatch", "Fingerprint does not match")
        activation = self.state.activations[instance.activation_id]
        expires = request.arrived + activation.session_seconds
        role = self.state.roles[activation.role]
        key = iam.assume_role(self.state, role, instance.id, expires, request.client).key
        return {
            "AccessKeyId": key.id,
            "SecretAccessKey": key.secret,
            "SessionToken": key.token,
            "TokenExpirationDate": round(expires + request.skew, 3),
            "UpdateKeyPair": instance.must_rotate,
        }

    def _update_key(self, request: Request, body: Input) -> Output:
        instance = self._key_holder(request)
        public_key = body.text("NewPublicKey", PUBLIC_KEY)
        body.text("NewPublicKeyType", "Rsa")
        _public_key(public_key)
        if any(each.public_key == public_key for each in self.state.instances.values()):
            raise Refusal("PublicKeyAlreadyRegistered")
        self.state.instances.change(
            instance.id,
            public_key=public_key,
            must_rotate=False,
            key_rotations=instance.key_rotations + 1,
        )
        return {}

    def _heartbeat(self, request: Request, body: Input) -> Output:
        principal, instance = self._target(request, body, "ssm:UpdateInstanceInformation")
        if principal.key.session != instance.id:
            raise Refusal(Problem.DENIED, "Caller identity does not match the given InstanceId")
        given = {name: body.optional_text(name, rule) for name, rule in HEARTBEAT_MEMBERS.items()}
        self.state.instances.change(
            instance.id,
            heartbeats=instance.heartbeats + 1,
            last_heartbeat=request.arrived,
            information={name: value for name, value in given.items() if value is not None},
        )
        return {}

    def _deregister(self, request: Request, body: Input) -> Output:
        _, instance = self._target(request, body, "ssm:DeregisterManagedInstance")
        self.state.instances.change(instance.id, registered=False)
        return {}

    def _describe(self, request: Request, body: Input) -> Output:
        principal = iam.authenticate(self.state, request, "ssm")
        principal.require("ssm:DescribeInstanceInformation", _arn(request, "*"))
        found = [
            self._description(request, instance)
            for instance in self.state.instances.values()
            if self._visible(request, instance)
        ]
        for member, values in _filters(body):
            found = [each for each in found if each[member] in values]
        size = int(body.number("MaxResults", 5, 50, default=10))
        start = int(body.optional_text("NextToken", r"\d{1,9}") or 0)
        more = {"NextToken": str(start + size)} if start + size < len(found) else {}
        return {"InstanceInformationList": found[start : start + size], **more}

    def _description(self, request: Request, instance: Instance) -> Output:
        description: dict[str, object] = {
            "InstanceId": instance.id,
            "ActivationId": instance.activation_id,
            "IamRole": self.state.activations[instance.activation_id].role,
            "RegistrationDate": round(instance.created + request.skew, 3),
            "ResourceType": "ManagedInstance",
            "PingStatus": "ConnectionLost",
        }
        if instance.last_heartbeat is not None:
            description["LastPingDateTime"] = round(instance.last_heartbeat + request.skew, 3)
            if request.arrived - instance.last_heartbeat < ONLINE_SECONDS:
                description["PingStatus"] = "Online"
        reported = instance.information
        return description | {key: reported[key] for key in DESCRIBED_MEMBERS if key in reported}

    def _key_holder(self, request: Request) -> Instance:
        """The instance whose registered RSA key signed the request."""
        claim = read_claim(request, "ssm")
        instance = self._instance(request, claim.key_id)
        try:
            signature = base64.b64decode(claim.signature, validate=True)
            key = _public_key(instance.public_key)
            key.verify(signature, claim.string_to_sign, PSS, hashes.SHA256())
        except (InvalidSignature, ValueError):
            raise Refusal(Problem.DENIED, "Authentication failed") from None
        request.principal = instance.id
        return instance

    def _target(self, request: Request, body: Input, action: str) -> tuple[iam.Principal, Instance]:
        """The caller, and the instance that they name and may act on."""
        principal = iam.authenticate(self.state, request, "ssm")
        instance_id = body.text("InstanceId", INSTANCE_ID)
        principal.require(action, _arn(request, f"managed-instance/{instance_id}"))
        return principal, self._instance(request, instance_id)

    def _instance(self, request: Request, instance_id: str) -> Instance:
        instance = self.state.instances.get(instance_id)
        if instance is None or not self._visible(request, instance):
            raise Refusal("InvalidInstanceId", f"Not existing InstanceId {instance_id}")
        return instance

    def _visible(self, request: Request, instance: Instance) -> bool:
        region = self.state.activations[instance.activation_id].region
        return instance.registered and region == request.region


def _arn(request: Request, resource: str) -> str:
    return arn("ssm", request.region, resource)


def _public_key(encoded: str) -> rsa.RSAPublicKey:
    try:
        der = base64.b64decode(encoded, validate=True)
        key = serialization.load_der_public_key(der)
    except (UnsupportedAlgorithm, ValueError):
        raise Refusal("InvalidPublicKey") from None
    # The parser also takes a bare PKCS#1 key, which differs once it is written back.
    info = key.public_bytes(
        serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    if not isinstance(key, rsa.RSAPublicKey) or key.key_size != 2048 or info != der:
        raise Refusal("InvalidPublicKey")
    return key


def _filters(body: Input) -> list[tuple[str, list[object]]]:
    """Each filter, as the member of a description that it tests and the values it admits."""
    given = body.members.get("Filters", [])
    if "InstanceInformationFilterList" in body.members or not isinstance(given, list):
        raise Refusal("InvalidFilterKey", "Only a list of Filters is served")
    filters = []
    for each in given:
        match each:
            case {"Key": str(key), "Values": [_, *_] as values} if key in FILTERED_MEMBERS:
                shaped = all(re.fullmatch(r"m?i-\w{8,17}", str(value)) for value in values)
                if key == "InstanceIds" and not shaped:
                    raise Refusal("InvalidInstanceInformationFilterValue")
                filters.append((FILTERED_MEMBERS[key], list(values)))
            case _:
                raise Refusal("InvalidFilterKey")
    return filters
