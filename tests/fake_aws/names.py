"""The account, regions and host names that the fake answers for."""

from collections.abc import Mapping
from dataclasses import dataclass

ACCOUNT = "111122223333"
EKS_IMAGES_ACCOUNT = "602401143452"
REGIONS = ("us-west-2", "us-east-1")
DEFAULT_REGION = REGIONS[0]


@dataclass(frozen=True)
class Region:
    partition: str
    dns_suffix: str
    images_account: str
    """The account that serves EKS's own images there."""


WORLD = {
    **dict.fromkeys(REGIONS, Region("aws", "amazonaws.com", EKS_IMAGES_ACCOUNT)),
    "cn-north-1": Region("aws-cn", "amazonaws.com.cn", "918309763551"),
    "us-gov-west-1": Region("aws-us-gov", "amazonaws.com", "013241004608"),
    "us-iso-east-1": Region("aws-iso", "c2s.ic.gov", "725322719131"),
    "us-isob-east-1": Region("aws-iso-b", "sc2s.sgov.gov", "187977181151"),
    "us-isof-south-1": Region("aws-iso-f", "csp.hci.ic.gov", "676585237158"),
    "eu-isoe-west-1": Region("aws-iso-e", "cloud.adc-e.uk", "249663109785"),
    # This account number is made up.
    "eusc-de-east-1": Region("aws-eusc", "amazonaws.eu", "444455556666"),
}
"""`REGIONS`, and one region of each other partition."""

GLOBAL_STS_HOST = "sts.amazonaws.com"
IAM_HOSTS = {
    "us-east-1": "iam.amazonaws.com",
    "cn-north-1": "iam.cn-north-1.amazonaws.com.cn",
    "us-gov-west-1": "iam.us-gov.amazonaws.com",
}
"""IAM has one endpoint in a partition. The key is the region for which requests are signed."""
WEBHOOK_HOST = "authenticator.lab.test"
ENDPOINT_DOMAIN = "endpoint.lab.test"
"""Any name in it serves every API of the default region, as a private gateway might."""


def arn(service: str, region: str, resource: str) -> str:
    return f"arn:{WORLD[region].partition}:{service}:{region}:{ACCOUNT}:{resource}"


def global_arn(service: str, partition: str, resource: str) -> str:
    return f"arn:{partition}:{service}::{ACCOUNT}:{resource}"


def service_host(service: str, region: str = DEFAULT_REGION) -> str:
    return f"{service}.{region}.{WORLD[region].dns_suffix}"


def registry_host(region: str = DEFAULT_REGION, account: str = ACCOUNT) -> str:
    return service_host(f"{account}.dkr.ecr", region)


def layer_host(region: str) -> str:
    return service_host(f"prod-{region}-starport-layer-bucket.s3", region)


def webhook_url(cluster: str, region: str = DEFAULT_REGION, host: str = WEBHOOK_HOST) -> str:
    """Where a cluster's API server posts its TokenReviews. `host` may be any name or address."""
    return f"https://{host}/authenticate/{region}/{cluster}"


def look_up[T](table: Mapping[str, T], host: str) -> T | None:
    """A `*` in the table stands for one label, as in a certificate."""
    return table.get(host) or table.get(f"*.{host.partition('.')[2]}")


def _services() -> dict[str, tuple[str, str]]:
    services = {
        GLOBAL_STS_HOST: ("sts", "us-east-1"),
        **{host: ("iam", region) for region, host in IAM_HOSTS.items()},
        f"*.{ENDPOINT_DOMAIN}": ("any", DEFAULT_REGION),
    }
    for region, details in WORLD.items():
        for service in ("ssm", "rolesanywhere", "sts", "eks", "ec2", "s3", "cloudformation"):
            services[service_host(service, region)] = (service, region)
        services[service_host("*.s3", region)] = ("s3", region)
        services[service_host("api.ecr", region)] = ("ecr", region)
        services[layer_host(region)] = ("layers", region)
        for account in (ACCOUNT, details.images_account):
            services[registry_host(region, account)] = ("registry", region)
    return services


SERVICES = _services()
"""The service and region behind each AWS host name."""

HOSTS = (*SERVICES, WEBHOOK_HOST)
"""Every name that must resolve to the fake and appear in its TLS certificate."""
