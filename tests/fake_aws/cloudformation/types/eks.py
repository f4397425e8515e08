"""AWS::EKS::AccessEntry."""

from dataclasses import replace
from typing import ClassVar

from fake_aws.cloudformation.types.base import (
    TAGS,
    Created,
    NotYet,
    Properties,
    ResourceType,
    Schema,
    check_tags,
)
from fake_aws.eks import access
from fake_aws.iam import identities

READS = "DescribeAccessEntry ListAssociatedAccessPolicies"


class AccessEntry(ResourceType):
    schema: ClassVar[Schema] = {
        "ClusterName": str,
        "KubernetesGroups": [str],
        "PrincipalArn": str,
        "Tags": TAGS,
        "Type": str,
    }
    required = ("ClusterName", "PrincipalArn")
    create_only = ("ClusterName", "PrincipalArn", "Type")
    attributes = ("AccessEntryArn",)

    def create(self, properties: Properties) -> Created:
        cluster, principal = _key(properties)
        if identities.is_new(identities.by_arn(self.state, principal)):
            raise NotYet
        check_tags(properties["Tags"])
        arn = access.entry_arn(self.caller, cluster, principal)
        self.caller.require(f"eks:{READS}", arn)
        kind, groups = properties.get("Type", "STANDARD"), properties.get("KubernetesGroups", [])
        access.create(self.caller, cluster, principal, kind, groups, properties["Tags"])
        return f"{principal}|{cluster}", {"AccessEntryArn": arn}

    def update(self, physical_id: str, old: Properties, new: Properties) -> None:
        name, principal = _key(new)
        check_tags(new["Tags"])
        actions = READS + (" TagResource UntagResource" if old["Tags"] != new["Tags"] else "")
        cluster, entry = access.authorised(self.caller, actions, name, principal)
        access.put(self.state, cluster, principal, replace(entry, tags=new["Tags"]))
        if old.get("KubernetesGroups") != new.get("KubernetesGroups"):
            access.update(self.caller, name, principal, new.get("KubernetesGroups", []))

    def delete(self, physical_id: str, properties: Properties) -> None:
        access.describe(self.caller, *_key(properties))
        access.delete(self.caller, *_key(properties))


def _key(properties: Properties) -> tuple[str, str]:
    return properties["ClusterName"], properties["PrincipalArn"]
