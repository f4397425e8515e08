"""A control plane that `kubeadm init` has made, joined with the line that it prints."""

import json
import shlex
from collections.abc import Iterator
from contextlib import ExitStack

import pytest
import yaml

from lab import addresses as at
from lab import nodeconfig
from lab.assets.addons import COREDNS
from lab.assets.neighbours import ImageOf
from lab.fleet import Fleet
from lab.host import CLUSTER_VERSION, TESTS, kubernetes, wait_for
from lab.hub import GROUP, KUBECONFIG_PATH, UNIT, Hub, HubSettings
from lab.instance import Lab
from lab.machine import Machine
from support.addons import COREFILE
from support.driver import refusal
from support.neighbours import kubernetes_image, lab_with

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(
        not COREDNS.exists(), reason="conda-forge has no CoreDNS for this processor"
    ),
]

BINARIES = ("kube-apiserver", "kube-controller-manager", "kube-scheduler", "kube-proxy")
ETCD = "3.4.16"
KUBECTL = "kubectl --kubeconfig=/etc/kubernetes/admin.conf"
MANIFESTS = "/etc/kubernetes/manifests"
CONTAINERD = """\
version = 2
[plugins."io.containerd.grpc.v1.cri"]
restrict_oom_score_adj = true
containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
containerd.runtimes.runc.options.SystemdCgroup = true
"""
KUBELET = """\
[Service]
Restart=always
RestartSec=1
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
ExecStart=/usr/bin/kubelet --kubeconfig=/etc/kubernetes/kubelet.conf \
--config=/var/lib/kubelet/config.yaml $KUBELET_KUBEADM_ARGS
"""
# The lab's etcd is older than the endpoints that kubeadm probes.
ETCD_PATCH = [
    {"op": "add", "path": f"/spec/containers/0/{probe}Probe/httpGet/path", "value": "/health"}
    for probe in ("liveness", "readiness", "startup")
]
SETTINGS = [
    {
        "apiVersion": "kubeadm.k8s.io/v1beta4",
        "kind": "InitConfiguration",
        "patches": {"directory": "/root/patches"},
    },
    {
        "apiVersion": "kubeadm.k8s.io/v1beta4",
        "kind": "ClusterConfiguration",
        "kubernetesVersion": CLUSTER_VERSION,
        "etcd": {"local": {"imageTag": ETCD}},
        "dns": {"imageTag": "lab"},
        "networking": {"serviceSubnet": str(at.SERVICES), "podSubnet": str(at.PODS)},
    },
    # The kernel is the host's.
    {
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "conntrack": {"maxPerCore": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"},
        "iptables": {"localhostNodePorts": False},
    },
]


@pytest.fixture(scope="module")
def lab() -> Iterator[Lab]:
    images = {f"{binary}:v{CLUSTER_VERSION}": kubernetes_image(binary) for binary in BINARIES}
    images[f"etcd:{ETCD}"] = kubernetes_image("etcd")
    images["coredns/coredns:lab"] = ImageOf({"/coredns": COREDNS}, ["/coredns"])
    with lab_with("kubeadm", images) as own:
        yield own


@pytest.fixture(scope="module")
def control_plane(lab: Lab) -> Iterator[Machine]:
    with ExitStack() as cleanup:
        machine = Fleet(lab, cleanup, CLUSTER_VERSION)()
        machine.write("/usr/bin/kubeadm", (kubernetes() / "bin/kubeadm").read_bytes(), 0o755)
        machine.write("/etc/containerd/config.toml", CONTAINERD)
        machine.write("/etc/systemd/system/kubelet.service", KUBELET)
        machine.write("/root/patches/etcd+json.json", json.dumps(ETCD_PATCH))
        machine.write("/root/kubeadm.yaml", yaml.safe_dump_all(SETTINGS))
        machine.sh("systemctl daemon-reload; systemctl restart containerd")
        machine.sh("kubeadm init --config=kubeadm.yaml --ignore-preflight-errors=all", timeout=600)
        # kubeadm's Corefile has settings that the lab's CoreDNS is too old for.
        corefile = shlex.quote(
            json.dumps({"data": {"Corefile": COREFILE.replace("ready", "ready\n  health")}})
        )
        machine.sh(f"{KUBECTL} --namespace=kube-system patch configmap coredns --patch={corefile}")
        yield machine


def join_line(control_plane: Machine) -> list[str]:
    """Without its first word."""
    return control_plane.sh("kubeadm token create --print-join-command").split()[1:]


def wait_for_log(control_plane: Machine, pod: str, text: str) -> None:
    logs = (*KUBECTL.split(), "logs", pod)
    wait_for(f"the log of {pod}", lambda: text in control_plane.run(*logs, check=False).stdout, 180)


def test_an_overlay_node_serves_logs_and_the_clusters_dns(
    lab: Lab, control_plane: Machine, new_machine: Fleet
) -> None:
    control_plane.sh(f"nodegraft hub manifest | {KUBECTL} apply -f -")
    hub = Hub(control_plane, lab.cluster)
    hub.configure(HubSettings(networks=[f"{control_plane.address}/32"]))
    user = control_plane.sh(f"kubeadm kubeconfig user --client-name=hub --org={GROUP}")
    control_plane.write(KUBECONFIG_PATH, user, 0o600)
    control_plane.write(
        f"/etc/systemd/system/{UNIT}", (TESTS.parent / "systemd" / UNIT).read_text()
    )
    control_plane.sh(
        f"{KUBECTL} wait --for=condition=Established crd --all; systemctl start {UNIT}"
    )

    machine = new_machine(nat="hard")
    machine.write("/root/hub.yaml", f"spec: {{overlay: {{hub: '{control_plane.address}'}}}}\n")
    machine.run("nodegraft", *join_line(control_plane), "-c", "/root/hub.yaml")
    look_up = "until nslookup -type=a kubernetes.default.svc.cluster.local.; do sleep 1; done"
    control_plane.sh(
        f"{KUBECTL} run hidden --image={at.BUSYBOX_IMAGE} -- sh -c '{look_up}; sleep 1d'"
    )
    wait_for_log(control_plane, "hidden", f"Address: {at.SERVICES[1]}")

    def passes_every_check() -> bool:
        output = machine.run("nodegraft", "debug", "-o", "json", check=False).stdout
        results = {check["name"]: check["result"] for check in json.loads(output)["checks"]}
        wanted = ("services", "cluster-dns", "pod-network", "pod-services", "pod-cluster-dns")
        return {results[name] for name in wanted} == {"pass"}

    wait_for("the self-test", passes_every_check)


def test_a_routed_node_takes_kubeadms_flags_and_runs_its_static_pods(
    control_plane: Machine, machine: Machine
) -> None:
    line = [*join_line(control_plane), "--cri-socket=unix:///var/run/containerd/containerd.sock"]
    assert "only worker nodes" in refusal(machine, *line, "--control-plane")
    machine.write(f"{MANIFESTS}/etcd.yaml", "left by an earlier control plane\n")
    assert "static pods of a control plane" in refusal(machine, *line)
    machine.run("rm", f"{MANIFESTS}/etcd.yaml")

    nodeconfig.install_cni(machine)
    machine.run("nodegraft", *line, "--v=5")
    container = {
        "name": "c",
        "image": at.BUSYBOX_IMAGE,
        "command": ["sh", "-c", "echo up; sleep 1d"],
    }
    pod = {"metadata": {"name": "static"}, "spec": {"containers": [container]}}
    machine.write(
        f"{MANIFESTS}/static.json", json.dumps({"apiVersion": "v1", "kind": "Pod", **pod})
    )
    wait_for_log(control_plane, f"static-{machine.name}", "up")
    machine.run("nodegraft", "status")
