"""EC2's metadata service, with IMDSv2 required. It knows only user data."""

import secrets
import time
from typing import ClassVar

from lab.servers.http import Handler

LIFETIME_HEADER = "X-aws-ec2-metadata-token-ttl-seconds"
LONGEST_LIFETIME = 6 * 3600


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
        elif self.resource.rstrip("/") == "/latest/user-data" and (
            content := self.mailbox.user_data.read_bytes()
        ):
            self.reply(200, content, Content_Type="application/octet-stream")
        else:
            self.reply(404)
