"""AWS::EC2::SecurityGroup and AWS::EC2::SecurityGroupIngress."""

from dataclasses import replace
from typing import ClassVar

from fake_aws.cloudformation.types.base import TAGS, Created, Properties, Schema
from fake_aws.cloudformation.types.ec2 import Ec2Resource
from fake_aws.ec2 import groups
from fake_aws.ec2.lookup import find
from fake_aws.network import Rule
from fake_aws.tags import resource_tags

RULE = {
    "CidrIp": str,
    "Description": str,
    "FromPort": int,
    "IpProtocol": str,
    "SourceSecurityGroupId": str,
    "ToPort": int,
}


class SecurityGroup(Ec2Resource):
    schema: ClassVar[Schema] = {
        "GroupDescription": str,
        "SecurityGroupIngress": [RULE],
        "Tags": TAGS,
        "VpcId": str,
    }
    required = ("GroupDescription", "VpcId")
    create_only = required
    attributes = ("GroupId", "VpcId")

    def create(self, properties: Properties) -> Created:
        caller, vpc, tags = self.caller, properties["VpcId"], properties["Tags"]
        self.require_new("CreateSecurityGroup", "sg", properties)
        self.require("CreateSecurityGroup", vpc)
        caller.require("ec2:DescribeSecurityGroups")
        if rules := self._rules(properties):
            resource = caller.arn("ec2", "security-group/*")
            caller.require(
                "ec2:AuthorizeSecurityGroupIngress", resource, resource_tags("ec2", tags)
            )
        group = groups.create(
            caller, vpc, self.new_name(255), properties["GroupDescription"], rules, tags
        )
        return group.id, {"GroupId": group.id, "VpcId": vpc}

    def update(self, physical_id: str, old: Properties, new: Properties) -> None:
        self.caller.require("ec2:DescribeSecurityGroups")
        self.require_tagging(physical_id, old, new)
        before, after = self._rules(old), self._rules(new)
        described = {each: each.description for each in before}
        needed = {
            "AuthorizeSecurityGroupIngress": {*after} - {*before},
            "RevokeSecurityGroupIngress": {*before} - {*after},
            "UpdateSecurityGroupRuleDescriptionsIngress": any(
                described.get(each, each.description) != each.description for each in after
            ),
        }
        self.require(" ".join(action for action, changed in needed.items() if changed), physical_id)
        groups.change_rules(self.caller, physical_id, remove=before, add=after)
        self.state.groups.change(physical_id, tags=new["Tags"])

    def delete(self, physical_id: str, properties: Properties) -> None:
        self.caller.require("ec2:DescribeSecurityGroups DescribeInstances")
        self.require("DeleteSecurityGroup", physical_id)
        groups.delete(self.caller, physical_id)

    def _rules(self, properties: Properties) -> list[Rule]:
        return [
            groups.rule(self.caller, each) for each in properties.get("SecurityGroupIngress", [])
        ]


class SecurityGroupIngress(Ec2Resource):
    schema: ClassVar[Schema] = {**RULE, "GroupId": str}
    required = ("GroupId", "IpProtocol")
    create_only = tuple(schema.keys() - {"Description"})
    attributes = ("Id",)
    system_tags = False

    def create(self, properties: Properties) -> Created:
        self.caller.require("ec2:DescribeSecurityGroupRules")
        self.require("AuthorizeSecurityGroupIngress", properties["GroupId"])
        [added] = groups.change_rules(
            self.caller, properties["GroupId"], add=[groups.rule(self.caller, properties)]
        )
        return added.id, {"Id": added.id}

    def update(self, physical_id: str, old: Properties, new: Properties) -> None:
        self.require("UpdateSecurityGroupRuleDescriptionsIngress", new["GroupId"])
        rule = replace(groups.rule(self.caller, new), id=physical_id)
        groups.change_rules(self.caller, new["GroupId"], remove=[rule], add=[rule])

    def delete(self, physical_id: str, properties: Properties) -> None:
        self.caller.require("ec2:DescribeSecurityGroupRules")
        self.require("RevokeSecurityGroupIngress", properties["GroupId"])
        group = find(self.caller, self.state.groups, "sg", properties["GroupId"])
        ours = [each for each in group.ingress if each.id == physical_id]
        groups.change_rules(self.caller, group.id, remove=ours)
