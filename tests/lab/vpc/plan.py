"""The VPC's addresses and IDs."""

from ipaddress import IPv4Network

ID = "vpc-0a1b2c3d4e5f60718"
NETWORK = IPv4Network("10.0.0.0/16")
MAIN_SUBNET = IPv4Network("10.0.0.0/20")
BALANCER_SUBNET = IPv4Network("10.0.16.0/20")
CLOUD_PODS = IPv4Network("10.0.8.0/24")

MAIN_TABLE, BALANCER_TABLE = "rtb-0aaaaaaaaaaaaaaa1", "rtb-0bbbbbbbbbbbbbbb2"
TABLES = (MAIN_TABLE, BALANCER_TABLE)
INTERNET_GATEWAY, TRANSIT_GATEWAY = "igw-0123456789abcdef0", "tgw-0123456789abcdef0"

SITES = IPv4Network("10.64.0.0/12")
SITE_PODS = IPv4Network("10.128.0.0/12")
"""All that sites and their machines are given. Routed ones are behind the transit gateway."""

PUBLIC = IPv4Network("203.0.113.128/25")
"""The VPC's addresses on the internet."""
PUBLIC_ENDPOINTS = IPv4Network("203.0.113.192/26")

CLOUD_NODE = "cloud"
HUB_ROLE = "nodegraft-hub"
HUB_ACTIONS = (
    "eks:DescribeCluster",
    "ec2:DescribeRouteTables",
    "ec2:DescribeNetworkInterfaces",
    "ec2:CreateRoute",
    "ec2:ReplaceRoute",
)
