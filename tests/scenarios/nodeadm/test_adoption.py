"""A node that nodeadm joined passes to nodegraft, and its workloads do not notice."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

from fake_aws.control import Credentials
from lab import addresses as at
from lab.host import wait_for
from lab.instance import Lab
from lab.machine import Machine
from lab.nodeconfig import CERTIFICATE_PATH, KEY_PATH, Provider
from support import nodeadm, ssmagent
from support.assertions import (
    assert_unchanged,
    booted_machine,
    diagnosis_of,
    fix_of,
    harmless_refusal,
)
from support.aws_tools import AUTHENTICATOR, SIGNING_HELPER, SSM_AGENT, needs
from support.credential_clients import (
    CREDENTIALS_FILE,
    CREDENTIALS_FILE_ON,
    api_user,
    caller_arn,
    wait_for_lease_renewal,
)
from support.driver import SAVED_CONFIG, init, init_command, refusal
from support.joined import JoinedNode, slots_used, spec
from support.node import report_of
from support.preexisting import DOCKERS_CONTAINERD
from support.uninstall import SKIP_CHECKS, processes, state, uninstall
from support.upgrade import NEW, NEW_LINE, OLD, kubelet_of, upgrade

pytestmark = needs(*nodeadm.BINARIES)

LOG_LINE = "max_container_log_line_size = 32768"
SETTINGS = spec(
    kubelet={"config": {"maxPods": 42}, "flags": ["--node-labels=example.com/rack=a"]},
    containerd={"config": f'[plugins."io.containerd.grpc.v1.cri"]\n{LOG_LINE}\n'},
)
EXTRA: dict[Provider, str] = {"ssm": SETTINGS, "iam-ra": CREDENTIALS_FILE_ON + SETTINGS}

DROP_IN = "/etc/containerd/config.d/00-nodeadm.toml"
HELPER_UNIT_FILE = f"/etc/systemd/system/{nodeadm.HELPER_UNIT}.service"
SUPERSEDED = (nodeadm.TRACKER, DROP_IN, HELPER_UNIT_FILE)
INSTALLED_BY_NODEADM = (
    "/usr/bin/kubelet",
    "/usr/local/bin/kubectl",
    f"/usr/local/bin/{AUTHENTICATOR}",
    f"/usr/local/bin/{SIGNING_HELPER}",
    "/opt/cni/bin/bridge",
    "/opt/nodeadm",
    "/etc/eks",
    "/etc/kubernetes/kubelet",
    "/etc/kubernetes/pki/ca.crt",
    "/etc/systemd/system/kubelet.service",
    "/var/lib/kubelet/kubeconfig",
    CREDENTIALS_FILE,
    nodeadm.SSM_INSTALLER,
    *SUPERSEDED,
)


@dataclass(frozen=True)
class Workloads:
    node_uid: str
    processes: set[str]
    """containerd's tasks: each container's ID, PID and state."""
    containers: dict[str, tuple[str, int]]
    """By pod, the container's ID and its count of restarts, as the cluster knows them."""


@dataclass(frozen=True)
class Adopted:
    node: JoinedNode
    before: Workloads
    summary: dict[str, object]


def workloads(node: JoinedNode) -> Workloads:
    here = f"--field-selector=spec.nodeName={node.name}"
    containers = {
        pod["metadata"]["name"]: (each.get("containerID", ""), each["restartCount"])
        for pod in node.lab.cluster.find("pods", "--all-namespaces", here)["items"]
        for each in pod["status"].get("containerStatuses", [])
    }
    tasks = node.machine.sh("ctr --namespace=k8s.io tasks list").splitlines()[1:]
    return Workloads(node.node()["metadata"]["uid"], set(tasks), containers)


def start_workloads(node: JoinedNode) -> Workloads:
    """A pod of the test's, beside kube-proxy."""
    node.run_pod()

    def running() -> Workloads | None:
        found = workloads(node)
        ids = [container for container, _ in found.containers.values() if container]
        return found if (len(ids), len(found.processes)) == (2, 4) else None

    return wait_for("two pods to run", running)


def present(machine: Machine, paths: tuple[str, ...]) -> list[str]:
    return [path for path in paths if machine.exists(path)]


def wait_until_healthy(node: JoinedNode) -> None:
    wait_for_lease_renewal(node.lab, node.name)
    wait_for("a healthy status", lambda: report_of(node.machine, "status")["healthy"], 120)


@contextmanager
def joined_by_nodeadm(lab: Lab, provider: Provider) -> Iterator[JoinedNode]:
    """One minor version behind. With SSM containerd is the owner's, and otherwise nodeadm's."""
    with booted_machine(lab) as machine:
        if provider == "ssm":
            machine.sh(DOCKERS_CONTAINERD)
        yield nodeadm.join(lab, machine, provider, OLD, EXTRA[provider])


@pytest.fixture(scope="module", params=EXTRA)
def adopted(lab: Lab, request: pytest.FixtureRequest) -> Iterator[Adopted]:
    """The last test that takes it uninstalls it."""
    with joined_by_nodeadm(lab, request.param) as node:
        assert present(node.machine, SUPERSEDED) == list(
            SUPERSEDED[:2] if node.config.activation else SUPERSEDED
        )
        before = start_workloads(node)
        adoption = node.machine.run(*init_command("-o", "json", config=nodeadm.SOURCE))
        assert "overriding these containerd settings" not in adoption.stderr
        yield Adopted(node, before, json.loads(adoption.stdout))


def test_the_node_and_its_containers_stay(lab: Lab, adopted: Adopted) -> None:
    node = adopted.node
    assert (adopted.summary["name"], adopted.summary["status"]) == (node.name, "Ready")
    wait_until_healthy(node)
    assert workloads(node) == adopted.before
    assert kubelet_of(lab, node.name) == OLD


def test_the_identity_stays(lab: Lab, adopted: Adopted) -> None:
    node = adopted.node
    machine = adopted.node.machine
    assert api_user(machine) == f"system:node:{node.name}"
    if node.config.activation:
        assert slots_used(lab, node.config) == 1
        assert ssmagent.registered_as(machine) == node.name
        assert ssmagent.unit_state(machine) == ("enabled", "active")
    else:
        script = f"sed -n 's/^aws_[a-z_]* *= *//p' {CREDENTIALS_FILE}"
        assert caller_arn(machine, Credentials(*machine.sh(script).split())).endswith(node.name)


def test_the_settings_stay_and_nodeadms_own_parts_go(adopted: Adopted) -> None:
    node = adopted.node
    machine = adopted.node.machine
    assert present(machine, SUPERSEDED) == []
    assert machine.sh(f"systemctl list-units --all --no-legend '{nodeadm.HELPER_UNIT}*'") == ""
    assert machine.sh(f"find /etc/systemd -name {nodeadm.HELPER_UNIT}.service") == ""
    assert SIGNING_HELPER not in machine.sh("ps -eww -o args")
    assert LOG_LINE in machine.sh("containerd config dump")
    assert node.kubelet_settings()["maxPods"] == 42
    assert node.labels()["example.com/rack"] == "a"
    assert init(machine, "--dry-run") == {"changes": []}


def test_new_pods_start_before_and_after_a_reboot(lab: Lab, adopted: Adopted) -> None:
    node = adopted.node
    lab.cluster.run_pod(node.name, image=at.PRIVATE_IMAGE)
    node.machine.reboot()
    wait_until_healthy(node)
    node.run_pod()
    assert workloads(node).node_uid == adopted.before.node_uid
    assert node.machine.traffic.metadata_packets() == 0


def test_uninstall_removes_what_nodeadm_installed(lab: Lab, adopted: Adopted) -> None:
    node = adopted.node
    machine = adopted.node.machine
    uninstall(machine, SKIP_CHECKS)
    assert present(machine, INSTALLED_BY_NODEADM) == []
    if node.config.activation:
        assert not lab.aws.instance(node.name).registered
        assert not machine.exists(ssmagent.REGISTRATION)
        assert not ssmagent.holds_a_key(machine)
        assert SSM_AGENT[:15] not in processes(machine)
        assert machine.sh("systemctl is-active containerd") == "active"
    else:
        assert present(machine, (CERTIFICATE_PATH, KEY_PATH)) == [CERTIFICATE_PATH, KEY_PATH]
        assert "containerd" not in processes(machine)


@pytest.fixture(scope="module")
def unadopted(lab: Lab) -> Iterator[JoinedNode]:
    """The last test that takes it adopts it."""
    with joined_by_nodeadm(lab, "iam-ra") as node:
        yield node


def assert_still_nodeadms(node: JoinedNode) -> None:
    assert present(node.machine, (*SUPERSEDED, SAVED_CONFIG)) == list(SUPERSEDED)
    assert node.machine.sh(f"systemctl is-active {nodeadm.HELPER_UNIT}") == "active"


def test_uninstall_asks_for_an_init_first(unadopted: JoinedNode) -> None:
    with assert_unchanged(unadopted.machine):
        message = refusal(unadopted.machine, "uninstall", SKIP_CHECKS)
    assert "nodeadm" in diagnosis_of(message)
    assert "init" in fix_of(message)
    assert_still_nodeadms(unadopted)


def test_another_name_is_refused(lab: Lab, unadopted: JoinedNode) -> None:
    machine = unadopted.machine
    certificate = lab.aws.issue_certificate(lab.account.arns.trust_anchor, "another")
    machine.write("/root/another.pem", certificate.certificate_pem)
    machine.write("/root/another.key", certificate.key_pem, 0o600)
    identity = (
        "nodeName: another\n"
        "      certificatePath: /root/another.pem\n"
        "      privateKeyPath: /root/another.key"
    )
    text = unadopted.config.text.replace(f"nodeName: {unadopted.name}", identity)
    machine.write("/root/another.yaml", text, 0o600)
    assert unadopted.name in diagnosis_of(harmless_refusal(machine, source="/root/another.yaml"))
    assert_still_nodeadms(unadopted)


def test_another_cluster_is_refused(lab: Lab, unadopted: JoinedNode) -> None:
    machine = unadopted.machine
    other = "elsewhere"
    lab.aws.put_cluster(
        other,
        endpoint=at.API_ENDPOINT,
        ca_pem=lab.cluster.ca.certificate.read_text(),
        version=NEW_LINE,
        service_cidr=str(at.SERVICES),
        remote_node_cidrs=[str(at.NODES)],
    )
    lab.aws.add_access_entry(other, lab.account.arns.role)
    text = unadopted.config.text.replace(f"name: {at.CLUSTER}\n", f"name: {other}\n")
    machine.write("/root/elsewhere.yaml", text, 0o600)
    message = harmless_refusal(machine, source="/root/elsewhere.yaml")
    assert f"/{at.CLUSTER}/" in diagnosis_of(message)
    assert "--new-identity" in fix_of(message)
    assert_still_nodeadms(unadopted)


def test_a_dry_run_lists_what_would_go(unadopted: JoinedNode) -> None:
    with assert_unchanged(unadopted.machine):
        plan = json.dumps(init(unadopted.machine, "--dry-run"))
    assert nodeadm.HELPER_UNIT in plan
    assert_still_nodeadms(unadopted)


def test_an_upgrade_adopts_first(lab: Lab, unadopted: JoinedNode) -> None:
    machine = unadopted.machine
    uid = unadopted.node()["metadata"]["uid"]
    row = upgrade(machine, NEW_LINE, "-c", nodeadm.SOURCE)
    assert (row["name"], row["result"]) == (unadopted.name, "upgraded")
    assert (kubelet_of(lab, unadopted.name), state(machine)) == (NEW, "joined")
    assert unadopted.node()["metadata"]["uid"] == uid
    assert present(machine, SUPERSEDED) == []
    wait_until_healthy(unadopted)
    unadopted.run_pod()


def test_a_half_adopted_node_keeps_its_guards_and_leaves_whole(lab: Lab, machine: Machine) -> None:
    extra = CREDENTIALS_FILE_ON + spec(kubelet={"flags": ["--root-dir=/var/kubelet"]})
    node = nodeadm.join(lab, machine, "iam-ra", extra=extra)
    node.run_pod()
    machine.run(*init_command("--skip", "run"))
    with_overlay = node.config.text + spec(overlay={"hub": lab.hub.endpoint})
    machine.write("/root/overlay.yaml", with_overlay, 0o600)
    assert "overlay" in diagnosis_of(harmless_refusal(machine, source="/root/overlay.yaml"))

    uninstall(machine, SKIP_CHECKS)
    assert SIGNING_HELPER not in machine.sh("ps -eww -o args")
    assert present(machine, SUPERSEDED) == []
