"""Roles Anywhere's anchors, profiles and certificates."""

from collections.abc import Sequence

from fake_aws.control.connection import Connection
from fake_aws.control.records import Certificate, KeyFormat, KeyType
from fake_aws.names import DEFAULT_REGION


class Certificates(Connection):
    def create_trust_anchor(self, *, region: str = DEFAULT_REGION) -> str:
        """Make a CA, trust it, and return the anchor's ARN."""
        return str(self._call("create_trust_anchor", region=region))

    def create_profile(
        self,
        roles: Sequence[str],
        *,
        region: str = DEFAULT_REGION,
        accept_session_name: bool = True,
        duration_seconds: int = 3600,
    ) -> str:
        """Make a Roles Anywhere profile for roles given by name or ARN, and return its ARN."""
        return str(
            self._call(
                "create_profile",
                roles=list(roles),
                region=region,
                accept_session_name=accept_session_name,
                duration_seconds=duration_seconds,
            )
        )

    def issue_certificate(
        self,
        anchor_arn: str,
        common_name: str,
        *,
        key_type: KeyType = "p256",
        key_format: KeyFormat = "pkcs8",
        intermediates: int = 0,
        valid_from: float = -86400,
        valid_until: float = 30 * 86400,
        serial: int | None = None,
        session_seconds: float | None = None,
    ) -> Certificate:
        """Issue a certificate and key under an anchor's CA.

        Validity is in seconds from now. The default serial is 159 random bits long.
        `session_seconds` cuts this certificate's sessions shorter than AWS would allow.
        """
        answer = self._call(
            "issue_certificate",
            anchor_arn=anchor_arn,
            common_name=common_name,
            key_type=key_type,
            key_format=key_format,
            intermediates=intermediates,
            valid_from=valid_from,
            valid_until=valid_until,
            serial=serial,
            session_seconds=session_seconds,
        )
        return Certificate(**answer)

    def revoke_certificate(self, serial: int) -> None:
        """Refuse new sessions. Those already granted last until they expire, as on AWS."""
        self._call("revoke_certificate", serial=serial)
