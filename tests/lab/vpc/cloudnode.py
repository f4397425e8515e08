"""An EC2 node, put together by hand. Its pods have addresses of the VPC."""

import json

from lab import addresses as at
from lab.assets.releases import directory
from lab.cluster import Cluster
from lab.disk import CONTAINERD_SETTINGS
from lab.host import ARCH, CLUSTER_VERSION
from lab.machine import Machine
from lab.nodeconfig import install_cni
from lab.pki import KeyPair

RELEASE = f"https://{at.ASSETS_HOST}/{directory(CLUSTER_VERSION, ARCH)}"
CONTAINERD = f"containerd/containerd/releases/download/v2.1.4/containerd-static-2.1.4-linux-{ARCH}"
INSTALL = f"""
rm /usr/local/bin/nodegraft
mkdir -p /opt/cni/bin
curl -fsS {RELEASE}/cni-plugins.tgz | tar -xzC /opt/cni/bin ./bridge ./host-local ./loopback
curl -fsSL https://github.com/{CONTAINERD}.tar.gz | tar -xzC /usr
curl -fsSL -o /usr/bin/runc https://github.com/opencontainers/runc/releases/download/v1/runc.{ARCH}
curl -fsS -o /usr/bin/kubelet {RELEASE}/kubelet
chmod +x /usr/bin/runc /usr/bin/kubelet
systemd-run --unit=containerd -p Type=notify -p Delegate=yes -p KillMode=process containerd
"""
RUNTIME_SETTINGS = f"""
sandbox_image = "{at.KUBERNETES_REGISTRY_HOST}/pause:3.10"
containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
containerd.runtimes.runc.options.SystemdCgroup = true
"""
KUBELET_SETTINGS = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"x509": {"clientCAFile": "/root/ca.crt"}},
    "cgroupDriver": "systemd",
    "clusterDNS": [str(at.SERVICES[10])],
    "clusterDomain": "cluster.local",
    "tlsCertFile": "/root/serving.crt",
    "tlsPrivateKeyFile": "/root/serving.key",
}
START = """
systemctl restart kubelet ||
    systemd-run --unit=kubelet kubelet --config=/root/kubelet.json --kubeconfig=/root/kubeconfig
"""


def install(machine: Machine) -> None:
    machine.write("/etc/containerd/config.toml", CONTAINERD_SETTINGS + RUNTIME_SETTINGS)
    machine.write("/root/kubelet.json", json.dumps(KUBELET_SETTINGS))
    install_cni(machine)
    machine.sh(INSTALL)


def start_kubelet(machine: Machine, cluster: Cluster) -> None:
    """With new certificates from the cluster's present CA."""
    serving = KeyPair(machine.directory / "serving")
    serving.create(f"CN={machine.name}", cluster.ca, [machine.address])
    machine.write("/root/serving.crt", serving.certificate.read_text())
    machine.write("/root/serving.key", serving.key.read_text(), 0o600)
    machine.write("/root/ca.crt", cluster.trusted.read_text())
    kubeconfig = cluster.kubeconfig_for(f"system:node:{machine.name}", "system:nodes")
    machine.write("/root/kubeconfig", kubeconfig, 0o600)
    machine.sh(START)
