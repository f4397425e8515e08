"""Any Kubernetes: joining with a bootstrap token, with AWS switched off."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

import pytest

from lab import addresses as at
from lab import nodeconfig
from lab.cluster import Cluster
from lab.fleet import Fleet
from lab.host import wait_for
from lab.hub import Hub, HubSettings
from lab.instance import Lab, erase
from lab.machine import Machine
from lab.nodeconfig import CONFIG_PATH
from lab.pki import KeyPair
from support.assertions import edit_config, harmless_refusal
from support.driver import SAVED_CONFIG, STATE_DIRECTORY, init, init_command, refusal
from support.node import ManagedNode, outage, words
from support.overlay_cluster import OverlayNode
from support.streams import control_plane, transfer
from support.uninstall import uninstall
from support.upgrade import NEW, NEW_LINE, OLD_LINE

CURRENT = "/var/lib/kubelet/pki/kubelet-client-current.pem"
CLUSTER_CA = "/etc/kubernetes/pki/ca.crt"
FIRST = "/var/lib/kubelet/pki/kubelet-client-nodegraft.pem"
SPARE = f"{STATE_DIRECTORY}/identity/client.json"


@pytest.fixture(scope="module", autouse=True)
def no_aws(lab: Lab) -> Iterator[None]:
    with outage(lab, "aws"):
        yield


def expired_token(lab: Lab) -> str:
    token = lab.cluster.create_bootstrap_token()
    ended = json.dumps({"stringData": {"expiration": "2020-01-01T00:00:00Z"}})
    lab.kubectl("patch", "-n=kube-system", "secret", f"bootstrap-token-{token[:6]}", "-p", ended)
    return token


def test_a_token_node_joins_heals_and_leaves(lab: Lab, machine: Machine) -> None:
    config = lab.config(machine, "token")
    assert config.token
    assert {each["action"] for each in init(machine, "--dry-run")["changes"]} >= {"pending"}
    log = machine.run(*init_command("--verbose")).stderr
    node = ManagedNode(lab, machine, machine.name, config)
    seen = node.node()
    assert seen["spec"]["providerID"] == f"nodegraft://{machine.name}"
    assert not [key for key in seen["metadata"]["labels"] if "eks" in key]
    hosts = {each.host for each in machine.traffic.requests()}
    assert at.KUBERNETES_HOST in hosts
    assert at.ASSETS_HOST not in hosts
    assert init(machine, "--dry-run") == {"changes": []}

    with node.pod_undisturbed():
        machine.sh("rm /usr/bin/kubelet /var/lib/kubelet/pki/kubelet-client*")
        node.wait_until(f"test -x /usr/bin/kubelet -a -s {CURRENT}")
        node.wait_until_healthy()
    machine.run("nodegraft", "debug", "--bundle", "/var/tmp/debug.tgz")
    public = log + machine.journal() + machine.sh("tar -xOf /var/tmp/debug.tgz")
    assert config.token[7:] not in public
    assert "PRIVATE KEY" not in public
    printed = uninstall(machine, "--drain")
    assert f"kubectl delete node {machine.name}" in printed
    assert "AWS bills" not in printed
    assert not machine.exists("/var/lib/kubelet/pki")


def test_a_wrong_hash_and_an_expired_token_are_named(lab: Lab, unjoined: Machine) -> None:
    token = lab.config(unjoined, "token").token
    right = lab.cluster.ca.public_key_hash()
    assert token
    edit_config(unjoined, right, f"sha256:{'0' * 64}")
    message = harmless_refusal(unjoined)
    assert "does not match the CA hash" in message
    assert right in message

    old = expired_token(lab)
    message = harmless_refusal(unjoined, "--token", old, "--discovery-token-ca-cert-hash", right)
    assert f"refuses the bootstrap token {old[:6]}" in message
    assert "expired" in message
    assert old[7:] not in message


@pytest.mark.full
def test_a_token_node_on_the_overlay_upgrades(lab: Lab, new_machine: Fleet) -> None:
    machine = new_machine(nat="hard")
    lab.config(machine, "token", overlay=True)
    machine.run("nodegraft", "install", OLD_LINE, "-p", "token")
    member = OverlayNode(lab, machine, init(machine)["name"])
    transfer(control_plane(lab), member.pod)
    lab.kubectl("delete", "pod", member.pod_name)
    machine.run("nodegraft", "upgrade", NEW_LINE)
    seen = lab.cluster.find("node", machine.name)["status"]["nodeInfo"]
    assert seen["kubeletVersion"] == f"v{NEW}"
    assert at.ASSETS_HOST not in {each.host for each in machine.traffic.requests()}


@pytest.mark.full
def test_a_node_past_its_certificate_rejoins_with_a_fresh_token(lab: Lab, machine: Machine) -> None:
    config = lab.config(machine, "token")
    assert config.token
    node = ManagedNode(lab, machine, init(machine)["name"], config)
    before = node.node()["metadata"]["uid"]
    lab.kubectl("delete", "-n=kube-system", "secret", f"bootstrap-token-{config.token[:6]}")
    # The API server remembers a token for some seconds, in which the daemon would use it.
    flag = f"-H 'Authorization: Bearer {config.token}'"
    node.wait_until(f"curl -sk {flag} {at.API_ENDPOINT}/api | grep -q Unauthorized")

    old = KeyPair(machine.directory / "old")
    ended = datetime.now(UTC) - timedelta(hours=1)
    old.create(f"CN=system:node:{node.name},O=system:nodes", lab.cluster.ca, until=ended)
    pem = old.certificate.read_text() + old.key.read_text()
    machine.sh("systemctl stop nodegraft kubelet")
    machine.write(machine.sh(f"readlink -f {CURRENT}"), pem, 0o600)
    machine.write(SPARE, json.dumps({"format": 1, "private_pem": pem}), 0o600)
    machine.reboot()
    assert "its certificate expired" in words(node.status()["problems"])

    fresh = lab.cluster.create_bootstrap_token()
    assert init(machine, "--token", fresh, config=None)["status"] == "Ready"
    assert fresh in machine.read(SAVED_CONFIG)
    assert node.node()["metadata"]["uid"] == before
    lab.cluster.run_pod(node.name)
    node.wait_until_healthy()


@pytest.mark.full
def test_the_spare_follows_a_token_nodes_rotation(lab: Lab, machine: Machine) -> None:
    config = lab.config(machine, "token")
    node = ManagedNode(lab, machine, init(machine)["name"], config)
    # It began a day ago and is near its end, so kubelet rotates it at once.
    worn = KeyPair(machine.directory / "worn")
    ends = datetime.now(UTC) + timedelta(minutes=20)
    worn.create(f"CN=system:node:{node.name},O=system:nodes", lab.cluster.ca, until=ends)
    machine.write(FIRST, worn.certificate.read_text() + worn.key.read_text(), 0o600)
    assert node.repair()["repaired"] == []
    machine.run("systemctl", "restart", "kubelet")
    node.wait_until(f"[ $(readlink -f {CURRENT}) != {FIRST} ]")
    rotated = machine.read(CURRENT)
    assert node.repair()["repaired"] == []
    assert json.loads(machine.read(SPARE))["private_pem"] == rotated

    machine.sh(f"truncate --size=-60 {CURRENT}")
    node.repair()
    assert machine.read(CURRENT) == rotated


@pytest.fixture
def plain(lab: Lab, new_machine: Fleet) -> Iterator[Hub]:
    """A cluster where nobody approves serving certificates, and a hub on its host."""
    host = new_machine()
    cluster = Cluster(
        lab.directory / "plain-cluster",
        host.network,
        "plain",
        port_offset=6000,
        address=host.address,
        host=host.address,
        verifies_kubelets=False,
        dns=str(at.SERVICES[53]),
        domain="plain.test",
    )
    try:
        cluster.create(lab.key_pair("internet-ca").certificate)
        cluster.start()
        cluster.populate()
        hub = Hub(host, cluster)
        hub.apply_manifest()
        hub.configure(HubSettings(networks=[f"{host.address}/32"]))
        hub.install_service()
        yield hub
    finally:
        cluster.kill()
        erase(cluster.directory)


@pytest.mark.full
def test_a_pasted_kubeadm_line_joins_a_plain_cluster_by_token(
    lab: Lab, plain: Hub, new_machine: Fleet
) -> None:
    cluster = plain.cluster
    routed = new_machine()
    hidden = new_machine(nat="hard")
    line = (
        *("nodegraft", "join", f"{cluster.address}:6443"),
        *("--token", cluster.create_bootstrap_token()),
        *("--discovery-token-ca-cert-hash", cluster.ca.public_key_hash()),
    )
    nodeconfig.install_cni(routed)
    routed.run(*line)
    hidden.write(CONFIG_PATH, f"spec: {{overlay: {{hub: '{cluster.address}'}}}}\n")
    hidden.run(*line, "-c", CONFIG_PATH)

    for machine in (routed, hidden):
        pod = cluster.run_pod(machine.name, "cat /etc/resolv.conf")
        cluster.wait_until_serving(machine.name)
        said = cluster.kubectl("logs", pod).stdout
        assert f"nameserver {cluster.dns}" in said
        assert f"svc.{cluster.domain}" in said
        machine.run("nodegraft", "status")
    # kube-proxy may start later than the pod.
    connect = ("exec", pod, "--", "nc", "-w5", str(at.SERVICES[1]), "443", "-e", "true")
    wait_for("the Service", lambda: cluster.kubectl(*connect, check=False).returncode == 0)
    requests = cluster.find("csr")["items"]
    assert not [each for each in requests if "serving" in each["spec"]["signerName"]]

    lab.config(routed, "token")
    assert "cannot move this node" in refusal(routed, "init", "-c", CONFIG_PATH)

    # As after `kubeadm reset`: the same address, with another CA and no Nodes.
    ca_pem = routed.read(CLUSTER_CA)
    routed.sh("nodegraft repair --pause 1h; systemctl stop kubelet")
    routed.write(CLUSTER_CA, lab.cluster.ca.certificate.read_text())
    cluster.kubectl("delete", "node", routed.name)
    assert "not the cluster that the machine has joined" in refusal(routed, *line[1:])
    routed.write(CLUSTER_CA, ca_pem)

    kubeconfig = "/root/admin.kubeconfig"
    routed.write(kubeconfig, cluster.kubeconfig_for("admin", "system:masters"), 0o600)
    routed.run("nodegraft", "remove", "--node", hidden.name, "--kubeconfig", kubeconfig)
    assert not cluster.find("node", hidden.name)
