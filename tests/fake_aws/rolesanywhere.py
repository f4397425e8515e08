"""IAM Roles Anywhere: CreateSession, signed with a certificate's key."""

import base64
import re
import uuid

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.x509.oid import NameOID

from fake_aws import iam, names, trust
from fake_aws.entities import Profile, Role
from fake_aws.protocols.json import rest_json_error
from fake_aws.service import UNKNOWN_OPERATION, Service
from fake_aws.signing import Claim, read_claim
from fake_aws.wire import (
    REST_JSON,
    Input,
    Problem,
    Refusal,
    Reply,
    Request,
    Spelling,
    json_reply,
    rfc3339,
)

RSA_ALGORITHM = "AWS4-X509-RSA-SHA256"
ECDSA_ALGORITHM = "AWS4-X509-ECDSA-SHA256"
MUST_BE_SIGNED = ("content-type", "x-amz-date", "x-amz-x509", "x-amz-x509-chain")
MAX_CHAIN = 5
# AWS wants two characters or more. One is let through so that a lab machine may have any name.
SESSION_NAME = r"[\w+=,.@-]{1,64}"

# The API has no error of its own for a bad signature.
SPELLING: Spelling = {
    **REST_JSON,
    Problem.BAD_SIGNATURE: REST_JSON[Problem.DENIED],
    Problem.MALFORMED_SIGNATURE: REST_JSON[Problem.DENIED],
    Problem.INTERNAL: (500, "InternalServerException"),
}


def resource_arn(region: str, kind: str, resource_id: uuid.UUID) -> str:
    return names.arn("rolesanywhere", region, f"{kind}/{resource_id}")


class RolesAnywhere(Service):
    spelling = SPELLING

    def operation(self, request: Request) -> str:
        known = (request.method, request.path) == ("POST", "/sessions")
        return "CreateSession" if known else UNKNOWN_OPERATION

    def answer(self, request: Request, operation: str) -> Reply:
        if operation == UNKNOWN_OPERATION:
            raise Refusal("UnknownOperationException", status=404)
        leaf = _signer(request)
        body = Input(request.body or b"{}")
        body.members.update(pair for pair in request.parameters() if pair[0].endswith("Arn"))
        start = f"arn:{names.WORLD[request.region].partition}"
        anchor_arn = body.text("trustAnchorArn", f"{start}:rolesanywhere:.+:trust-anchor/.+")
        profile_arn = body.text("profileArn", f"{start}:rolesanywhere:.+:profile/.+")
        role_arn = body.text("roleArn", f"{start}:iam::.+:role/.+")
        wanted_name = body.optional_text("roleSessionName", SESSION_NAME)
        wanted_seconds = body.number("durationSeconds", 900, 43200, default=43200)

        self._check_trust(request, leaf, anchor_arn)
        profile = self._profile(request, profile_arn)
        if wanted_name is not None and not profile.accept_session_name:
            raise _denied("Not authorized to set roleSessionName.")
        name = wanted_name or f"{leaf.serial_number:02x}"
        seconds = min(wanted_seconds, profile.duration_seconds)
        role = self._role(profile, role_arn, leaf, name, seconds)
        issued = self.state.certificates.get(str(leaf.serial_number))
        if issued and issued.session_seconds is not None:
            seconds = min(seconds, issued.session_seconds)

        # The reply has whole seconds, and must not promise more than the key will last.
        expires = int(request.now + seconds)
        principal = iam.assume_role(self.state, role, name, expires - request.skew, request.client)
        request.principal = principal.arn
        granted = {
            "assumedRoleUser": {"arn": principal.arn, "assumedRoleId": principal.user_id},
            "credentials": {
                "accessKeyId": principal.key.id,
                "secretAccessKey": principal.key.secret,
                "sessionToken": principal.key.token,
                "expiration": rfc3339(expires),
            },
            "packedPolicySize": 0,
            "roleArn": role.arn,
            "sourceIdentity": f"CN={_common_name(leaf)}",
        }
        subject = uuid.uuid5(uuid.NAMESPACE_X500, leaf.subject.rfc4514_string())
        subject_arn = resource_arn(request.region, "subject", subject)
        return json_reply({"credentialSet": [granted], "subjectArn": subject_arn}, 201)

    def error(self, request: Request, status: int, code: str, message: str) -> Reply:
        return rest_json_error(status, code, message)

    def _check_trust(self, request: Request, leaf: x509.Certificate, anchor_arn: str) -> None:
        anchor = self.state.anchors.get(anchor_arn)
        if anchor is None or anchor.region != request.region:
            raise Refusal("ResourceNotFoundException", "Trust anchor not found.", 404)
        if not trust.fit_to_sign(leaf):
            raise _denied("Untrusted certificate. Insufficient certificate")
        chain = request.header("X-Amz-X509-Chain")
        intermediates = [_certificate(each) for each in chain.split(",")] if chain else []
        if len(intermediates) > MAX_CHAIN:
            raise Refusal("ValidationException", f"The chain is longer than {MAX_CHAIN}")
        root = x509.load_pem_x509_certificate(anchor.certificate_pem.encode())
        if trust.path_to_anchor(leaf, intermediates, root, request.now) is None:
            raise _denied("Untrusted signing certificate")
        issued = self.state.certificates.get(str(leaf.serial_number))
        if issued and issued.revoked:
            raise _denied("Certificate revoked")

    def _profile(self, request: Request, arn: str) -> Profile:
        profile = self.state.profiles.get(arn)
        if profile is None or profile.region != request.region:
            raise Refusal("ResourceNotFoundException", "Profile not found.", 404)
        return profile

    def _role(
        self, profile: Profile, arn: str, leaf: x509.Certificate, name: str, seconds: float
    ) -> Role:
        role = self.state.find_role(arn)
        if role is None or arn not in profile.role_arns:
            raise _denied("Requested Role isn't one of those listed in the Profile.")
        misnamed = role.session_name_must_be_cn and name != _common_name(leaf)
        if misnamed or seconds > role.max_session_seconds:
            raise _denied(f"Unable to assume role for {arn}.")
        return role


def _signer(request: Request) -> x509.Certificate:
    """The certificate whose key signed the request."""
    claim = read_claim(request, "rolesanywhere", (RSA_ALGORITHM, ECDSA_ALGORITHM))
    for name in MUST_BE_SIGNED:
        if name in request.headers and name not in claim.signed_headers:
            raise _denied(f"'{name}' must be a 'SignedHeader' in the AWS Authorization.")
    if request.headers.get_content_type() != "application/json":
        raise Refusal("ValidationException", "Content-Type must be application/json")
    leaf = _certificate(request.header("X-Amz-X509"))
    if claim.key_id != str(leaf.serial_number):
        raise _denied("The Credential is not the certificate's serial number in decimal")
    if not _signed_by(claim, leaf):
        raise _denied("Invalid signature")
    return leaf


def _signed_by(claim: Claim, leaf: x509.Certificate) -> bool:
    if not re.fullmatch("([0-9a-f]{2})+", claim.signature):
        return False
    key = leaf.public_key()
    signature = bytes.fromhex(claim.signature)
    try:
        if isinstance(key, rsa.RSAPublicKey) and claim.algorithm == RSA_ALGORITHM:
            key.verify(signature, claim.string_to_sign, padding.PKCS1v15(), hashes.SHA256())
        elif isinstance(key, ec.EllipticCurvePublicKey) and claim.algorithm == ECDSA_ALGORITHM:
            key.verify(signature, claim.string_to_sign, ec.ECDSA(hashes.SHA256()))
        else:
            return False
    except InvalidSignature:
        return False
    return True


def _certificate(encoded: str) -> x509.Certificate:
    try:
        return x509.load_der_x509_certificate(base64.b64decode(encoded, validate=True))
    except ValueError:
        raise Refusal("ValidationException", "A certificate is not base64 DER") from None


def _common_name(certificate: x509.Certificate) -> str:
    found = certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
    return str(found[0].value) if found else ""


def _denied(message: str) -> Refusal:
    return Refusal(Problem.DENIED, message)
