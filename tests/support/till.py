"""A pod that needs all that kubelet gets from the cluster, and that says what it has found."""

import secrets
from dataclasses import dataclass
from typing import Any

from lab import addresses as at
from lab.host import wait_for
from support.overlay_cluster import OverlayNode

PIN = "a-pin-that-no-bundle-may-hold"
DISK = "/srv/till"
REPORT = """
echo sale >>/scratch/sales
files=$(for each in /prices/bread /all/pin /all/name; do cat $each; echo; done)
echo "$PIN" $files $(hostname -i) $(wc -l </scratch/sales) >>/disk/starts
trap exit TERM; sleep infinity & wait
"""


@dataclass(frozen=True)
class Till:
    node: OverlayNode
    name: str

    def starts(self) -> list[list[str]]:
        """For each: the variable, the three files, the address, and the lines in its emptyDir."""
        text = self.node.machine.sh(f"cat {DISK}/starts 2>/dev/null || true")
        return [line.split() for line in text.splitlines()]

    def wait_for_start(self, number: int) -> list[str]:
        return wait_for(f"start {number} of the till", lambda: self.starts()[number - 1 :], 120)[0]


def objects(name: str, node: str) -> list[dict[str, Any]]:
    own_name = {"path": "name", "fieldRef": {"fieldPath": "metadata.name"}}
    projected = [{"secret": {"name": name}}, {"downwardAPI": {"items": [own_name]}}]
    volumes: dict[str, dict[str, Any]] = {
        "prices": {"configMap": {"name": name}},
        "all": {"projected": {"sources": projected}},
        "disk": {"persistentVolumeClaim": {"claimName": name}},
        "scratch": {"emptyDir": {}},
    }
    container = {
        "name": "main",
        "image": at.BUSYBOX_IMAGE,
        "imagePullPolicy": "Always",
        "args": ["sh", "-c", REPORT],
        "env": [{"name": "PIN", "valueFrom": {"secretKeyRef": {"name": name, "key": "pin"}}}],
        "volumeMounts": [{"name": each, "mountPath": f"/{each}"} for each in volumes],
    }
    pod = {
        "nodeName": node,
        "containers": [container],
        "volumes": [{"name": each, **source} for each, source in volumes.items()],
    }
    here = {"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}
    storage = {"accessModes": ["ReadWriteOnce"], "storageClassName": name}
    volume = storage | {
        "capacity": {"storage": "1Gi"},
        "local": {"path": DISK},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}},
    }
    bodies: dict[str, dict[str, Any]] = {
        "ConfigMap": {"data": {"bread": "2.40"}},
        "Secret": {"stringData": {"pin": PIN}},
        "PersistentVolume": {"spec": volume},
        "PersistentVolumeClaim": {"spec": storage | {"resources": {"requests": {"storage": "1"}}}},
        "Pod": {"spec": pod},
    }
    head = {"apiVersion": "v1", "metadata": {"name": name}}
    return [head | {"kind": kind} | body for kind, body in bodies.items()]


def open_till(node: OverlayNode) -> Till:
    till = Till(node, f"till-{secrets.token_hex(3)}")
    node.machine.sh(f"mkdir -p {DISK}")
    *needed, pod = objects(till.name, node.name)
    node.lab.cluster.apply(*needed)
    node.lab.kubectl("wait", "pvc", till.name, "--for=jsonpath={.status.phase}=Bound")
    node.lab.cluster.apply(pod)
    till.wait_for_start(1)
    return till
