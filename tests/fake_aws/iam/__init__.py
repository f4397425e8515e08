"""IAM: identities, their keys, and the policies that decide what they may do."""

from fake_aws.iam.caller import Caller
from fake_aws.iam.keys import Principal, assume_role, authenticate, owner, random_base64, unique_id

__all__ = [
    "Caller",
    "Principal",
    "assume_role",
    "authenticate",
    "owner",
    "random_base64",
    "unique_id",
]
