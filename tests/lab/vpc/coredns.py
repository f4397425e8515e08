"""EKS's add-on `coredns`, whose one replica runs on the cloud node."""

from pathlib import Path
from string import Template

from lab import addresses as at
from lab.cluster import Cluster
from lab.vpc import plan

ADDON = "coredns"


def manifest(cluster: Cluster) -> str:
    return Template(Path(__file__).with_suffix(".yaml").read_text()).substitute(
        registry=at.REGISTRY_HOST, node=plan.CLOUD_NODE, dns=cluster.dns, domain=cluster.domain
    )


def install(cluster: Cluster) -> None:
    cluster.kubectl(
        "apply", "--server-side", "--validate=false", "-f", "-", stdin=manifest(cluster)
    )


def remove(cluster: Cluster) -> None:
    cluster.kubectl("delete", "--ignore-not-found", "-f", "-", stdin=manifest(cluster))
