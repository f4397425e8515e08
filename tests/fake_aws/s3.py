"""S3: listings and whole objects, with the bucket in the host name or in the path."""

import base64
import hashlib
import io
import re
from email.utils import formatdate
from typing import Any
from urllib.parse import quote, unquote_plus

from fake_aws import iam
from fake_aws.control import Bucket, StoredObject
from fake_aws.names import WORLD
from fake_aws.paging import page
from fake_aws.protocols import rest_xml
from fake_aws.protocols.model import Invalid, load
from fake_aws.service import UNKNOWN_OPERATION, Service
from fake_aws.signing import CONTENT_HASH, UNSIGNED_PAYLOAD, Skewed, WrongRegion
from fake_aws.wire import Problem, Refusal, Reply, Request, Spelling, rfc3339, xml_reply

VIRTUAL_HOST = re.compile(r"(?P<bucket>[^.]+)\.s3\..+")
RANGE = re.compile(r"bytes=(\d+)-(\d*)")
OPERATIONS = {
    ("HEAD", False): "HeadBucket",
    ("HEAD", True): "HeadObject",
    ("GET", False): "ListObjectsV2",
    ("DELETE", True): "DeleteObject",
    ("GET", True): "GetObject",
    ("PUT", True): "PutObject",
}
"""By method, and by whether the request names a key."""
PARAMETERS = {"x-id", "list-type", "prefix", "max-keys", "continuation-token", "encoding-type"}
"""Any other, such as `acl` or `uploads`, asks for something that the fake does not serve."""
NAMESPACE = "http://s3.amazonaws.com/doc/2006-03-01/"
STREAMED = "STREAMING-UNSIGNED-PAYLOAD-TRAILER"
OWNERS_ACLS = ("private", "bucket-owner-full-control")
PUBLIC_ACL = "public-read"

SPELLING: Spelling = {
    Problem.UNSIGNED: (403, "AccessDenied"),
    Problem.MALFORMED_SIGNATURE: (400, "AuthorizationHeaderMalformed"),
    Problem.BAD_SIGNATURE: (403, "SignatureDoesNotMatch"),
    Problem.UNKNOWN_KEY: (403, "InvalidAccessKeyId"),
    Problem.EXPIRED_KEY: (400, "ExpiredToken"),
    Problem.DENIED: (403, "AccessDenied"),
    Problem.THROTTLED: (503, "SlowDown"),
    Problem.INTERNAL: (500, "InternalError"),
}


class S3(Service):
    spelling = SPELLING

    def operation(self, request: Request) -> str:
        bucket, key = _target(request)
        query = {name: text for name, text in request.parameters() if "X-Amz-" not in name}
        operation = OPERATIONS.get((request.method, bool(key)), UNKNOWN_OPERATION)
        listing = query.get("list-type") == "2"
        served = bucket and query.keys() <= PARAMETERS and listing == (operation == "ListObjectsV2")
        return operation if served else UNKNOWN_OPERATION

    def answer(self, request: Request, operation: str) -> Reply:
        if operation == UNKNOWN_OPERATION:
            raise Refusal("NotImplemented", "The fake does not serve this operation", 501)
        bucket = self._bucket(request)
        key = _target(request)[1]
        if bucket is None:
            raise Refusal("NoSuchBucket", "The specified bucket does not exist", 404)
        if bucket.region != request.region:
            raise Refusal("PermanentRedirect", "The bucket has another endpoint", 301)
        caller = self._caller(request)
        try:
            members = rest_xml.read(load("s3"), request, operation, bucket.name, key)
        except Invalid as invalid:
            raise Refusal("InvalidArgument", invalid.message) from None
        if operation == "ListObjectsV2":
            _require(caller, "s3:ListBucket", bucket)
            return self._list(bucket, members)
        if operation == "DeleteObject":
            _require(caller, "s3:DeleteObject", bucket, key)
            self.state.objects.discard(f"{bucket.name}/{key}")
            return Reply(204)
        if operation == "HeadBucket":
            _require(caller, "s3:ListBucket", bucket)
            return Reply(200, headers={"x-amz-bucket-region": bucket.region})
        if operation == "PutObject":
            return self._put(request, caller, bucket, key)
        return self._get(request, caller, bucket, key)

    def error(self, request: Request, status: int, code: str, message: str) -> Reply:
        content = {"Code": code, "Message": message, "RequestId": request.id}
        reply = xml_reply("Error", content, status)
        with self.state.lock:
            if bucket := self._bucket(request):
                reply.headers["x-amz-bucket-region"] = bucket.region
        return reply

    def _bucket(self, request: Request) -> Bucket | None:
        bucket = self.state.buckets.get(_target(request)[0])
        near = bucket and WORLD[bucket.region].partition == WORLD[request.region].partition
        return bucket if near else None

    def _caller(self, request: Request) -> iam.Principal | None:
        presigned = "X-Amz-Algorithm" in dict(request.parameters())
        if not presigned and "Authorization" not in request.headers:
            return None
        if not presigned and CONTENT_HASH not in request.headers:
            raise Refusal("InvalidRequest", f"Missing required header: {CONTENT_HASH}")
        try:
            return iam.authenticate(self.state, request, "s3")
        except Skewed as skewed:
            raise Refusal("RequestTimeTooSkewed", skewed.message, 403) from None
        except WrongRegion as wrong:
            raise Refusal(Problem.MALFORMED_SIGNATURE, wrong.message) from None

    def _list(self, bucket: Bucket, members: dict[str, Any]) -> Reply:
        prefix, size = members.get("Prefix", ""), min(members.get("MaxKeys", 1000), 1000)
        found = {
            key: {
                "Key": quote(key) if "EncodingType" in members else key,
                "LastModified": rfc3339(each.modified),
                "ETag": _tag(each),
                "Size": each.size,
                "StorageClass": "STANDARD",
            }
            for key, each in self.state.objects_of(bucket.name).items()
            if key.startswith(prefix)
        }
        shown, more = page(
            self.state, found, members.get("ContinuationToken"), size, "InvalidArgument"
        )
        content = {
            "Name": bucket.name,
            "Prefix": prefix,
            "NextContinuationToken": more,
            "KeyCount": len(shown),
            "MaxKeys": size,
            "EncodingType": members.get("EncodingType"),
            "IsTruncated": more is not None,
            "Contents": shown,
        }
        return xml_reply("ListBucketResult", content, ns=NAMESPACE)

    def _put(
        self, request: Request, caller: iam.Principal | None, bucket: Bucket, key: str
    ) -> Reply:
        _require(caller, "s3:PutObject", bucket, key)
        acl = request.header("x-amz-acl")
        if acl:
            _require(caller, "s3:PutObjectAcl", bucket, key)
            _check_acl(acl, bucket)
        content = _content(request)
        claimed = request.header("x-amz-checksum-sha256")
        if claimed and base64.b64decode(claimed) != hashlib.sha256(content).digest():
            raise Refusal("BadDigest", "The SHA256 did not match the calculated checksum")
        if bucket.locked and not claimed:
            raise Refusal("InvalidRequest", "A checksum is required with Object Lock")
        stored = self.state.put_object(bucket.name, key, content, acl)
        return Reply(200, headers={"ETag": _tag(stored)})

    def _get(
        self, request: Request, caller: iam.Principal | None, bucket: Bucket, key: str
    ) -> Reply:
        stored = self.state.objects.get(f"{bucket.name}/{key}")
        if stored is None:
            # Only those who may list a bucket learn that a key is absent.
            _require(caller, "s3:ListBucket", bucket)
            raise Refusal("NoSuchKey", "The specified key does not exist.", 404)
        if not (bucket.public or stored.acl == PUBLIC_ACL):
            _require(caller, "s3:GetObject", bucket, key)
        content = self.state.content_file(stored).read_bytes()
        headers = {
            "ETag": _tag(stored),
            "Accept-Ranges": "bytes",
            "Last-Modified": formatdate(stored.modified, usegmt=True),
        }
        wanted = RANGE.fullmatch(request.header("Range"))
        if not wanted or request.header("If-Range") not in ("", headers["ETag"]):
            return Reply(200, content, headers)
        first = int(wanted[1])
        part = content[first : int(wanted[2] or stored.size) + 1]
        if not part:
            raise Refusal("InvalidRange", "The requested range is not satisfiable", 416)
        headers["Content-Range"] = f"bytes {first}-{first + len(part) - 1}/{stored.size}"
        return Reply(206, part, headers)


def _target(request: Request) -> tuple[str, str]:
    """The bucket and the key. S3 reads a `+` in a path as a space."""
    path = unquote_plus(request.path).removeprefix("/")
    if virtual := VIRTUAL_HOST.fullmatch(request.host):
        return virtual["bucket"], path
    return path.partition("/")[::2]


def _require(caller: iam.Principal | None, action: str, bucket: Bucket, *key: str) -> None:
    if caller is None:
        raise Refusal(Problem.UNSIGNED, "Access Denied")
    partition = WORLD[bucket.region].partition
    caller.require(action, f"arn:{partition}:s3:::{'/'.join((bucket.name, *key))}")


def _check_acl(acl: str, bucket: Bucket) -> None:
    if acl in OWNERS_ACLS:
        return
    if acl != PUBLIC_ACL:
        raise Refusal("InvalidArgument", f"The fake knows no canned ACL named {acl}")
    if bucket.acls == "disabled":
        raise Refusal("AccessControlListNotSupported", "The bucket does not allow ACLs")
    if bucket.acls == "blocked":
        raise Refusal(Problem.DENIED, "Public ACLs are prevented by the BlockPublicAcls setting")


def _content(request: Request) -> bytes:
    if (claimed := request.header(CONTENT_HASH) or UNSIGNED_PAYLOAD) != STREAMED:
        if "Transfer-Encoding" in request.headers:
            raise Refusal("NotImplemented", "Transfer-Encoding is not implemented", 501)
        if "Content-Length" not in request.headers:
            raise Refusal("MissingContentLength", "You must provide Content-Length", 411)
        if claimed not in (UNSIGNED_PAYLOAD, hashlib.sha256(request.body).hexdigest()):
            raise Refusal("XAmzContentSHA256Mismatch", f"{CONTENT_HASH} is not that of the body")
        return request.body
    stream = io.BytesIO(request.body)
    content = bytearray()
    while size := int(stream.readline(), 16):
        content += stream.read(size)
        stream.readline()
    if str(len(content)) != request.header("x-amz-decoded-content-length"):
        raise Refusal("IncompleteBody", "The body is not of the length that was declared")
    return bytes(content)


def _tag(stored: StoredObject) -> str:
    return f'"{stored.sha256[:32]}"'
