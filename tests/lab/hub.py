"""A replica of the overlay's hub, installed on a machine in the VPC as an operator would."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import yaml

from lab import addresses as at
from lab.cluster import Cluster
from lab.host import TESTS, LabError, write
from lab.machine import Machine

UNIT = "nodegraft-hub.service"
CONFIG_PATH = "/etc/nodegraft/hub.yaml"
KUBECONFIG_PATH = "/etc/nodegraft/hub.kubeconfig"
GROUP = "nodegraft:hubs"
"""Has no RBAC permissions but those that `hub manifest` grants."""
RECORDS = "/apis/nodegraft.io/v1alpha1"
USAGE_ERROR = 2
STATE_DIRECTORY = "/var/lib/nodegraft-hub"
FIRST_MANIFEST = TESTS / "lab/hub-manifest-0.1.yaml"
"""What `hub manifest` printed in release 0.1."""


@dataclass(frozen=True)
class HubSettings:
    """The ranges must lie inside the lab's overlay ranges, which are what it routes."""

    nodes: str = str(at.OVERLAY_NODES)
    more_nodes: str | None = None
    pods: str = str(at.OVERLAY_PODS)
    node_prefix: int = 24
    quarantine: str = "24h"
    pod_network: Literal["builtin", "external"] = "builtin"
    networks: list[str] = field(default_factory=lambda: [str(at.VPC)])
    route_tables: list[str] | None = None
    """With these the hub logs in by its instance's role, which only a VPC gives it."""
    interface: str | None = None
    passthrough: bool | None = None
    certificate_lifetime: str | None = None
    more_subnets: list[Any] = field(default_factory=list)
    pools: list[Any] | None = None
    security_groups: list[Any] | None = None


def given(**settings: object) -> dict[str, object]:
    return {key: value for key, value in settings.items() if value is not None}


@dataclass(frozen=True)
class Hub:
    machine: Machine
    cluster: Cluster

    @property
    def name(self) -> str:
        """As a peer of the overlay."""
        return f"hub.{self.machine.name}"

    @property
    def host(self) -> str:
        return f"{self.machine.name}.lab.test"

    @property
    def endpoint(self) -> str:
        return f"{self.host}:443"

    @property
    def settings(self) -> HubSettings:
        return HubSettings(**json.loads((self.machine.directory / "settings.json").read_text()))

    def configure(self, settings: HubSettings) -> None:
        """A running hub reloads it within seconds, where that needs no restart."""
        nodes = {"nodes": settings.nodes, "more-nodes": settings.more_nodes}
        by_role = {"name": at.CLUSTER, "region": at.REGION}
        spec = {
            "cluster": by_role if settings.route_tables else {"kubeconfig": KUBECONFIG_PATH},
            "advertise": self.endpoint,
            "podNetwork": settings.pod_network,
            "subnets": [
                *({"id": key, "cidr": cidr, "use": "node"} for key, cidr in nodes.items() if cidr),
                {
                    "id": "pods",
                    "cidr": settings.pods,
                    "use": "pod",
                    "nodePrefix": settings.node_prefix,
                },
                *settings.more_subnets,
            ],
            "gateway": given(
                networks=settings.networks,
                routeTableIds=settings.route_tables,
                networkInterfaceId=settings.interface,
                enrolmentPassthrough=settings.passthrough,
            ),
            **given(certificateLifetime=settings.certificate_lifetime, pools=settings.pools),
            **given(securityGroups=settings.security_groups),
            "quarantine": settings.quarantine,
        }
        config = {"apiVersion": "nodegraft.io/v1alpha1", "kind": "HubConfig", "spec": spec}
        self.machine.write(CONFIG_PATH, yaml.safe_dump(config, sort_keys=False))
        write(self.machine.directory / "settings.json", json.dumps(asdict(settings)))

    def apply_manifest(self) -> bool:
        """False if the binary has none, as is so of one that stands in for nodegraft."""
        printed = self.machine.run("nodegraft", "hub", "manifest", check=False)
        if printed.returncode not in (0, USAGE_ERROR):
            raise LabError(f"`nodegraft hub manifest` failed:\n{printed.stderr}")
        if not printed.stdout:
            return False
        self.apply(printed.stdout)
        return True

    def apply(self, manifest: str) -> None:
        apply = ("apply", "--server-side", "--validate=false", "-f", "-")
        self.cluster.kubectl(*apply, stdin=manifest)
        self.cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")

    def install_service(self) -> None:
        machine = self.machine
        machine.write(KUBECONFIG_PATH, self.cluster.kubeconfig_for(machine.name, GROUP), 0o600)
        machine.write(f"/etc/systemd/system/{UNIT}", (TESTS.parent / "systemd" / UNIT).read_text())
        machine.sh(f"ln -s /usr/local/bin/nodegraft /usr/bin/; systemctl enable {UNIT}")
        self.start()

    def start(self) -> None:
        """Returns once it has read the cluster, or at once if the API server is stopped."""
        flags = () if self.cluster.api_server.find() else ("--no-block",)
        self.machine.run("systemctl", "reset-failed", UNIT, check=False)
        if self.machine.run("systemctl", "start", *flags, UNIT, check=False).returncode:
            raise LabError(f"{self.machine.name} did not start:\n{self.journal()[-4000:]}")

    def stop(self) -> None:
        self.machine.run("systemctl", "stop", UNIT)

    def take_routes(self) -> None:
        """Make this replica the control plane's route to the overlay, where there is no VPC."""
        route = f"via {self.machine.address} src {at.CONTROL_PLANE}"
        ranges = (at.OVERLAY_NODES, at.OVERLAY_PODS)
        self.cluster.cloud.ip(*(f"route replace {each} {route}" for each in ranges))

    def run(self, *arguments: str) -> str:
        """The output of `nodegraft hub ARGUMENTS`, which must succeed."""
        return self.machine.run("nodegraft", "hub", *arguments).stdout

    def status(self) -> Any:
        return json.loads(self.run("status", "-o", "json"))

    def peers(self) -> dict[str, Any]:
        return {each["name"]: each for each in json.loads(self.run("peers", "-o", "json"))["peers"]}

    def enrolled(self) -> dict[str, Any]:
        """Without the records of revoked names, which outlast their nodes."""
        return {name: each for name, each in self.peers().items() if each["state"] == "enrolled"}

    def checks(self) -> dict[str, Any]:
        result = self.machine.run("nodegraft", "hub", "check", "-o", "json", check=False)
        assert result.stdout, result.stderr
        found = {each["name"]: each for each in json.loads(result.stdout)["checks"]}
        assert result.returncode == any(each["result"] == "fail" for each in found.values())
        return found

    def forget(self, *names: str) -> None:
        """Erase these peers and their claims from the cluster, with no quarantine."""
        api = self.cluster.api
        claims = (api.call("GET", f"{RECORDS}/overlayclaims") or {}).get("items", [])
        owned = [each["metadata"]["name"] for each in claims if each["spec"]["owner"] in names]
        for kind, records in (("overlaypeers", names), ("overlayclaims", owned)):
            for name in filter(None, records):
                api.call("DELETE", f"{RECORDS}/{kind}/{name}")

    def journal(self) -> str:
        return self.machine.journal(UNIT)
