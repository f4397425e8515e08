"""The self-test, on a node of the built-in pod network and on machines with a fault."""

import json
import signal
from collections.abc import Iterator
from typing import Any

import pytest

from lab import addresses as at
from lab.host import wait_for
from lab.instance import Lab
from lab.machine import Machine
from support.driver import init, init_command, refusal
from support.joined import spec
from support.node import ManagedNode, dropping, joined_for_module, words
from support.policies import namespace

NAME = "nodegraft-self-test"
LAB_SETTINGS = "/etc/containerd/config.d/10-lab.toml"
TRACES = f"""
ctr namespaces list --quiet | grep {NAME} || true
ctr --namespace k8s.io snapshots list | grep {NAME} || true
grep -rl {NAME} /run/nodegraft-ipam /var/lib/nodegraft-firewall /proc/self/mountinfo || true
find /run/containerd /var/lib/containerd /sys/fs/cgroup/ -maxdepth 3 -name '*self-test*'
ip -brief link show master graft-pods
pgrep -af '(namespace nodegraft-|clean-)self-[t]est' || true
"""


@pytest.fixture(scope="module")
def shared_node(lab: Lab) -> Iterator[ManagedNode]:
    with joined_for_module(lab, overlay=True) as node:
        node.wait("kube-proxy", lambda: debug(node.machine)["services"]["result"] == "pass")
        yield node


def debug(machine: Machine) -> dict[str, Any]:
    output = machine.run("nodegraft", "debug", "-o", "json", check=False).stdout
    return {check["name"]: check for check in json.loads(output)["checks"]}


def traces(machine: Machine) -> str:
    return machine.run("bash", stdin=TRACES).stdout


def test_it_passes_and_leaves_nothing(managed_node: ManagedNode) -> None:
    machine = managed_node.machine
    checks = {check["name"]: check for check in init(machine)["self_test"]}
    dns = checks.pop("cluster-dns")
    assert dns["result"] == "warn"
    assert f"--cluster-name {at.CLUSTER} --addon-name coredns" in dns["fix"]
    assert checks.pop("pod-cluster-dns")["result"] == "skip"
    assert {name: check["result"] for name, check in checks.items()} == dict.fromkeys(
        (
            *("container", "resolv-conf", "services", "api-addresses", "serving-certificate"),
            *("pod-network", "pod-services", "pod-default-dns"),
        ),
        "pass",
    )
    wait_for("no traces", lambda: not traces(machine))


@pytest.mark.parametrize(
    ("match", "check", "cause"),
    [
        (f'iifname "graft-pods" ip daddr {at.DNS}', "pod-default-dns", "let the call out"),
        (f'oifname "graft-pods" ip saddr {at.API}', "pod-network", "does not pass it on"),
    ],
    ids=["call", "answer"],
)
def test_a_packet_that_the_machine_drops_is_its_fault(
    managed_node: ManagedNode, match: str, check: str, cause: str
) -> None:
    with dropping(managed_node.machine, match):
        assert cause in refusal(managed_node.machine, "init")
        assert cause in words(managed_node.status()["problems"])
        managed_node.wait_for_condition("False", "NeedsAttention", cause)
        assert managed_node.metrics()["healthy"] == 0
    assert debug(managed_node.machine)[check]["result"] == "pass"


@pytest.mark.full
def test_the_daemon_finds_a_later_break_and_its_end(managed_node: ManagedNode) -> None:
    rule = f"FORWARD -i graft-pods -d {at.DNS} -p udp -j DROP"
    managed_node.wait_for_condition("True", "Healthy")
    managed_node.machine.sh(f"iptables -w -I {rule}")
    try:
        managed_node.wait_for_condition("False", "NeedsAttention", "name server")
        status = managed_node.machine.run("nodegraft", "status", check=False)
        assert (status.returncode, "name server" in status.stdout) == (1, True), status.stdout
        managed_node.wait("the metric", lambda: managed_node.metrics()["healthy"] == 0)
    finally:
        managed_node.machine.sh(f"iptables -w -D {rule}")
    managed_node.wait_for_condition("True", "Healthy")


@pytest.mark.full
def test_a_denial_elsewhere_or_a_closed_network_is_no_fault(managed_node: ManagedNode) -> None:
    machine, router = managed_node.machine, managed_node.machine.link.site.router
    # A pod's packets have one hop more behind them than the machine's.
    rules = f"ip daddr {at.DNS} ip ttl 62 drop; ip daddr {{ {at.API}, {at.AWS} }} ip ttl 62 drop;"
    table = f"table ip closed {{ chain c {{ type filter hook forward priority -5; {rules} }}\n}}"
    router.run("nft", "-f", "-", stdin=table)
    try:
        results = {check["name"]: check["result"] for check in init(machine)["self_test"]}
    finally:
        router.run("nft", "delete", "table", "ip", "closed")
    assert (results["pod-network"], results["pod-default-dns"]) == ("warn", "warn")
    with dropping(machine, f"ip daddr {at.DNS} udp dport 53"):
        assert debug(machine)["pod-default-dns"]["result"] == "skip"
    assert debug(machine)["pod-default-dns"]["result"] == "pass"


def test_no_policy_applies_to_it(lab: Lab, managed_node: ManagedNode) -> None:
    machine = managed_node.machine
    with namespace(lab, "shop") as shop, shop.policy("none", policyTypes=["Ingress", "Egress"]):
        managed_node.wait_until("nft list table ip nodegraft-policy | grep -q unknown-pods")
        checks = debug(machine)
    assert {checks[name]["result"] for name in ("pod-network", "pod-services")} == {"pass"}


def test_a_kill_leaves_nothing(managed_node: ManagedNode) -> None:
    machine = managed_node.machine
    reservations = machine.root / "run/nodegraft-ipam/nodegraft"
    bundle = machine.root / "run/containerd/io.containerd.runtime.v2.task" / NAME / NAME

    def has_address() -> bool:
        return any(reservations.glob("*.254"))

    for is_under_way in (bundle.exists, has_address):
        with machine.spawn("nodegraft", "debug") as process:
            while process.poll() is None and not is_under_way():
                pass
            assert process.poll() is None
            machine.run("pkill", "-KILL", "--full", "--exact", "nodegraft debug", check=False)
            process.send_signal(signal.SIGKILL)
        managed_node.wait("no traces", lambda: not traces(machine))


@pytest.mark.preinstalled
def test_a_machine_that_cannot_start_a_container_fails_init(lab: Lab, machine: Machine) -> None:
    settings = machine.read(LAB_SETTINGS)
    machine.run("rm", LAB_SETTINGS)
    lab.config(machine, "iam-ra")
    message = refusal(machine, *init_command()[1:])
    assert "cannot start a container" in message
    assert "restrict_oom_score_adj" in message
    assert machine.run("nodegraft", "status", check=False).returncode == 1

    machine.write(LAB_SETTINGS, settings)
    results = {check["name"]: check["result"] for check in init(machine)["self_test"]}
    assert (results["container"], results["pod-network"]) == ("pass", "skip")


@pytest.mark.full
@pytest.mark.preinstalled
def test_a_missing_kube_proxy_is_named_with_its_command(lab: Lab, machine: Machine) -> None:
    label = "lab.test/no-kube-proxy"
    term = {"matchExpressions": [{"key": label, "operator": "DoesNotExist"}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}

    def set_affinity(affinity: object) -> None:
        patch = json.dumps({"spec": {"template": {"spec": {"affinity": affinity}}}})
        lab.kubectl(
            "-n=kube-system", "patch", "daemonset", "kube-proxy", "--type=merge", "-p", patch
        )

    lab.config(machine, "iam-ra", extra=spec(node={"labels": {label: "true"}}))
    set_affinity({"nodeAffinity": required})
    try:
        assert "--addon-name kube-proxy" in machine.run(*init_command()).stderr
    finally:
        set_affinity(None)


def test_a_name_server_on_loopback_is_refused(lab: Lab, unjoined: Machine) -> None:
    unjoined.write("/root/resolv.conf", "nameserver 127.0.0.1\n")
    lab.config(unjoined, "ssm", extra=spec(kubelet={"config": {"resolvConf": "/root/resolv.conf"}}))
    assert "the pod itself" in refusal(unjoined, *init_command()[1:])
