"""A node put together by hand joins the lab's cluster, so a failed join is the agent's doing."""

import base64
import json
import subprocess
from ipaddress import IPv4Address

import pytest
import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding

from lab import addresses as at
from lab.account import NODE_ROLE
from lab.assets.releases import directory
from lab.host import ARCH, CLUSTER_VERSION, ENVIRONMENT, TOOLS, wait_for
from lab.instance import Lab
from lab.machine import Machine
from lab.servers.approver import acceptable

HYBRID = {"eks.amazonaws.com/compute-type": "hybrid"}
RELEASE = f"https://{at.ASSETS_HOST}/{directory(CLUSTER_VERSION, ARCH)}"

INSTALL_KUBELET = f"""
curl -fsS -o /usr/bin/kubelet {RELEASE}/kubelet
chmod +x /usr/bin/kubelet
mkdir -p /opt/cni/bin
curl -fsS {RELEASE}/cni-plugins.tgz | tar -xzC /opt/cni/bin
"""
INSTALL_UPSTREAM_CONTAINERD = f"""
releases=https://github.com/containerd/containerd/releases/download
curl -fsSL $releases/v2.1.4/containerd-static-2.1.4-linux-{ARCH}.tar.gz | tar -xzC /usr
releases=https://github.com/opencontainers/runc/releases/download
curl -fsSL -o /usr/bin/runc $releases/v1.3.0/runc.{ARCH}
chmod +x /usr/bin/runc
systemd-run --unit=containerd -p Type=notify -p Delegate=yes -p KillMode=process containerd
"""
INSTALL_DEBIAN_CONTAINERD = (
    "apt-get update; apt-get -o Dpkg::Options::=--force-confold -y install containerd"
)
CONTAINERD_SETTINGS = """
sandbox_image = "{pause}"
containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
containerd.runtimes.runc.options.SystemdCgroup = true
"""


def eks_token(lab: Lab, node: str) -> str:
    """Signed by the AWS CLI, which needs no network for it."""
    variables = ENVIRONMENT | lab.aws.role_credentials(NODE_ROLE, node).environment()
    variables |= {"AWS_CONFIG_FILE": "/dev/null", "HOME": str(lab.directory)}
    command = [f"{TOOLS}/aws", f"--region={at.REGION}", "eks", "get-token"]
    command += ["--cluster-name", at.CLUSTER]
    return str(json.loads(subprocess.check_output(command, env=variables))["status"]["token"])


def ecr_login(lab: Lab, machine: Machine) -> str:
    admin = lab.aws.admin_credentials()
    answer = machine.run(
        *("curl", "-sS", "--fail-with-body", "--data", "{}"),
        *("--aws-sigv4", f"aws:amz:{at.REGION}:ecr"),
        *("--user", f"{admin.access_key_id}:{admin.secret_access_key}"),
        "-HContent-Type: application/x-amz-json-1.1",
        "-HX-Amz-Target: AmazonEC2ContainerRegistry_V20150921.GetAuthorizationToken",
        f"https://api.ecr.{at.REGION}.amazonaws.com/",
    )
    token = json.loads(answer.stdout)["authorizationData"][0]["authorizationToken"]
    return base64.b64decode(token).decode()


def install_node(machine: Machine, containerd: str, pause: str) -> None:
    settings = machine.read("/etc/containerd/config.d/10-lab.toml")
    machine.write("/etc/containerd/config.toml", settings + CONTAINERD_SETTINGS.format(pause=pause))
    machine.sh(containerd + "\n" + INSTALL_KUBELET)


def start_kubelet(lab: Lab, machine: Machine, token: str, *flags: str) -> None:
    machine.write("/root/ca.crt", lab.cluster.ca.certificate.read_text())
    cluster = {"server": at.API_ENDPOINT, "certificate-authority": "/root/ca.crt"}
    login = {
        "clusters": [{"name": "lab", "cluster": cluster}],
        "users": [{"name": "node", "user": {"token": token}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "node"}}],
        "current-context": "lab",
    }
    machine.write("/root/login", json.dumps(login))
    settings = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"x509": {"clientCAFile": "/root/ca.crt"}},
        "cgroupDriver": "systemd",
        "serverTLSBootstrap": True,
    }
    machine.write("/root/kubelet.json", json.dumps(settings))
    labels = ",".join(map("=".join, HYBRID.items()))
    kubelet = ("kubelet", "--config=/root/kubelet.json", f"--node-labels={labels}", *flags)
    machine.run("systemd-run", "--unit=kubelet", *kubelet)


def check_node_runs_pods(lab: Lab, machine: Machine) -> None:
    lab.cluster.wait_until_ready("node", machine.name)
    pod = lab.cluster.run_pod(machine.name, "echo hello from $(hostname)")
    lab.cluster.wait_until_serving(machine.name)
    assert lab.kubectl("logs", pod).stdout == f"hello from {pod}\n"
    assert lab.kubectl("exec", "-i", pod, "--", "rev", stdin="abc\n").stdout == "cba\n"
    assert lab.kubectl("exec", pod, "--", "stat", "-fc%t", "/").stdout == "794c7630\n", "overlayfs"
    service = ("exec", pod, "--", "nc", "-w1", str(at.SERVICES[1]), "443")
    wait_for("kube-proxy", lambda: lab.kubectl(*service, check=False).returncode == 0)
    conditions = lab.cluster.find("node", machine.name)["status"]["conditions"]
    assert [each["type"] for each in conditions if each["status"] == "True"] == ["Ready"]


def test_a_kubelet_joins_with_an_aws_identity(lab: Lab, machine: Machine) -> None:
    lab.config(machine, "iam-ra")
    install_node(machine, INSTALL_UPSTREAM_CONTAINERD, at.PAUSE_IMAGE)
    pull = ("ctr", "--namespace=k8s.io", "images", "pull")
    for image in (at.PAUSE_IMAGE, f"{at.PRIVATE_IMAGE}:latest"):
        assert machine.run(*pull, image, check=False).returncode != 0
        machine.run(*pull, f"--user={ecr_login(lab, machine)}", image)
    start_kubelet(lab, machine, eks_token(lab, machine.name), "--kubeconfig=/root/login")
    check_node_runs_pods(lab, machine)


def test_a_kubelet_joins_with_a_bootstrap_token(lab: Lab, machine: Machine) -> None:
    lab.config(machine, "token")
    settings = yaml.safe_load(machine.read("/root/node.yaml"))["spec"]["hybrid"]["bootstrapToken"]
    install_node(machine, INSTALL_DEBIAN_CONTAINERD, f"{at.KUBERNETES_REGISTRY_HOST}/pause:3.10")
    flags = ("--bootstrap-kubeconfig=/root/login", "--kubeconfig=/root/kubeconfig")
    start_kubelet(lab, machine, settings["token"], *flags)
    check_node_runs_pods(lab, machine)


def test_a_node_identity_is_restricted(lab: Lab, machine: Machine) -> None:
    machine.write("/root/ca.crt", lab.cluster.ca.certificate.read_text())
    curl = ("curl", "-sS", "--cacert", "/root/ca.crt", "-HContent-Type: application/json")
    curl_as_node = (*curl, f"-HAuthorization: Bearer {eks_token(lab, machine.name)}")
    nodes = f"{at.API_ENDPOINT}/api/v1/nodes"
    assert "cannot list" in machine.run(*curl_as_node, nodes).stdout
    other = json.dumps({"metadata": {"name": "other"}})
    assert "not allowed to modify" in machine.run(*curl_as_node, "-d", other, nodes).stdout


@pytest.mark.parametrize(
    ("labels", "dns_name", "address", "approved"),
    [
        (HYBRID, "node", at.NODES[9], True),
        ({}, "node", at.NODES[9], False),
        (HYBRID, "other", at.NODES[9], False),
        (HYBRID, "node", at.PODS[9], False),
    ],
)
def test_the_rule_for_serving_certificates(
    labels: dict[str, str], dns_name: str, address: IPv4Address, approved: bool
) -> None:
    names = x509.SubjectAlternativeName([x509.DNSName(dns_name), x509.IPAddress(address)])
    request = (
        x509.CertificateSigningRequestBuilder()
        .subject_name(x509.Name.from_rfc4514_string("CN=system:node:node,O=system:nodes"))
        .add_extension(names, critical=False)
        .sign(ec.generate_private_key(ec.SECP256R1()), hashes.SHA256())
    )
    spec = {"request": base64.b64encode(request.public_bytes(Encoding.PEM))}
    assert (
        acceptable(spec, {"metadata": {"name": "node", "labels": labels}}, [at.NODES]) == approved
    )
