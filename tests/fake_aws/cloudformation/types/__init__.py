"""The resource types.

Each asks for the permissions that the handlers in AWS's schema of that type list, as far as
they apply to the properties that it has here.
"""

from fake_aws.cloudformation.types import eks, iam, instance, network, s3, security_groups
from fake_aws.cloudformation.types.base import ResourceType

TYPES: dict[str, type[ResourceType]] = {
    "AWS::EC2::EIP": network.Eip,
    "AWS::EC2::EIPAssociation": network.EipAssociation,
    "AWS::EC2::Instance": instance.Instance,
    "AWS::EC2::NetworkInterface": network.NetworkInterface,
    "AWS::EC2::SecurityGroup": security_groups.SecurityGroup,
    "AWS::EC2::SecurityGroupIngress": security_groups.SecurityGroupIngress,
    "AWS::EKS::AccessEntry": eks.AccessEntry,
    "AWS::IAM::InstanceProfile": iam.InstanceProfile,
    "AWS::IAM::Role": iam.Role,
    "AWS::S3::Bucket": s3.Bucket,
}
