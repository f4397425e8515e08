"""The members of an S3 request, which are in its URL and its headers."""

from typing import Any

from fake_aws.protocols.model import Model, unknown
from fake_aws.protocols.query import scalar
from fake_aws.wire import Request

TRANSPORT = {
    *("x-id", "list-type", "x-amz-user-agent", "x-amz-trailer", "x-amz-decoded-content-length"),
    *("x-amz-algorithm", "x-amz-credential", "x-amz-date", "x-amz-expires", "x-amz-signature"),
    *("x-amz-signedheaders", "x-amz-security-token", "x-amz-content-sha256"),
}
"""The parameters and headers that belong to the protocol or the signature."""


def read(model: Model, request: Request, operation: str, bucket: str, key: str) -> dict[str, Any]:
    """Checked against the model. The body, and HTTP's own headers, are left to the caller."""
    headers = {name.lower(): text for name, text in request.headers.items()}
    places = {
        "uri": {"Bucket": bucket, "Key": key},
        "querystring": dict(request.parameters()),
        "header": {name: text for name, text in headers.items() if name.startswith("x-amz-")},
    }
    shape = model.part(operation, "input")
    members = {}
    for name, reference in shape["members"].items():
        place = places.get(reference.get("location"), {})
        if (text := place.pop(reference.get("locationName"), None)) is not None:
            members[name] = scalar(model.shape(reference), text, name)
    for name in (*places["querystring"], *places["header"]):
        if name.lower() not in TRANSPORT and not name.startswith("x-amz-meta-"):
            raise unknown(name)
    model.check(shape, members)
    return members
