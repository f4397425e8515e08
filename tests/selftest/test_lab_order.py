"""What a scenario finds in the lab does not depend on timing, or on the scenarios before it."""

import base64
import secrets

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding

from lab import addresses as at
from lab.baseline import Baseline
from lab.host import wait_for
from lab.instance import Lab
from lab.servers.approver import REQUESTS, SIGNER
from support.enrolment import CsrClient, call_api


def request_serving_certificate(lab: Lab, node: str) -> str:
    subject = x509.Name.from_rfc4514_string(f"CN=system:node:{node},O=system:nodes")
    names = x509.SubjectAlternativeName([x509.DNSName(node)])
    builder = x509.CertificateSigningRequestBuilder(subject).add_extension(names, critical=False)
    signed = builder.sign(ec.generate_private_key(ec.SECP256R1()), hashes.SHA256())
    spec = {
        "signerName": SIGNER,
        "usages": ["digital signature", "server auth"],
        "request": base64.b64encode(signed.public_bytes(Encoding.PEM)).decode(),
    }
    request = {"metadata": {"generateName": "csr-"}, "spec": spec}
    who = {"Impersonate_User": f"system:node:{node}", "Impersonate_Group": "system:nodes"}
    return str(call_api(lab, REQUESTS, request, **who)["metadata"]["name"])


def test_a_csr_is_approved_although_no_other_follows_it(lab: Lab) -> None:
    node = f"late-{secrets.token_hex(4)}"
    request = request_serving_certificate(lab, node)
    # Outlast the approver's watch, which has seen the CSR while there was no Node.
    lab.cluster.api.request("GET", f"{REQUESTS}?watch&resourceVersion=0&timeoutSeconds=4")
    labels = {"eks.amazonaws.com/compute-type": "hybrid"}
    call_api(lab, "/api/v1/nodes", {"metadata": {"name": node, "labels": labels}})

    wait_for("a certificate", lambda: lab.cluster.find("csr", request)["status"].get("certificate"))


def test_what_a_file_leaves_is_deleted_or_named(lab: Lab) -> None:
    baseline = Baseline.take(lab)
    peers = lab.hub.peers().keys()
    client = CsrClient()
    client.enrol(lab)
    lab.hub.run("revoke", client.name)
    call_api(lab, "/api/v1/nodes", {"metadata": {"name": "left-behind"}})
    lab.aws.change_cluster(at.CLUSTER, remote_node_cidrs=["192.168.77.0/24"])
    lab.stop("api")

    stopped, changed = baseline.restore()

    assert "API server" in stopped
    assert "192.168.77.0/24" in changed
    assert lab.cluster.find("node", "left-behind") is None
    assert lab.hub.peers().keys() == peers
    lab.aws.change_cluster(at.CLUSTER, remote_node_cidrs=[str(at.NODES)])
    assert baseline.restore() == []
