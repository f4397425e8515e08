"""What a cluster runs on a node, and then depends on: an admission webhook, and its DNS."""

import base64
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lab import addresses as at
from lab.pki import KeyPair
from support.overlay_cluster import OverlayNode

GUARDED = "lab.test/guarded"
"""The webhook denies ConfigMaps with this label, and says who called it."""

REVIEW = r"""
while read -r header value && [ -n "$value" ]; do
    [ "$header" != Content-Length: ] || length=$(echo "$value" | tr -d '\r')
done
uid=$(head -c "$length" | sed -n 's/.*"request":{"uid":"\([^"]*\)".*/\1/p')
body='{"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": {"uid": "'$uid'",
    "allowed": false, "status": {"message": "'$HOSTNAME' was called by '$SOCAT_PEERADDR'"}}}'
printf 'HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nConnection: close\r\n'
printf 'Content-Length: %s\r\n\r\n%s' "${#body}" "$body"
"""
COREFILE = ".:53 {\n  errors\n  ready\n  kubernetes cluster.local\n}\n"
RBAC = "rbac.authorization.k8s.io"


def resource(kind: str, name: str, version: str = "v1", **members: object) -> dict[str, object]:
    metadata = {"name": name, "labels": {"app": name}}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **members}


@contextmanager
def deployed(
    node: OverlayNode, name: str, files: dict[str, str], container: dict[str, object], *more: Any
) -> Iterator[None]:
    """A pod that has these files in /files, and the objects that go with it."""
    mounts = [{"name": "files", "mountPath": "/files"}]
    spec = {
        "nodeName": node.name,
        "serviceAccountName": name,
        "terminationGracePeriodSeconds": 0,
        "volumes": [{"name": "files", "configMap": {"name": name}}],
        "containers": [{"name": "main", "volumeMounts": mounts, **container}],
    }
    objects = [resource("ServiceAccount", name), resource("ConfigMap", name, data=files), *more]
    objects.append(resource("Pod", name, spec=spec))
    try:
        node.lab.cluster.apply(*objects)
        node.lab.cluster.wait_until_ready("pod", name)
        yield
    finally:
        node.lab.kubectl("delete", "--ignore-not-found", *(f"{o['kind']}/{name}" for o in objects))


@contextmanager
def webhook(node: OverlayNode) -> Iterator[str]:
    """Gives the name of its pod."""
    name = f"webhook-{secrets.token_hex(4)}"
    ca, pair = (KeyPair(node.machine.directory / each) for each in ("webhook-ca", "webhook"))
    ca.create("CN=webhook")
    pair.create(f"CN={name}", ca, [f"{name}.default.svc"])
    files = {"pair": pair.certificate.read_text() + pair.key.read_text(), "review": REVIEW}
    container: dict[str, object] = {
        "image": f"{at.REGISTRY_HOST}/socat",
        "args": ["OPENSSL-LISTEN:8443,fork,cert=/files/pair,verify=0", "EXEC:sh /files/review"],
    }
    ports = [{"port": 443, "targetPort": 8443}]
    service = resource("Service", name, spec={"selector": {"app": name}, "ports": ports})
    rule = {"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"]}
    hook = {
        "name": f"{name}.lab.test",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "objectSelector": {"matchLabels": {GUARDED: name}},
        "rules": [rule | {"resources": ["configmaps"]}],
        "clientConfig": {
            "service": {"namespace": "default", "name": name},
            "caBundle": base64.b64encode(ca.certificate.read_bytes()).decode(),
        },
    }
    version = "admissionregistration.k8s.io/v1"
    registration = resource("ValidatingWebhookConfiguration", name, version, webhooks=[hook])
    with deployed(node, name, files, container, service, registration):
        yield name


@contextmanager
def cluster_dns(node: OverlayNode) -> Iterator[None]:
    """CoreDNS on that node alone. It is Ready once it has read the cluster's Services."""
    name = f"coredns-{secrets.token_hex(4)}"
    container: dict[str, object] = {
        "image": f"{at.REGISTRY_HOST}/coredns",
        "args": ["-conf", "/files/Corefile"],
        "readinessProbe": {"httpGet": {"path": "/ready", "port": 8181}, "periodSeconds": 1},
    }
    ports = [{"name": each.lower(), "port": 53, "protocol": each} for each in ("UDP", "TCP")]
    spec = {"selector": {"app": name}, "clusterIP": str(at.SERVICES[10]), "ports": ports}
    binding = resource(
        "ClusterRoleBinding",
        name,
        f"{RBAC}/v1",
        roleRef={"apiGroup": RBAC, "kind": "ClusterRole", "name": "view"},
        subjects=[{"kind": "ServiceAccount", "name": name, "namespace": "default"}],
    )
    service = resource("Service", name, spec=spec)
    with deployed(node, name, {"Corefile": COREFILE}, container, service, binding):
        yield
