"""S3's buckets and objects."""

from typing import Any

from fake_aws import control
from fake_aws.admin.base import Base


class Buckets(Base):
    def put_bucket(self, **members: Any) -> None:
        self._state.buckets.put(members["name"], control.Bucket(**members))

    def buckets(self) -> list[str]:
        return list(self._state.buckets)

    def put_object(self, bucket: str, key: str, text: str) -> None:
        self._state.put_object(bucket, key, text.encode())

    def objects(self, bucket: str) -> dict[str, control.StoredObject]:
        return self._state.objects_of(bucket)
