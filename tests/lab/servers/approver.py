"""Approves kubelets' serving certificates by the rule that EKS applies to hybrid nodes."""

import base64
import json
import time
from http.client import HTTPException
from ipaddress import IPv4Network
from typing import Any

from cryptography import x509

from lab.host import LabError
from lab.instance import Lab

REQUESTS = "/apis/certificates.k8s.io/v1/certificatesigningrequests"
SIGNER = "kubernetes.io/kubelet-serving"
# Each new watch starts with all CSRs that exist, so one that came before its Node, or between two
# watches, is judged then. That needs `resourceVersion=0`. Without it the API server first waits for
# its cache to catch up with etcd, which on etcd 3.4 happens only when some CSR changes.
WATCH = (
    f"{REQUESTS}?watch&resourceVersion=0&timeoutSeconds=3&fieldSelector=spec.signerName={SIGNER}"
)
NODE_USER = "system:node:"


def acceptable(spec: dict[str, Any], node: dict[str, Any], networks: list[IPv4Network]) -> bool:
    name = node["metadata"]["name"]
    request = x509.load_pem_x509_csr(base64.b64decode(spec["request"]))
    try:
        names = request.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except x509.ExtensionNotFound:
        return False
    subject = request.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    hybrid = node["metadata"].get("labels", {}).get("eks.amazonaws.com/compute-type") == "hybrid"
    # The lab's kubelet-config promises nodes with a bootstrap token an approver too.
    by_token = node.get("spec", {}).get("providerID") == f"nodegraft://{name}"
    return (
        (hybrid or by_token)
        and [each.value for each in subject] == [NODE_USER + name]
        and name in names.get_values_for_type(x509.DNSName)
        and all(
            any(address in each for each in networks)
            for address in names.get_values_for_type(x509.IPAddress)
        )
    )


def judge(lab: Lab, request: dict[str, Any]) -> None:
    cluster = lab.cluster
    user = request["spec"]["username"]
    if request["status"].get("conditions") or not user.startswith(NODE_USER):
        return
    node = cluster.find("node", user.removeprefix(NODE_USER))
    if not node or not acceptable(request["spec"], node, lab.node_networks):
        return
    request["status"]["conditions"] = [
        {"type": "Approved", "status": "True", "reason": "AutoApproved"}
    ]
    name = request["metadata"]["name"]
    response = cluster.api.request("PUT", f"{REQUESTS}/{name}/approval", request)
    # One that fails must not hold up those after it. The next watch brings it again.
    if response.status != 200:
        print(f"approver: {name}: {response}", flush=True)


def watch(lab: Lab) -> None:
    with lab.cluster.api.connect() as connection:
        connection.request("GET", WATCH)
        for event in map(json.loads, connection.getresponse()):
            if event.get("type") in ("ADDED", "MODIFIED"):
                judge(lab, event["object"])
            elif event.get("type") != "DELETED":
                raise LabError(f"the watch failed: {event}")


def approve_forever(lab: Lab) -> None:
    while True:
        try:
            watch(lab)
        except (LabError, OSError, HTTPException, json.JSONDecodeError) as error:
            print(f"approver: {error}", flush=True)
            time.sleep(0.5)
