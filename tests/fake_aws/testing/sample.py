"""A cluster in a small VPC, and a stack with a resource of every type that the fake serves."""

import json
from typing import Any

from fake_aws.control import Control
from fake_aws.network import RouteTable, Rule, SecurityGroup, Subnet, Vpc

CLUSTER, VPC, SUBNET = "edge", "vpc-0123456789abcdef0", "subnet-0123456789abcdef0"
TABLE, CLUSTER_GROUP = "rtb-0123456789abcdef0", "sg-0123456789abcdef0"
NETWORK = "10.0.0.0/16"
PUBLIC = ["203.0.113.10", "203.0.113.11"]


def seed(control: Control) -> None:
    control.put_vpc(Vpc(VPC, [NETWORK]))
    control.put_subnet(Subnet(SUBNET, VPC, "10.0.0.0/20", "us-west-2a", pool="10.0.4.0/24"))
    routes = {NETWORK: "local", "0.0.0.0/0": "igw-0123456789abcdef0"}
    control.put_route_table(RouteTable(TABLE, VPC, routes, [SUBNET], main=True))
    control.put_security_group(
        SecurityGroup(CLUSTER_GROUP, VPC, "cluster", [Rule(group=CLUSTER_GROUP)])
    )
    control.set_address_pool(PUBLIC)
    control.put_cluster(CLUSTER, endpoint="https://edge.example", ca_pem="", version="1.34")
    control.change_cluster(CLUSTER, vpc=VPC, subnets=[SUBNET], security_group=CLUSTER_GROUP)


def document(*statements: dict[str, Any]) -> dict[str, Any]:
    """A statement allows, unless it says otherwise."""
    return {
        "Version": "2012-10-17",
        "Statement": [{"Effect": "Allow"} | each for each in statements],
    }


def trust(service: str) -> dict[str, Any]:
    return document(
        {"Action": "sts:AssumeRole", "Principal": {"Service": f"{service}.amazonaws.com"}}
    )


def template(image: str | None = None) -> dict[str, Any]:
    """It has an instance if it is given an image."""
    objects = {"Fn::Sub": "arn:${AWS::Partition}:s3:::${Bucket}/*"}
    pull = {"Fn::Sub": "arn:${AWS::Partition}:iam::aws:policy/AmazonEC2ContainerRegistryPullOnly"}
    https = {"IpProtocol": "tcp", "FromPort": 443, "ToPort": 443}
    resources: dict[str, tuple[str, dict[str, Any]]] = {
        "Bucket": ("S3::Bucket", {"PublicAccessBlockConfiguration": {"BlockPublicAcls": True}}),
        "Role": (
            "IAM::Role",
            {
                "AssumeRolePolicyDocument": trust("ec2"),
                "ManagedPolicyArns": [pull],
                "Policies": [
                    {
                        "PolicyName": "read",
                        "PolicyDocument": document({"Action": "s3:GetObject", "Resource": objects}),
                    }
                ],
            },
        ),
        "Profile": ("IAM::InstanceProfile", {"Roles": [{"Ref": "Role"}]}),
        "Entry": (
            "EKS::AccessEntry",
            {
                "ClusterName": CLUSTER,
                "PrincipalArn": {"Fn::GetAtt": ["Role", "Arn"]},
                "KubernetesGroups": ["hubs"],
            },
        ),
        "Group": (
            "EC2::SecurityGroup",
            {
                "GroupDescription": "Hubs",
                "VpcId": VPC,
                "SecurityGroupIngress": [https | {"CidrIp": "0.0.0.0/0"}],
            },
        ),
        "Ingress": (
            "EC2::SecurityGroupIngress",
            https | {"GroupId": CLUSTER_GROUP, "SourceSecurityGroupId": {"Ref": "Group"}},
        ),
        "Interface": (
            "EC2::NetworkInterface",
            {"SubnetId": SUBNET, "GroupSet": [{"Ref": "Group"}], "SourceDestCheck": False},
        ),
        "Address": ("EC2::EIP", {"Domain": "vpc"}),
        "Association": (
            "EC2::EIPAssociation",
            {
                "AllocationId": {"Fn::GetAtt": ["Address", "AllocationId"]},
                "NetworkInterfaceId": {"Ref": "Interface"},
            },
        ),
    }
    if image:
        resources["Instance"] = (
            "EC2::Instance",
            {
                "ImageId": image,
                "InstanceType": "t3.small",
                "IamInstanceProfile": {"Ref": "Profile"},
                "NetworkInterfaces": [
                    {"DeviceIndex": "0", "NetworkInterfaceId": {"Ref": "Interface"}}
                ],
                "SourceDestCheck": False,
                "UserData": {
                    "Fn::Base64": {"Fn::Sub": "fetch ${Bucket} to ${!HOME} in ${AWS::Region}"}
                },
            },
        )
    declared = {
        name: {"Type": f"AWS::{kind}", "Properties": each}
        for name, (kind, each) in resources.items()
    }
    outputs = {
        "Hub": {"Value": {"Fn::Join": [":", [{"Ref": "Address"}, "443"]]}},
        "Bucket": {"Value": {"Ref": "Bucket"}},
    }
    return {"Resources": declared, "Outputs": outputs}


def members(name: str, body: dict[str, Any]) -> dict[str, Any]:
    """Those of CreateStack and UpdateStack."""
    return {"StackName": name, "TemplateBody": json.dumps(body), "Capabilities": ["CAPABILITY_IAM"]}
