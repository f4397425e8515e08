"""EKS clusters and their access entries."""

from collections.abc import Sequence
from typing import Any, Literal

from fake_aws.control.connection import Connection
from fake_aws.names import DEFAULT_REGION


class Clusters(Connection):
    def put_cluster(
        self,
        name: str,
        *,
        endpoint: str,
        ca_pem: str,
        version: str,
        region: str = DEFAULT_REGION,
        service_cidr: str = "10.100.0.0/16",
        remote_node_cidrs: Sequence[str] = (),
        remote_pod_cidrs: Sequence[str] = (),
        status: str = "ACTIVE",
    ) -> None:
        """Create or replace a cluster, keeping its access entries. `version` is like `1.34`."""
        self._call(
            "put_cluster",
            name=name,
            endpoint=endpoint,
            ca_pem=ca_pem,
            version=version,
            region=region,
            service_cidr=service_cidr,
            remote_node_cidrs=list(remote_node_cidrs),
            remote_pod_cidrs=list(remote_pod_cidrs),
            status=status,
        )

    def change_cluster(self, name: str, *, region: str = DEFAULT_REGION, **changes: object) -> None:
        """Set some of `put_cluster`'s settings, or any other member of `entities.Cluster`.

        Those are `authentication_mode`, `ip_family`, `auto_mode`, `addons`, `vpc`, `subnets`,
        `security_group`, `public_access`, `public_access_cidrs` and `private_access`.
        EKS's own rules in the cluster's group follow the remote networks.
        """
        self._call("change_cluster", name=name, region=region, **changes)

    def cluster(self, name: str, *, region: str = DEFAULT_REGION) -> dict[str, Any]:
        """Its settings, and under `access` its access entries."""
        return dict(self._call("cluster", name=name, region=region))

    def add_access_entry(
        self,
        cluster: str,
        role: str,
        *,
        kind: Literal["HYBRID_LINUX", "STANDARD"] = "HYBRID_LINUX",
        groups: Sequence[str] = (),
        administrator: bool = False,
        region: str = DEFAULT_REGION,
    ) -> None:
        """Let a role or a user, given by name or ARN, into a cluster.

        `groups` and `administrator` (AmazonEKSClusterAdminPolicy) are for STANDARD entries.
        """
        self._call(
            "add_access_entry",
            cluster=cluster,
            role=role,
            kind=kind,
            groups=list(groups),
            administrator=administrator,
            region=region,
        )

    def remove_access_entry(self, cluster: str, role: str, *, region: str = DEFAULT_REGION) -> None:
        self._call("remove_access_entry", cluster=cluster, role=role, region=region)

    def fail_cluster_update(
        self,
        name: str,
        message: str = "An internal error occurred",
        *,
        region: str = DEFAULT_REGION,
    ) -> None:
        """Let the cluster's next update, or the one in progress, end as `Failed`."""
        self._call("fail_cluster_update", name=name, message=message, region=region)
