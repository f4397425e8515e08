"""Roles Anywhere's anchors, profiles and certificates."""

import uuid
from typing import Any

from fake_aws import control, pki
from fake_aws.admin.base import Base
from fake_aws.entities import (
    IssuedCertificate,
    Profile,
    TrustAnchor,
)
from fake_aws.rolesanywhere import resource_arn


class Certificates(Base):
    def create_trust_anchor(self, region: str) -> str:
        anchor_id = uuid.uuid4()
        root = pki.issue(None, f"Root {anchor_id}", is_ca=True)
        arn = resource_arn(region, "trust-anchor", anchor_id)
        self._state.anchors.put(arn, TrustAnchor(region, root.certificate_pem(), root.key_pem()))
        return arn

    def create_profile(self, roles: list[str], region: str, **settings: Any) -> str:
        arn = resource_arn(region, "profile", uuid.uuid4())
        role_arns = [self._role(role).arn for role in roles]
        self._state.profiles.put(arn, Profile(region, role_arns, **settings))
        return arn

    def issue_certificate(
        self,
        anchor_arn: str,
        common_name: str,
        key_format: control.KeyFormat,
        intermediates: int,
        session_seconds: float | None,
        **settings: Any,
    ) -> control.Certificate:
        anchor = self._state.anchors[anchor_arn]
        issuer = pki.Identity.from_pem(anchor.certificate_pem, anchor.key_pem)
        chain = ""
        for depth in range(intermediates):
            issuer = pki.issue(issuer, f"Intermediate {depth + 1}", is_ca=True)
            chain = issuer.certificate_pem() + chain
        leaf = pki.issue(issuer, common_name, **settings)
        serial = leaf.certificate.serial_number
        key_pem = leaf.key_pem(key_format)
        self._state.certificates.put(str(serial), IssuedCertificate(session_seconds))
        return control.Certificate(serial, leaf.certificate_pem(), chain, key_pem)

    def revoke_certificate(self, serial: int) -> None:
        self._state.certificates.change(str(serial), revoked=True)
