"""EKS clusters and their access entries."""

import time
from typing import Any

from fake_aws.admin.base import Base
from fake_aws.eks import access, remote_networks
from fake_aws.entities import (
    AccessEntry,
    AccessPolicy,
    Cluster,
    Failure,
    cluster_arn,
)
from fake_aws.names import WORLD


class Clusters(Base):
    def put_cluster(self, name: str, region: str, **settings: Any) -> None:
        old = self._state.clusters.get(cluster_arn(region, name))
        cluster = Cluster(
            name=name,
            region=region,
            created=old.created if old else time.time(),
            access=old.access if old else {},
            **settings,
        )
        self._state.clusters.put(cluster.arn, cluster)

    def change_cluster(self, name: str, region: str, **changes: Any) -> None:
        cluster = self._state.clusters.change(cluster_arn(region, name), **changes)
        remote_networks.keep_rules(self._state, cluster)
        if "addons" in changes:
            self._state.tell_router()

    def cluster(self, name: str, region: str) -> Cluster:
        return self._state.clusters[cluster_arn(region, name)]

    def add_access_entry(
        self,
        cluster: str,
        role: str,
        kind: str,
        groups: list[str],
        administrator: bool,
        region: str,
    ) -> None:
        if kind != "STANDARD" and (kind != "HYBRID_LINUX" or groups or administrator):
            raise ValueError("an entry is STANDARD, or HYBRID_LINUX without groups")
        identity = self._identity(role, region)
        arn = access.policy_arn(WORLD[region].partition, access.ADMIN_POLICY)
        policies = {arn: AccessPolicy({"type": "cluster"})} if administrator else {}
        entry = AccessEntry(kind, groups, identity.id, policies)
        access.put(self._state, self.cluster(cluster, region), identity.arn, entry)

    def remove_access_entry(self, cluster: str, role: str, region: str) -> None:
        found, arn = self.cluster(cluster, region), self._identity(role, region).arn
        if arn not in found.access:
            raise KeyError(arn)
        access.put(self._state, found, arn, None)

    def fail_cluster_update(self, name: str, message: str, region: str) -> None:
        self._state.failures.put(self.cluster(name, region).arn, Failure(message))
