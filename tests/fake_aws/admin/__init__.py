"""The server's side of the control socket: one method for each of `control.Control`'s."""

from typing import Any

from fake_aws.admin.activations import Activations
from fake_aws.admin.buckets import Buckets
from fake_aws.admin.certificates import Certificates
from fake_aws.admin.clusters import Clusters
from fake_aws.admin.identities import Identities
from fake_aws.admin.stacks import Stacks
from fake_aws.admin.traffic import Traffic
from fake_aws.admin.vpc import Network
from fake_aws.names import WORLD


class Admin(Identities, Clusters, Activations, Certificates, Network, Buckets, Stacks, Traffic):
    def __call__(self, method: str, arguments: dict[str, Any]) -> object:
        if method == "wait_for_fault":
            # The awaited call needs the state's lock.
            self.wait_for_fault(**arguments)
            return None
        if "region" in arguments and arguments["region"] not in WORLD:
            raise ValueError(f"the region must be one of {', '.join(WORLD)}")
        with self._state.lock:
            return getattr(self, method)(**arguments)
