"""The lab's names and addresses. None of them is visible outside its namespaces."""

from ipaddress import IPv4Network, IPv6Network

from fake_aws import names as aws

CLUSTER = "lab"
REGION = aws.DEFAULT_REGION

AWS = "203.0.113.10"
WEB = "203.0.113.20"
REGISTRY = "203.0.113.30"
API = "203.0.113.40"
DNS = "203.0.113.53"
METADATA = "169.254.169.254"
ECR_STORAGE = "127.0.0.1:5000"

# A fault sends a machine to one of these instead of the real server.
UNTRUSTED = "203.0.113.96"
REFUSING = "203.0.113.97"
SILENT = "203.0.113.98"
UNREACHABLE = "203.0.113.99"

SERVERS = (AWS, WEB, REGISTRY, API, DNS, METADATA, UNTRUSTED, REFUSING, SILENT, UNREACHABLE)

WAN = IPv4Network("198.51.100.0/24")
WAN_GATEWAY = str(WAN[254])
NODES = IPv4Network("10.64.0.0/10")
PODS = IPv4Network("10.128.0.0/10")
SERVICES = IPv4Network("172.20.0.0/16")
IPV6 = IPv6Network("2001:db8::/32")

# These lie inside NODES and PODS, above anything that a site or a machine is given.
OVERLAY_NODES = IPv4Network("10.127.0.0/16")
OVERLAY_PODS = IPv4Network("10.160.0.0/12")

VPC = IPv4Network("192.0.2.0/24")
"""The control plane's own network, where the hubs are."""
CONTROL_PLANE = str(VPC[1])
"""The address from which the API server calls a node of the overlay."""
HUB_NAMES = ("hub", "hub-2")
HUB_HOSTS = {f"{name}.lab.test": str(VPC[10 + index]) for index, name in enumerate(HUB_NAMES)}

API_HOST = f"5d41c0a7e3b94f628a1b7c9d0e2f3a46.gr7.{REGION}.eks.amazonaws.com"
ASSETS_HOST = "hybrid-assets.eks.amazonaws.com"
CHINA_ASSETS_HOST = "eks-hybrid-assets.awsstatic.cn"
GITHUB_HOST = "github.com"
GITHUB_ASSETS_HOST = "release-assets.githubusercontent.com"
KUBERNETES_HOST = "dl.k8s.io"
DOCKER_HOST = "download.docker.com"
CUDA_HOST = "developer.download.nvidia.com"
TOOLKIT_HOST = "nvidia.github.io"
APT_HOST = "apt.lab.test"
REGISTRY_HOST = "registry.lab.test"
KUBERNETES_REGISTRY_HOST = "registry.k8s.io"
WEB_HOSTS = (ASSETS_HOST, GITHUB_HOST, GITHUB_ASSETS_HOST, DOCKER_HOST, APT_HOST)

HOSTS = {
    **dict.fromkeys(aws.HOSTS, AWS),
    **dict.fromkeys((*WEB_HOSTS, CHINA_ASSETS_HOST, KUBERNETES_HOST, CUDA_HOST, TOOLKIT_HOST), WEB),
    REGISTRY_HOST: REGISTRY,
    KUBERNETES_REGISTRY_HOST: REGISTRY,
    API_HOST: API,
    **HUB_HOSTS,
}

API_ENDPOINT = f"https://{API_HOST}"
MANIFEST_URL = f"https://{ASSETS_HOST}/manifest.yaml"
BUSYBOX_IMAGE = f"{REGISTRY_HOST}/busybox"
PRIVATE_IMAGE = f"{aws.registry_host()}/busybox"
PAUSE_IMAGE = f"{aws.registry_host(account=aws.EKS_IMAGES_ACCOUNT)}/eks/pause:3.5"
