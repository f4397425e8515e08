"""What EC2's resource types share."""

from fake_aws.cloudformation.types.base import Properties, ResourceType
from fake_aws.ec2.lookup import KINDS, require
from fake_aws.tags import request_tags


class Ec2Resource(ResourceType):
    def require(self, actions: str, *ids: str) -> None:
        for each in ids:
            require(self.caller, actions, each.partition("-")[0], each)

    def require_new(self, action: str, prefix: str, properties: Properties) -> None:
        """Permission to make one, with its tags."""
        resource = self.caller.arn("ec2", f"{KINDS[prefix][0]}/*")
        context = request_tags(properties["Tags"])
        self.caller.require(f"ec2:{action}", resource, context)
        self.caller.require("ec2:CreateTags", resource, context | {"ec2:CreateAction": action})

    def require_tagging(self, physical_id: str, old: Properties, new: Properties) -> None:
        if new["Tags"].items() - old["Tags"].items():
            self.require("CreateTags", physical_id)
        if old["Tags"].keys() - new["Tags"].keys():
            self.require("DeleteTags", physical_id)
