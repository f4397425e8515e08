"""One client's dealings with the lab's servers: what it asked for, and the faults that it meets.

Tests and servers share these through files, so a change holds from the next request on.
"""

import json
import time
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal, Self

from fake_aws.names import look_up
from lab import addresses as at
from lab.host import LabError, wait_for, write
from lab.network import Link

NameFault = Literal["nxdomain", "untrusted", "no-route", "drop", "refuse"]
DownloadFault = Literal["corrupt", "cut", "hold", "status", "replace"]

DETOURS: dict[NameFault, str | None] = {
    "nxdomain": None,
    "untrusted": at.UNTRUSTED,
    "no-route": at.UNREACHABLE,
    "drop": at.SILENT,
    "refuse": at.REFUSING,
}


@dataclass(frozen=True)
class Request:
    """Recorded as the answer begins."""

    time: float
    method: str
    host: str
    path: str
    range: str | None
    status: int
    length: int
    """The bytes that the answer promised."""
    connection: int
    """The client's port."""
    fault: str | None


@dataclass(frozen=True)
class DownloadRule:
    id: str
    kind: DownloadFault
    pattern: str
    value: int
    """The offset into the answer where the fault comes, or the status to answer with."""
    times: int | None


@dataclass(frozen=True)
class Mailbox:
    """The files of one client address."""

    directory: Path

    def name_file(self, host: str) -> Path:
        return self.directory / "names" / host

    def rule_file(self, rule: str) -> Path:
        return self.directory / "downloads" / rule

    def substitute_file(self, rule: str) -> Path:
        return self.directory / "substitutes" / rule

    @property
    def user_data(self) -> Path:
        return self.directory / "user-data"

    @property
    def instance(self) -> Path:
        """Exists for an EC2 instance, and holds its network interface and its role."""
        return self.directory / "instance"

    def resolve(self, host: str) -> str | None:
        if not (address := look_up(at.HOSTS, host)):
            return None
        try:
            return self.name_file(host).read_text() or None
        except FileNotFoundError:
            return address

    def rules(self) -> list[DownloadRule]:
        rules = []
        for file in sorted((self.directory / "downloads").glob("[!.]*")):
            with suppress(FileNotFoundError):
                rules.append(DownloadRule(**json.loads(file.read_text())))
        return rules

    def record(self, request: Request) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        with (self.directory / "requests").open("ab", buffering=0) as log:
            log.write(json.dumps(asdict(request)).encode() + b"\n")

    def requests(self) -> list[Request]:
        log = self.directory / "requests"
        whole_lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return [Request(**json.loads(line)) for line in whole_lines]


@dataclass(frozen=True)
class Fault:
    """In force until it is removed, or until the end of its `with` block."""

    file: Path

    def remove(self) -> None:
        self.file.unlink(missing_ok=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


@dataclass(frozen=True)
class SpoiledDownload(Fault):
    mailbox: Mailbox

    def hits(self) -> list[Request]:
        return [each for each in self.mailbox.requests() if each.fault == self.file.name]

    def wait(self, hits: int = 1, timeout: float = 60) -> None:
        wait_for(f"{hits} requests to meet a fault", lambda: len(self.hits()) >= hits, timeout)


@dataclass(frozen=True)
class Traffic:
    """A `pattern` is a glob for the end of a URL's host and path, such as `kubelet.gz`."""

    mailbox: Mailbox
    link: Link

    def requests(self, pattern: str = "") -> list[Request]:
        """What the artifact, apt and metadata servers were asked, oldest first."""
        return [each for each in self.mailbox.requests() if matches(each.host + each.path, pattern)]

    def corrupt(
        self, pattern: str, *, offset: int = 0, times: int | None = None
    ) -> SpoiledDownload:
        """Change one byte. A `.gz` beside a plain file still unpacks, to the wrong content."""
        return self._spoil("corrupt", pattern, offset, times)

    def cut(self, pattern: str, *, after: int, times: int | None = 1) -> SpoiledDownload:
        """Close the connection after so many bytes of the answer."""
        return self._spoil("cut", pattern, after, times)

    def hold(self, pattern: str, *, after: int = 0, times: int | None = None) -> SpoiledDownload:
        """Stall after so many bytes of the answer, and go on when the fault is removed."""
        return self._spoil("hold", pattern, after, times)

    def fail(self, pattern: str, *, status: int, times: int | None = None) -> SpoiledDownload:
        return self._spoil("status", pattern, status, times)

    def replace(self, pattern: str, content: bytes) -> SpoiledDownload:
        """Serve other content in the file's place."""
        return self._spoil("replace", pattern, 0, None, content)

    def _spoil(
        self, kind: DownloadFault, pattern: str, value: int, times: int | None, content: bytes = b""
    ) -> SpoiledDownload:
        rule = DownloadRule(f"{time.time_ns()}-{uuid.uuid4().hex}", kind, pattern, value, times)
        if kind == "replace":
            write(self.mailbox.substitute_file(rule.id), content)
        file = write(self.mailbox.rule_file(rule.id), json.dumps(asdict(rule)))
        return SpoiledDownload(file, self.mailbox)

    def break_name(self, host: str, how: NameFault) -> Fault:
        """Make new connections to one host name fail in the given way."""
        if host not in at.HOSTS:
            raise LabError(f"the lab serves no host named {host}")
        return Fault(write(self.mailbox.name_file(host), DETOURS[how] or ""))

    def serve_user_data(self, content: str | bytes) -> None:
        """Answer as EC2's metadata service. Until then, packets to it vanish."""
        write(self.mailbox.user_data, content)
        client = self.link.source_address
        self.link.site.cloud.nft(f"add element ip lab metadata_clients {{ {client} }}\n")

    def metadata_packets(self) -> int:
        """How many packets the machine has sent to the metadata address."""
        return self.link.metadata_packets()


def matches(url: str, pattern: str) -> bool:
    return fnmatchcase(url, f"*{pattern}")
