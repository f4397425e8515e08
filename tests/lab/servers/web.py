"""The artifact server: release files and apt repositories, with the faults that tests ask for."""

import functools
import gzip
import io
import math
import re
import threading
import zlib
from collections import Counter
from pathlib import Path
from typing import BinaryIO, ClassVar

from lab import addresses as at
from lab.host import wait_for
from lab.servers.github import release_file
from lab.servers.http import Handler
from lab.traffic import DownloadRule, matches

CHUNK = 1 << 20
RANGE = re.compile(r"bytes=(?:(\d+)-(\d*)|-(\d+))")


def requested_span(header: str, size: int) -> range | None:
    """The bytes that a Range header selects, or None if it is to be ignored."""
    if not (found := RANGE.fullmatch(header)):
        return None
    first, last, suffix = found.groups()
    if suffix:
        return range(max(size - int(suffix), 0), size)
    return range(int(first), min(int(last) + 1, size) if last else size)


def damaged(content: bytes, offset: int) -> bytes:
    """A hex digit becomes another, so that a checksum file stays well formed."""
    offset = min(offset, len(content) - 1)
    return (
        content[:offset] + (b"1" if content[offset] == ord("0") else b"0") + content[offset + 1 :]
    )


@functools.lru_cache(maxsize=2)
def corrupted(source: Path | bytes, offset: int) -> bytes:
    if isinstance(source, bytes):
        return damaged(source, offset)
    if source.suffix == ".gz" and source.with_suffix("").exists():
        return gzip.compress(damaged(source.with_suffix("").read_bytes(), offset), 1)
    return damaged(source.read_bytes(), offset)


def entity_tag(source: Path | bytes) -> str:
    if isinstance(source, bytes):
        return f'"{zlib.crc32(source):x}"'
    status = source.stat()
    return f'"{status.st_mtime_ns:x}-{status.st_size:x}"'


class WebHandler(Handler):
    hits: ClassVar[Counter[str]] = Counter()
    hits_lock = threading.Lock()

    def do_GET(self) -> None:
        source = self.find()
        if source is None:
            self.reply(404, b"Not Found\n")
        elif self.host == at.GITHUB_HOST:
            self.reply(302, Location=f"https://{at.GITHUB_ASSETS_HOST}{self.resource}?sig=lab")
        elif (rule := self.claim_fault()) and rule.kind == "status":
            self.begin(rule.value, 0, {}, rule.id)
        else:
            if rule and rule.kind == "replace":
                source = self.mailbox.substitute_file(rule.id)
            tag = entity_tag(source)
            if rule and rule.kind == "corrupt":
                source = corrupted(source, rule.value)
            with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as stream:
                self.send(stream, tag, rule)

    do_HEAD = do_GET

    def find(self) -> Path | bytes | None:
        sites = self.server.sites
        if self.host in (at.GITHUB_HOST, at.GITHUB_ASSETS_HOST):
            return release_file(
                sites[at.GITHUB_ASSETS_HOST], sites[at.KUBERNETES_HOST], self.resource
            )
        if self.host not in sites or ".." in self.resource.split("/"):
            return None
        roots = [sites[self.host]]
        if self.host == at.APT_HOST:
            roots.append(self.server.lab.published)
        files = (root / self.resource.lstrip("/") for root in roots)
        return next(filter(Path.is_file, files), None)

    def claim_fault(self) -> DownloadRule | None:
        if self.command == "HEAD":
            return None
        with self.hits_lock:
            for rule in self.mailbox.rules():
                spent = rule.times is not None and self.hits[rule.id] >= rule.times
                if not spent and matches(self.host + self.resource, rule.pattern):
                    self.hits[rule.id] += 1
                    return rule
        return None

    def send(self, stream: BinaryIO, tag: str, rule: DownloadRule | None) -> None:
        size = stream.seek(0, io.SEEK_END)
        headers = {"ETag": tag, "Accept-Ranges": "bytes"}
        if self.headers.get("If-None-Match") == tag:
            self.begin(304, size, headers)
            return
        status = 200
        span = range(size)
        wanted = requested_span(self.headers.get("Range", ""), size)
        if wanted is not None and self.headers.get("If-Range", tag) == tag:
            status = 206 if wanted else 416
            span = wanted
            content_range = f"{span.start}-{span.stop - 1}" if span else "*"
            headers["Content-Range"] = f"bytes {content_range}/{size}"
        self.begin(status, len(span), headers, rule.id if rule else None)
        if self.command == "HEAD":
            return

        stream.seek(span.start)
        before = min(rule.value, len(span)) if rule else 0
        self.copy(stream, before)
        if rule and rule.kind == "cut":
            self.close_connection = True
            return
        if rule and rule.kind == "hold":
            file = self.mailbox.rule_file(rule.id)
            wait_for("the hold to end", lambda: not file.exists(), math.inf)
        self.copy(stream, len(span) - before)

    def copy(self, stream: BinaryIO, count: int) -> None:
        while count and (chunk := stream.read(min(count, CHUNK))):
            self.wfile.write(chunk)
            count -= len(chunk)
