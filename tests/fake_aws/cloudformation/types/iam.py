"""AWS::IAM::Role and AWS::IAM::InstanceProfile."""

import time
from dataclasses import replace
from typing import ClassVar

from fake_aws import entities
from fake_aws.cloudformation.types.base import (
    TAGS,
    Created,
    NotYet,
    Properties,
    ResourceType,
    Schema,
    check_tags,
)
from fake_aws.iam import identities, managed, policy, unique_id
from fake_aws.tags import request_tags, resource_tags
from fake_aws.wire import Refusal


class Role(ResourceType):
    schema: ClassVar[Schema] = {
        "AssumeRolePolicyDocument": dict,
        "Description": str,
        "ManagedPolicyArns": [str],
        "MaxSessionDuration": int,
        "Path": str,
        "Policies": [{"PolicyName": str, "PolicyDocument": dict}],
        "Tags": TAGS,
    }
    required = ("AssumeRolePolicyDocument",)
    create_only = ("Path",)
    attributes = ("Arn", "RoleId")
    system_tags = False

    def create(self, properties: Properties) -> Created:
        name, now = self.new_name(64), time.time()
        empty = entities.Role(
            name=name,
            arn=self.caller.arn("iam", f"role{properties.get('Path', '/')}{name}"),
            id=unique_id("AROA", 21),
            policies={},
            trust=properties["AssumeRolePolicyDocument"],
            max_session_seconds=3600,
            session_name_must_be_cn=False,
            partition=self.caller.partition,
            created=now,
            known_from=now + self.state.delays.role,
        )
        self.caller.require("iam:CreateRole", empty.arn, request_tags(properties["Tags"]))
        role = self._configured(empty, properties)
        self._require(role, "GetRole GetRolePolicy" if role.policies else "GetRole")
        self._require_changes(empty, role)
        self.state.roles.put(name, role)
        return name, {"Arn": role.arn, "RoleId": role.id}

    def update(self, physical_id: str, old: Properties, new: Properties) -> None:
        before = self.state.roles[physical_id]
        after = self._configured(before, new)
        if any(old.get(name) != new.get(name) for name in ("Description", "MaxSessionDuration")):
            self._require(before, "UpdateRole")
        self._require_changes(before, after)
        self.state.roles.put(physical_id, after)

    def delete(self, physical_id: str, properties: Properties) -> None:
        role = self.state.roles[physical_id]
        self._require(role, "DeleteRole GetRole ListRolePolicies ListAttachedRolePolicies")
        self._require_changes(role, replace(role, policies={}, managed=[]))
        if any(each.role == role.name for each in self.state.instance_profiles.values()):
            message = "Cannot delete entity, must remove roles from instance profile first."
            raise Refusal("DeleteConflict", message, 409)
        self.state.roles.discard(physical_id)

    def _configured(self, role: entities.Role, properties: Properties) -> entities.Role:
        role = replace(
            role,
            trust=properties["AssumeRolePolicyDocument"],
            policies={
                each["PolicyName"]: each["PolicyDocument"]
                for each in properties.get("Policies", [])
            },
            managed=properties.get("ManagedPolicyArns", []),
            max_session_seconds=properties.get("MaxSessionDuration", 3600),
            tags=properties["Tags"],
        )
        check_tags(role.tags)
        try:
            policy.check(role.trust, trust=True)
            for each in role.policies.values():
                policy.check(each)
        except ValueError as error:
            raise Refusal("MalformedPolicyDocument", str(error)) from None
        for arn in role.managed:
            if not managed.exists(arn, role.partition):
                raise Refusal(
                    "NoSuchEntity", f"Policy {arn} does not exist or is not attachable.", 404
                )
        return role

    def _require_changes(self, before: entities.Role, after: entities.Role) -> None:
        needed = {
            "UpdateAssumeRolePolicy": before.trust != after.trust,
            "PutRolePolicy": any(
                before.policies.get(name) != each for name, each in after.policies.items()
            ),
            "DeleteRolePolicy": before.policies.keys() - after.policies.keys(),
            "TagRole": after.tags.items() - before.tags.items(),
            "UntagRole": before.tags.keys() - after.tags.keys(),
        }
        self._require(after, " ".join(action for action, changed in needed.items() if changed))
        for arn in sorted({*before.managed} ^ {*after.managed}):
            action = "AttachRolePolicy" if arn in after.managed else "DetachRolePolicy"
            self._require(after, action, arn)

    def _require(self, role: entities.Role, actions: str, policy_arn: str | None = None) -> None:
        context = {
            **resource_tags("iam", role.tags),
            **request_tags(role.tags),
            "iam:PolicyARN": policy_arn or [],
        }
        self.caller.require(f"iam:{actions}", role.arn, context)


class InstanceProfile(ResourceType):
    schema: ClassVar[Schema] = {"Path": str, "Roles": [str]}
    required = ("Roles",)
    create_only = ("Path",)
    attributes = ("Arn",)
    system_tags = False

    def create(self, properties: Properties) -> Created:
        name = self.new_name(128)
        arn = self.caller.arn("iam", f"instance-profile{properties.get('Path', '/')}{name}")
        self.caller.require("iam:CreateInstanceProfile", arn)
        role = self._add_role(arn, properties)
        self.state.instance_profiles.put(name, entities.InstanceProfile(name, arn, role))
        return name, {"Arn": arn}

    def update(self, physical_id: str, old: Properties, new: Properties) -> None:
        arn = self.state.instance_profiles[physical_id].arn
        self.caller.require("iam:RemoveRoleFromInstanceProfile", arn)
        self.state.instance_profiles.change(physical_id, role=self._add_role(arn, new))

    def delete(self, physical_id: str, properties: Properties) -> None:
        actions = "iam:GetInstanceProfile RemoveRoleFromInstanceProfile DeleteInstanceProfile"
        self.caller.require(actions, self.state.instance_profiles[physical_id].arn)
        self.state.instance_profiles.discard(physical_id)

    def _add_role(self, arn: str, properties: Properties) -> str:
        self.caller.require("iam:GetInstanceProfile AddRoleToInstanceProfile", arn)
        if len(properties["Roles"]) != 1:
            raise Refusal("LimitExceeded", "An instance profile holds one role", 409)
        [name] = properties["Roles"]
        if (role := self.state.roles.get(name)) is None:
            raise Refusal("NoSuchEntity", f"The role with name {name} cannot be found.", 404)
        self.caller.pass_role(role.arn, "ec2")
        if identities.is_new(role):
            raise NotYet
        return role.name
