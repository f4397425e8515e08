"""The VPC's addresses and IDs."""

from ipaddress import IPv4Network

from lab import addresses as at

ID = "vpc-0a1b2c3d4e5f60718"
NETWORK = IPv4Network("10.0.0.0/16")
MAIN_SUBNET = IPv4Network("10.0.0.0/20")
BALANCER_SUBNET = IPv4Network("10.0.16.0/20")
SECOND_SUBNET = IPv4Network("10.0.32.0/20")
PUBLIC_SUBNET = IPv4Network("10.0.48.0/20")
ZONES = {
    MAIN_SUBNET: f"{at.REGION}a",
    BALANCER_SUBNET: f"{at.REGION}b",
    SECOND_SUBNET: f"{at.REGION}b",
    PUBLIC_SUBNET: f"{at.REGION}a",
}
SUBNETS = tuple(ZONES)
CLUSTER_SUBNETS = (MAIN_SUBNET, SECOND_SUBNET)
CLOUD_PODS = IPv4Network("10.0.8.0/24")

MAIN_TABLE, BALANCER_TABLE = "rtb-0aaaaaaaaaaaaaaa1", "rtb-0bbbbbbbbbbbbbbb2"
TABLES = (MAIN_TABLE, BALANCER_TABLE)
SECOND_TABLE = "rtb-0ccccccccccccccc3"
"""Only a bare lab has it."""
INTERNET_GATEWAY, TRANSIT_GATEWAY = "igw-0123456789abcdef0", "tgw-0123456789abcdef0"
NAT_GATEWAY = "nat-0123456789abcdef0"

CLUSTER_GROUP = "sg-0aaaaaaaaaaaaaaa1"
HUB_GROUP = "sg-0bbbbbbbbbbbbbbb2"
CLOUD_NODE_GROUP = "sg-0ccccccccccccccc3"
BALANCER_GROUP = "sg-0ddddddddddddddd4"

AMAZON_SERVICES = (at.DNS, at.METADATA)
"""Every interface reaches these, whatever its routes and its groups."""
PRIVATE_RANGES = tuple(
    map(IPv4Network, ("10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16"))
)

SITES = IPv4Network("10.64.0.0/12")
SITE_PODS = IPv4Network("10.128.0.0/12")
"""All that sites and their machines are given. Routed ones are behind the transit gateway."""

PUBLIC = IPv4Network("203.0.113.128/25")
"""The VPC's addresses on the internet."""
PUBLIC_ENDPOINTS = IPv4Network("203.0.113.192/26")
ELASTIC_ADDRESSES = IPv4Network("203.0.113.160/28")
NAT_ADDRESS = str(PUBLIC[4])

INTERNET_LINK = IPv4Network((PUBLIC[0], 30))
TRANSIT_LINK = IPv4Network("169.254.100.0/30")
"""On both links the router has the second address."""
CONTROL_PLANE_MAC = "02:00:00:00:00:05"

CLOUD_NODE = "cloud"
BALANCER = "balancer"
HUB_ROLE = "nodegraft-hub"
HUB_ACTIONS = (
    "eks:DescribeCluster",
    "ec2:DescribeRouteTables",
    "ec2:DescribeNetworkInterfaces",
    "ec2:CreateRoute",
    "ec2:ReplaceRoute",
)


def subnet_id(subnet: IPv4Network) -> str:
    return f"subnet-0{int(subnet[0]):016x}"
