"""AWS::EC2::Instance."""

from typing import ClassVar

from fake_aws.cloudformation.types.base import TAGS, Created, Properties, Schema, invalid_model
from fake_aws.cloudformation.types.ec2 import Ec2Resource
from fake_aws.ec2 import instances
from fake_aws.ec2.lookup import find
from fake_aws.tags import resource_tags
from fake_aws.wire import Refusal

READS = (
    "ec2:DescribeInstances DescribeInstanceAttribute DescribeInstanceCreditSpecifications "
    "DescribeNetworkInterfaces DescribeVolumes DescribeSubnets DescribeVpcs DescribeSecurityGroups"
)
EBS = {"DeleteOnTermination": bool, "Encrypted": bool, "VolumeSize": int, "VolumeType": str}
MODIFIERS = {
    "UserData": "StopInstances ModifyInstanceAttribute StartInstances",
    "InstanceType": "StopInstances ModifyInstanceAttribute StartInstances",
    "SourceDestCheck": "ModifyInstanceAttribute",
    "MetadataOptions": "ModifyInstanceMetadataOptions",
}


class Instance(Ec2Resource):
    schema: ClassVar[Schema] = {
        "BlockDeviceMappings": [{"DeviceName": str, "Ebs": EBS}],
        "IamInstanceProfile": str,
        "ImageId": str,
        "InstanceType": str,
        "MetadataOptions": {"HttpEndpoint": str, "HttpPutResponseHopLimit": int, "HttpTokens": str},
        "NetworkInterfaces": [{"DeviceIndex": str, "NetworkInterfaceId": str}],
        "SourceDestCheck": bool,
        "Tags": TAGS,
        "UserData": str,
    }
    required = ("ImageId", "InstanceType", "NetworkInterfaces")
    create_only = ("BlockDeviceMappings", "ImageId", "NetworkInterfaces")
    attributes = ("InstanceId", "PrivateIp")

    def create(self, properties: Properties) -> Created:
        caller = self.caller
        match properties["NetworkInterfaces"]:
            case [{"DeviceIndex": "0", "NetworkInterfaceId": str(interface_id)}]:
                interface = find(caller, self.state.interfaces, "eni", interface_id)
            case _:
                raise invalid_model(
                    "#/NetworkInterfaces: the fake serves one that exists, at index 0"
                )
        image = properties["ImageId"]
        caller.require(READS)
        self.require_new("RunInstances", "i", properties)
        self.require("RunInstances", interface.id, interface.subnet, *interface.groups)
        caller.require(
            "ec2:RunInstances", f"arn:{caller.partition}:ec2:{caller.region}::image/{image}"
        )
        caller.require("ec2:RunInstances", caller.arn("ec2", "volume/*"))
        tags = resource_tags("ec2", properties["Tags"])
        caller.require("ec2:ModifyInstanceAttribute", caller.arn("ec2", "instance/*"), tags)
        made = instances.run(
            caller,
            image,
            properties["InstanceType"],
            interface.id,
            self._role(properties),
            properties.get("UserData", ""),
            properties.get("SourceDestCheck", True),
            properties["Tags"],
        )
        return made.id, {"InstanceId": made.id, "PrivateIp": interface.address}

    def update(self, physical_id: str, old: Properties, new: Properties) -> None:
        changed = {name for name in self.schema if old.get(name) != new.get(name)}
        if "IamInstanceProfile" in changed:
            raise invalid_model("#/IamInstanceProfile: the fake cannot change it")
        self.caller.require(READS)
        self.require(" ".join(MODIFIERS.get(name, "") for name in sorted(changed)), physical_id)
        self.require_tagging(physical_id, old, new)
        instance = find(self.caller, self.state.ec2_instances, "i", physical_id)
        if changed & {"UserData", "InstanceType"}:
            instances.restart(
                self.caller, physical_id, new["InstanceType"], new.get("UserData", "")
            )
        self.state.ec2_instances.change(physical_id, tags=new["Tags"])
        self.state.set_source_dest_check(instance.interface, new.get("SourceDestCheck", True))

    def delete(self, physical_id: str, properties: Properties) -> None:
        self.caller.require(READS)
        self.require("TerminateInstances", physical_id)
        instances.terminate(self.caller, physical_id)

    def _role(self, properties: Properties) -> str | None:
        if (name := properties.get("IamInstanceProfile")) is None:
            return None
        if (profile := self.state.instance_profiles.get(name)) is None:
            message = f"Value ({name}) for parameter iamInstanceProfile.name is invalid."
            raise Refusal("InvalidParameterValue", message)
        self.caller.pass_role(self.state.roles[profile.role].arn, "ec2")
        return profile.role
