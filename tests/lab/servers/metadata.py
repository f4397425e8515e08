"""EC2's metadata service, with IMDSv2 required: user data, and a hub's role and interface."""

import json
import secrets
import time
from typing import ClassVar

from fake_aws.wire import rfc3339
from lab import addresses as at
from lab.servers.http import Handler

LIFETIME_HEADER = "X-aws-ec2-metadata-token-ttl-seconds"
LONGEST_LIFETIME = 6 * 3600
ROLES = "iam/security-credentials"


class MetadataHandler(Handler):
    expiries: ClassVar[dict[tuple[str, str], float]] = {}

    def do_PUT(self) -> None:
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        lifetime = self.headers.get(LIFETIME_HEADER, "")
        if self.resource != "/latest/api/token" or "X-Forwarded-For" in self.headers:
            self.reply(403)
        elif not lifetime.isdecimal() or not 1 <= int(lifetime) <= LONGEST_LIFETIME:
            self.reply(400)
        else:
            token = secrets.token_urlsafe(40)
            self.expiries[self.client_address[0], token] = time.monotonic() + int(lifetime)
            self.reply(200, token.encode(), **{LIFETIME_HEADER: lifetime})

    def do_GET(self) -> None:
        token = self.headers.get("X-aws-ec2-metadata-token", "")
        if self.expiries.get((self.client_address[0], token), 0) < time.monotonic():
            self.reply(401)
        elif content := self.user_data():
            self.reply(200, content, Content_Type="application/octet-stream")
        elif text := self.meta_data():
            self.reply(200, text.encode(), Content_Type="text/plain")
        else:
            self.reply(404)

    def user_data(self) -> bytes | None:
        file = self.mailbox.user_data
        wanted = self.resource.rstrip("/") == "/latest/user-data"
        return file.read_bytes() if wanted and file.exists() else None

    def meta_data(self) -> str | None:
        if not self.mailbox.instance.exists():
            return None
        instance = json.loads(self.mailbox.instance.read_text())
        path = self.resource.rstrip("/").removeprefix("/latest/meta-data/")
        if path == "/latest/dynamic/instance-identity/document":
            return json.dumps({"instanceId": instance["instance"], "region": at.REGION})
        if instance["role"] and path == f"{ROLES}/{instance['role']}":
            return self.credentials(instance["role"], instance["instance"])
        return {
            "instance-id": instance["instance"],
            "local-ipv4": instance["address"],
            "public-ipv4": instance["public_address"],
            "mac": instance["mac"],
            f"network/interfaces/macs/{instance['mac']}/interface-id": instance["id"],
            "placement/region": at.REGION,
            ROLES: instance["role"],
        }.get(path)

    def credentials(self, role: str, session: str) -> str:
        keys = self.server.lab.aws.role_credentials(role, session, seconds=LONGEST_LIFETIME)
        document = {
            "Code": "Success",
            "LastUpdated": rfc3339(time.time()),
            "Type": "AWS-HMAC",
            "AccessKeyId": keys.access_key_id,
            "SecretAccessKey": keys.secret_access_key,
            "Token": keys.session_token,
            "Expiration": rfc3339(time.time() + LONGEST_LIFETIME),
        }
        return json.dumps(document, indent=2)
