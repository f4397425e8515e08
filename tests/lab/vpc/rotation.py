"""A rotation of the cluster's CA, in its two halves."""

from lab import addresses as at
from lab.host import wait_for, write
from lab.pki import KeyPair
from lab.vpc import cloudnode
from lab.vpc.instance import VpcLab


def successor(lab: VpcLab) -> KeyPair:
    return KeyPair(lab.cluster.directory / "next-ca")


def add_ca(lab: VpcLab) -> None:
    """Trust and publish a second certificate. The first goes on signing."""
    successor(lab).create("CN=kubernetes")
    trust(lab, lab.cluster.ca, successor(lab))


def retire_ca(lab: VpcLab) -> None:
    """Leave the second alone: it signs everything, and nothing of the first is accepted."""
    cluster = lab.cluster
    new = successor(lab)
    new.certificate.replace(cluster.ca.certificate)
    new.key.replace(cluster.ca.key)
    cluster.issue_certificates()
    trust(lab, cluster.ca)
    cloudnode.start_kubelet(lab.cloud_node, cluster)
    # kube-proxy reads the bundle only when it starts.
    lab.kubectl("delete", "pods", "-n=kube-system", "--selector=k8s-app=kube-proxy", "--wait=false")


def trust(lab: VpcLab, *cas: KeyPair) -> None:
    cluster = lab.cluster
    bundle = "".join(each.certificate.read_text() for each in cas)
    lab.aws.change_cluster(at.CLUSTER, ca_pem=bundle)
    write(cluster.trusted, bundle)
    cluster.restart()
    published = ("--namespace=kube-system", "configmap", "kube-root-ca.crt")
    wait_for(
        "the bundle for pods", lambda: cluster.find(*published)["data"]["ca.crt"] == bundle, 120
    )
