"""S3's buckets and objects."""

from dataclasses import asdict

from fake_aws.control.connection import Connection
from fake_aws.control.records import Bucket, StoredObject


class Buckets(Connection):
    def put_bucket(self, bucket: Bucket) -> None:
        """Create a bucket or change its settings, keeping its objects."""
        self._call("put_bucket", **asdict(bucket))

    def buckets(self) -> list[str]:
        return list(self._call("buckets"))

    def put_object(self, bucket: str, key: str, text: str) -> None:
        self._call("put_object", bucket=bucket, key=key, text=text)

    def objects(self, bucket: str) -> dict[str, StoredObject]:
        """By key."""
        answer = self._call("objects", bucket=bucket)
        return {key: StoredObject(**each) for key, each in answer.items()}
