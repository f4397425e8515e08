"""What kubeadm and k3s leave on a machine, by the paths and names that they use."""

import json

import pytest

from lab import addresses as at
from lab.fleet import Fleet
from lab.host import wait_for
from lab.instance import Lab
from lab.machine import Machine
from support.driver import init, init_command, refusal
from support.node import report_of
from support.uninstall import SKIP_CHECKS, uninstall

pytestmark = [pytest.mark.full, pytest.mark.preinstalled]

FLANNEL = {"name": "cbr0", "cniVersion": "0.3.1", "plugins": [{"type": "flannel"}]}
FLANNELS_LINKS = """
ip link add cni0 up type bridge; ip address add 10.42.0.1/24 dev cni0
ip link add flannel.1 up type vxlan id 1 dstport 8472; ip address add 10.42.0.0/32 dev flannel.1
iptables -t nat -N KUBE-SERVICES; iptables -t nat -A PREROUTING -j KUBE-SERVICES
iptables -t nat -A KUBE-SERVICES -d 10.43.0.1 -p tcp --dport 443 -j DNAT --to 192.0.2.99:6443
"""
KUBEADMS = {
    "/etc/kubernetes/kubelet.conf": "clusters: [{cluster: {server: 'https://192.0.2.99:6443'}}]\n",
    "/etc/kubernetes/pki/ca.crt": "an earlier cluster's CA\n",
    "/etc/kubernetes/manifests/etcd.yaml": "{apiVersion: v1, kind: Pod, metadata: {name: etcd}}\n",
    "/etc/cni/net.d/10-flannel.conflist": json.dumps(FLANNEL),
    "/var/lib/etcd/member/snap/db": "the owner's data\n",
    "/var/lib/kubelet/config.yaml": "kind: KubeletConfiguration\n",
    "/var/lib/kubelet/kubeadm-flags.env": "KUBELET_KUBEADM_ARGS=--no-such-flag\n",
    "/usr/lib/systemd/system/kubelet.service.d/10-kubeadm.conf": (
        "[Service]\nExecStart=\nExecStart=/usr/bin/kubelet --config=/var/lib/kubelet/config.yaml\n"
    ),
}
K3S = {
    "/etc/rancher/k3s/k3s.yaml": "clusters: []\n",
    "/etc/rancher/node/password": "secret\n",
    "/var/lib/rancher/k3s/server/db/state.db": "the owner's data\n",
    "/var/lib/rancher/k3s/storage/pvc-1/file": "a volume\n",
    "/etc/systemd/system/k3s.service": (
        "[Service]\nExecStart=/bin/nc -lk 10250\n[Install]\nWantedBy=multi-user.target\n"
    ),
}


def live_a_nodes_life(lab: Lab, machine: Machine, files: dict[str, str]) -> None:
    results = {check["name"]: check["result"] for check in init(machine)["self_test"]}
    assert (results["container"], results["pod-network"]) == ("pass", "pass")
    call_api = f"until nc -w2 {at.SERVICES[1]} 443 -e true; do sleep 1; done; echo reached"

    def check_pod() -> None:
        pod = lab.cluster.run_pod(machine.name, call_api)
        wait_for("the Service", lambda: "reached" in lab.kubectl("logs", pod, check=False).stdout)

    check_pod()
    machine.reboot()
    wait_for("a healthy node", lambda: report_of(machine, "status")["healthy"], 180)
    check_pod()
    uninstall(machine, SKIP_CHECKS)
    assert {path: machine.read(path) for path in files} == files


def machine_with(lab: Lab, fleet: Fleet, files: dict[str, str]) -> Machine:
    machine = fleet(nat="easy")
    for path, text in files.items():
        machine.write(path, text)
    machine.sh(FLANNELS_LINKS)
    lab.config(machine, "iam-ra", overlay=True)
    return machine


def test_a_machine_that_kubeadm_has_used(lab: Lab, new_machine: Fleet) -> None:
    live_a_nodes_life(lab, machine_with(lab, new_machine, KUBEADMS), KUBEADMS)


def test_a_machine_that_k3s_has_used(lab: Lab, new_machine: Fleet) -> None:
    machine = machine_with(lab, new_machine, K3S)
    machine.sh("systemctl enable --now k3s; until nc -z 127.0.0.1 10250; do sleep 0.1; done")
    assert "k3s.service" in refusal(machine, *init_command()[1:])
    machine.sh("systemctl disable --now k3s")
    live_a_nodes_life(lab, machine, K3S)
