"""AWS::S3::Bucket."""

from typing import ClassVar

from fake_aws import control
from fake_aws.cloudformation.types.base import (
    TAGS,
    Created,
    Properties,
    ResourceType,
    Schema,
    check_tags,
)
from fake_aws.names import service_host
from fake_aws.wire import Refusal

BLOCKS = ("BlockPublicAcls", "BlockPublicPolicy", "IgnorePublicAcls", "RestrictPublicBuckets")
SETTERS = {
    "Tags": "PutBucketTagging",
    "PublicAccessBlockConfiguration": "PutBucketPublicAccessBlock",
}


class Bucket(ResourceType):
    schema: ClassVar[Schema] = {
        "PublicAccessBlockConfiguration": dict.fromkeys(BLOCKS, bool),
        "Tags": TAGS,
    }
    attributes = ("Arn", "RegionalDomainName")

    def create(self, properties: Properties) -> Created:
        name = self.new_name(63).lower()
        self.caller.require("s3:CreateBucket GetBucketAcl", self._arn(name))
        self.update(name, {}, properties)
        self.state.buckets.put(name, control.Bucket(name, self.caller.region))
        host = service_host(f"{name}.s3", self.caller.region)
        return name, {"Arn": self._arn(name), "RegionalDomainName": host}

    def update(self, physical_id: str, old: Properties, new: Properties) -> None:
        actions = [action for name, action in SETTERS.items() if old.get(name) != new.get(name)]
        self.caller.require(f"s3:ListBucket {' '.join(actions)}", self._arn(physical_id))
        check_tags(new["Tags"])

    def delete(self, physical_id: str, properties: Properties) -> None:
        self.caller.require("s3:DeleteBucket ListBucket", self._arn(physical_id))
        if self.state.objects_of(physical_id):
            raise Refusal("BucketNotEmpty", "The bucket you tried to delete is not empty", 409)
        self.state.buckets.discard(physical_id)

    def _arn(self, name: str) -> str:
        return f"arn:{self.caller.partition}:s3:::{name}"
