"""The calls that only the SSM agent makes. botocore has no model of them."""

import base64
import secrets

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from fake_aws import iam
from fake_aws.entities import Instance
from fake_aws.iam import identities
from fake_aws.protocols.modelled import Output
from fake_aws.signing import read_claim
from fake_aws.ssm import instances
from fake_aws.state import State
from fake_aws.wire import Input, Problem, Refusal, Request

UUID = "[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}"
INSTANCE_ID = "mi-[0-9a-f]{17}"
PUBLIC_KEY = ".{392,}"
PSS = padding.PSS(padding.MGF1(hashes.SHA256()), salt_length=32)

HEARTBEAT_MEMBERS = {
    "AgentName": ".+",
    "AgentStatus": ".+",
    "AgentVersion": r"[0-9]{1,6}(\.[0-9]{1,6}){2,3}",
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


def _register(state: State, request: Request, body: Input) -> Output:
    activation_id = body.text("ActivationId", UUID)
    code = body.text("ActivationCode", ".{20,250}")
    fingerprint = body.text("Fingerprint", ".+")
    public_key = body.text("PublicKey", PUBLIC_KEY)
    body.text("PublicKeyType", "Rsa")
    activation = state.activations.get(activation_id)
    if activation is None or (activation.code, activation.region) != (code, request.region):
        raise Refusal("InvalidActivation")
    if activation.deleted:
        raise Refusal("InvalidActivation")
    if request.arrived >= activation.expires:
        raise Refusal("ActivationExpired")
    if len(state.instances_of(activation.id)) >= activation.limit:
        raise Refusal("RegistrationLimitExceeded")
    _public_key(public_key)
    instance_id = "mi-0" + secrets.token_hex(8)
    instance = Instance(instance_id, activation.id, fingerprint, public_key, request.arrived)
    state.instances.put(instance_id, instance)
    request.principal = instance_id
    return {"InstanceId": instance_id}


def _role_token(state: State, request: Request, body: Input) -> Output:
    instance = _key_holder(state, request)
    if request.arrived < instance.created + state.delays.registration:
        raise Refusal("InvalidInstanceId", f"Not existing InstanceId {instance.id}")
    if body.text("Fingerprint") != instance.fingerprint:
        raise Refusal("MachineFingerprintDoesNotMatch", "Fingerprint does not match")
    activation = state.activations[instance.activation_id]
    expires = request.arrived + activation.session_seconds
    role = state.find_role(activation.role)
    if role is None or not identities.trusts(role, "ssm", request.region):
        raise Refusal(Problem.DENIED, f"Unable to assume the role {activation.role}")
    key = iam.assume_role(state, role, instance.id, expires, request.client).key
    return {
        "AccessKeyId": key.id,
        "SecretAccessKey": key.secret,
        "SessionToken": key.token,
        "TokenExpirationDate": round(expires + request.skew, 3),
        "UpdateKeyPair": instance.must_rotate,
    }


def _update_key(state: State, request: Request, body: Input) -> Output:
    instance = _key_holder(state, request)
    public_key = body.text("NewPublicKey", PUBLIC_KEY)
    body.text("NewPublicKeyType", "Rsa")
    _public_key(public_key)
    if any(each.public_key == public_key for each in state.instances.values()):
        raise Refusal("PublicKeyAlreadyRegistered")
    state.instances.change(
        instance.id,
        public_key=public_key,
        must_rotate=False,
        key_rotations=instance.key_rotations + 1,
    )
    return {}


def _heartbeat(state: State, request: Request, body: Input) -> Output:
    caller = iam.Caller(state, iam.authenticate(state, request, "ssm"), request.region)
    instance_id = body.text("InstanceId", INSTANCE_ID)
    instance = instances.authorised(caller, "ssm:UpdateInstanceInformation", instance_id)
    if caller.principal.key.session != instance.id:
        raise Refusal(Problem.DENIED, "Caller identity does not match the given InstanceId")
    given = {name: body.optional_text(name, rule) for name, rule in HEARTBEAT_MEMBERS.items()}
    state.instances.change(
        instance.id,
        heartbeats=instance.heartbeats + 1,
        last_heartbeat=request.arrived,
        information={name: value for name, value in given.items() if value is not None},
    )
    return {}


def _key_holder(state: State, request: Request) -> Instance:
    """The instance whose registered RSA key signed the request."""
    claim = read_claim(request, "ssm")
    instance = instances.find(state, request.region, claim.key_id)
    try:
        signature = base64.b64decode(claim.signature, validate=True)
        key = _public_key(instance.public_key)
        key.verify(signature, claim.string_to_sign, PSS, hashes.SHA256())
    except (InvalidSignature, ValueError):
        raise Refusal(Problem.DENIED, "Authentication failed") from None
    request.principal = instance.id
    return instance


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


CALLS = {
    "RegisterManagedInstance": _register,
    "RequestManagedInstanceRoleToken": _role_token,
    "UpdateManagedInstancePublicKey": _update_key,
    "UpdateInstanceInformation": _heartbeat,
}
