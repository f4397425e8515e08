"""A lab's state before a file of scenarios, so that no file depends on which one ran before it."""

from dataclasses import dataclass
from typing import Any

from lab import addresses as at
from lab.hub import CONFIG_PATH, KUBECONFIG_PATH, UNIT
from lab.instance import Lab

COLLECTIONS = (
    # What could refuse or undo a deletion comes first.
    ("/apis/admissionregistration.k8s.io/v1", "validatingwebhookconfigurations"),
    ("/apis/admissionregistration.k8s.io/v1", "mutatingwebhookconfigurations"),
    ("/apis/nodegraft.io/v1alpha1", "nodegroups"),
    ("/apis/apps/v1", "deployments"),
    ("/apis/apps/v1", "daemonsets"),
    ("/apis/policy/v1", "poddisruptionbudgets"),
    ("/apis/networking.k8s.io/v1", "networkpolicies"),
    ("/api/v1", "services"),
    ("/api/v1", "nodes"),
    ("/api/v1/namespaces/default", "pods"),
    ("/apis/node.k8s.io/v1", "runtimeclasses"),
    ("/apis/certificates.k8s.io/v1", "certificatesigningrequests"),
    ("/apis/nodegraft.io/v1alpha1", "overlaypeers"),
    ("/apis/nodegraft.io/v1alpha1", "overlayclaims"),
)
"""What tests may leave behind."""


def objects_of(lab: Lab) -> list[str]:
    """Their paths in the API."""
    paths = []
    for prefix, kind in COLLECTIONS:
        for item in (lab.cluster.api.call("GET", f"{prefix}/{kind}") or {}).get("items", []):
            namespace = item["metadata"].get("namespace")
            is_qualified = not namespace or "/namespaces/" in prefix
            parent = prefix if is_qualified else f"{prefix}/namespaces/{namespace}"
            paths.append(f"{parent}/{kind}/{item['metadata']['name']}")
    return paths


def settings_of(lab: Lab) -> dict[str, Any]:
    """What a test must put back itself, since the next test of its own file needs that too."""
    cluster = lab.aws.cluster(at.CLUSTER)
    entries = cluster.pop("access")
    found = {f"the EKS cluster's {key}": value for key, value in cluster.items()}
    found["the node role's access entry"] = entries.get(lab.account.arns.role)
    found["the faults that every client of AWS meets"] = lab.aws.faults_for_all()
    for hub in lab.hubs:
        name = hub.machine.name
        active = hub.machine.run("systemctl", "is-active", UNIT, check=False)
        found[f"{name}'s state"] = active.stdout.strip()
        found[f"{name}'s configuration"] = hub.machine.read(CONFIG_PATH)
        found[f"{name}'s kubeconfig"] = hub.machine.read(KUBECONFIG_PATH)
    return found


@dataclass(frozen=True)
class Baseline:
    lab: Lab
    objects: frozenset[str]
    settings: dict[str, Any]

    @classmethod
    def take(cls, lab: Lab) -> "Baseline":
        return cls(lab, frozenset(objects_of(lab)), settings_of(lab))

    def restore(self) -> list[str]:
        """End any outage, and delete what tests have made. Returns what they failed to put back."""
        lab = self.lab
        unrestored = []
        if not lab.account.daemon.find():
            unrestored.append("AWS was left stopped")
            lab.start("aws")
        if not lab.cluster.api_server.find():
            unrestored.append("the API server was left stopped")
            lab.start("api")
        for path in objects_of(lab):
            if path not in self.objects:
                lab.cluster.api.call("DELETE", f"{path}?gracePeriodSeconds=0")

        settings = settings_of(lab)
        for key in sorted(settings.keys() | self.settings.keys()):
            if settings.get(key) != self.settings.get(key):
                unrestored.append(f"{key}: {self.settings.get(key)!r} -> {settings.get(key)!r}")
        return unrestored
