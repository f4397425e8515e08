"""Each check of `debug` passes on a good node, and fails with its fix when it should."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import pytest

from lab import addresses as at
from lab.host import CLUSTER_VERSION
from lab.instance import Lab
from lab.machine import Machine
from lab.nodeconfig import CERTIFICATE_PATH, KEY_PATH, Provider
from lab.traffic import NameFault
from support.assertions import remote_node_network
from support.driver import STATE_DIRECTORY, fingerprint, pause_repair
from support.joined import slots_used
from support.node import DAY, KUBECTL, ManagedNode, joined_for_module, outage
from support.overlay_cluster import INTERFACE

CHECKS = (
    *("swap", "limits", "proxy", "dns", "endpoints", "clock", "ntp", "certificate", "identity"),
    *("access-entry", "api-addresses", "version-skew", "node-ip", "mtu", "node", "registries"),
    *("serving-certificate", "overlay", "network-policy", "drift", "preflight"),
    *("credentials", "firewall", "node-class", "gpus", "upgrade", "daemon", "repair"),
    *("autonomy", "pod-holding", "zone"),
    *("container", "resolv-conf", "services", "cluster-dns"),
    *("pod-network", "pod-services", "pod-cluster-dns", "pod-default-dns"),
)
UP_TO_THE_HOST = {"limits", "ntp"}
NOT_CONFIGURED = {"registries", "autonomy", "pod-holding", "zone"}
STS = f"sts.{at.REGION}.amazonaws.com"
SERVING_CERTIFICATE = "/var/lib/kubelet/pki/kubelet-server-current.pem"


@pytest.fixture(scope="module")
def shared_node(lab: Lab) -> Iterator[ManagedNode]:
    with joined_for_module(lab, overlay=True) as node:
        lab.cluster.wait_until_serving(node.name)
        node.wait("kube-proxy", lambda: debug(node.machine)["services"]["result"] == "pass")
        yield node


def debug(machine: Machine, *flags: str, env: Mapping[str, str] | None = None) -> dict[str, Any]:
    result = machine.run("nodegraft", "debug", "-o", "json", *flags, check=False, env=env)
    assert result.stdout, result.stderr
    checks = {each["name"]: each for each in json.loads(result.stdout)["checks"]}
    assert checks.keys() == set(CHECKS)
    assert result.returncode == (1 if having(checks, "fail") else 0)
    for name in having(checks, "fail", "warn"):
        assert checks[name]["detail"], name
        assert checks[name]["fix"], name
    return checks


def having(checks: dict[str, Any], *results: str) -> set[str]:
    return {name for name, check in checks.items() if check["result"] in results}


def expect(check: Any, result: str, detail: str, fix: str) -> None:
    assert check["result"] == result, check
    assert detail in check["detail"], check
    assert fix in check["fix"], check


def test_a_good_node_passes_and_is_left_as_it_was(managed_node: ManagedNode) -> None:
    machine = managed_node.machine
    files = fingerprint(machine, state=True)
    checks = debug(machine)
    assert having(checks, "fail", "warn") - UP_TO_THE_HOST == {"cluster-dns"}, checks
    assert having(checks, "skip") <= {
        "preflight",
        "proxy",
        "gpus",
        "pod-cluster-dns",
        *UP_TO_THE_HOST,
        *NOT_CONFIGURED,
    }
    table = machine.sh("nodegraft debug --no-color")
    assert [name for name in CHECKS if name not in table] == []
    assert "\x1b" not in table
    assert fingerprint(machine, state=True) == files


@pytest.mark.parametrize("provider", ["ssm", "iam-ra"])
def test_before_a_join_it_registers_nothing(
    lab: Lab, unjoined: Machine, provider: Provider
) -> None:
    config = lab.config(unjoined, provider)
    files = fingerprint(unjoined, state=True)
    checks = debug(unjoined, "-c", config.path)
    assert having(checks, "fail") == set(), checks
    assert having(checks, "pass") >= {"preflight", "swap", "dns", "endpoints", "clock"}
    assert having(checks, "skip") >= {"node", "serving-certificate", "overlay"}
    assert fingerprint(unjoined, state=True) == files
    if provider == "ssm":
        assert slots_used(lab, config) == 0
    else:
        assert having(checks, "pass") >= {"identity", "access-entry", "node-ip"}


@pytest.mark.parametrize(
    ("how", "failing", "symptom"),
    [("nxdomain", "dns", "DNS"), ("untrusted", "endpoints", "TLS")],
)
def test_a_name_or_an_endpoint(
    managed_node: ManagedNode, how: NameFault, failing: str, symptom: str
) -> None:
    with managed_node.machine.traffic.break_name(STS, how):
        checks = debug(managed_node.machine)
    expect(checks[failing], "fail", STS, "")
    assert symptom in checks[failing]["detail"] + checks[failing]["fix"]
    assert (checks["dns"]["result"] == "fail") == (how == "nxdomain")
    assert [checks[each]["result"] for each in ("identity", "mtu", "node", "drift")] == [
        *("fail", "skip", "pass", "pass")
    ]


def test_a_skewed_clock(lab: Lab, managed_node: ManagedNode) -> None:
    lab.aws.set_clock_skew(managed_node.machine.source_address, 20 * 60)
    try:
        expect(debug(managed_node.machine)["clock"], "fail", "behind", "NTP")
    finally:
        lab.aws.set_clock_skew(managed_node.machine.source_address, 0)


@pytest.mark.full
def test_a_certificate_near_its_end_and_past_it(lab: Lab, managed_node: ManagedNode) -> None:
    machine = managed_node.machine
    anchor = lab.account.arns.trust_anchor
    good = {path: machine.read(path) for path in (KEY_PATH, CERTIFICATE_PATH)}
    try:
        for days, result in ((10, "warn"), (-1, "fail")):
            certificate = lab.aws.issue_certificate(
                anchor, machine.name, valid_from=-9 * DAY, valid_until=days * DAY
            )
            machine.write(KEY_PATH, certificate.key_pem, 0o600)
            machine.write(CERTIFICATE_PATH, certificate.certificate_pem)
            expect(debug(machine)["certificate"], result, "expire", "certificate")
    finally:
        for path, text in good.items():
            machine.write(path, text, 0o600)


def test_a_revoked_certificate_while_its_credentials_last(
    lab: Lab, managed_node: ManagedNode
) -> None:
    machine = managed_node.machine
    good = {path: machine.read(path) for path in (KEY_PATH, CERTIFICATE_PATH)}
    revoked = lab.aws.issue_certificate(lab.account.arns.trust_anchor, machine.name)
    lab.aws.revoke_certificate(revoked.serial)
    try:
        machine.write(KEY_PATH, revoked.key_pem, 0o600)
        machine.write(CERTIFICATE_PATH, revoked.certificate_pem)
        expect(debug(machine)["identity"], "fail", "revoked", "new certificate")
    finally:
        for path, text in good.items():
            machine.write(path, text, 0o600)


def test_a_lost_access_entry(lab: Lab, managed_node: ManagedNode) -> None:
    role = lab.account.arns.role
    lab.aws.remove_access_entry(at.CLUSTER, role)
    try:
        checks = debug(managed_node.machine)
    finally:
        lab.aws.add_access_entry(at.CLUSTER, role)
    expect(checks["access-entry"], "fail", "access entry", f"--principal-arn {role}")
    assert checks["identity"]["result"] == "pass"


def test_a_firewall_before_the_api_servers_address(managed_node: ManagedNode) -> None:
    rule = f"OUTPUT -d {at.API} -p tcp --syn -j REJECT --reject-with tcp-reset"
    managed_node.machine.sh(f"iptables -w -I {rule}")
    try:
        expect(debug(managed_node.machine)["access-entry"], "fail", "refused", "")
    finally:
        managed_node.machine.sh(f"iptables -w -D {rule}")


def test_an_address_behind_the_kubernetes_service(lab: Lab, managed_node: ManagedNode) -> None:
    addresses = [{"ip": at.API}, {"ip": at.REFUSING}]
    subsets = [{"addresses": addresses, "ports": [{"name": "https", "port": 443}]}]

    def check_with_it() -> Any:
        """The API server takes the address out again every ten seconds."""
        lab.kubectl("patch", "endpoints", "kubernetes", "-p", json.dumps({"subsets": subsets}))
        check = debug(managed_node.machine)["api-addresses"]
        return check if check["result"] != "pass" else None

    expect(managed_node.wait("a failure", check_with_it), "fail", at.REFUSING, "")


@pytest.mark.full
def test_a_cluster_that_no_longer_suits_the_node(lab: Lab, managed_node: ManagedNode) -> None:
    with remote_node_network(lab, "192.168.77.0/24"):
        checks = debug(managed_node.machine)
    expect(checks["node-ip"], "fail", "192.168.77.0/24", "--remote-network-config")


@pytest.mark.full
def test_a_kubelet_that_is_newer_than_the_cluster(lab: Lab, machine: Machine) -> None:
    """The lab has no such kubelet, so the record of the installed one is edited."""
    config = lab.config(machine, "iam-ra")
    machine.run("nodegraft", "install", "1.34")
    machine.sh(f"""sed -i 's/"{CLUSTER_VERSION}"/"1.40.0"/' {STATE_DIRECTORY}/ledger*.json""")
    expect(debug(machine, "-c", config.path)["version-skew"], "fail", "1.40", "")


def test_faults_of_the_machine_itself(lab: Lab, managed_node: ManagedNode) -> None:
    machine = managed_node.machine
    pause_repair(machine)
    swaps = machine.read("/proc/swaps")
    mtu = machine.sh(f"cat /sys/class/net/{INTERFACE}/mtu")
    machine.sh(f"rm {KUBECTL}; mv {SERVING_CERTIFICATE} /root/serving")
    machine.sh(r"printf '/swap.img\tfile\t1024\t0\t-2\n' >> /proc/swaps")
    machine.sh(f"ip link set {INTERFACE} mtu 4000")
    try:
        checks = debug(machine)
    finally:
        machine.sh(f"ip link set {INTERFACE} mtu {mtu}")
        machine.run("tee", "/proc/swaps", stdin=swaps)
        machine.sh(f"mv /root/serving {SERVING_CERTIFICATE}")
    expect(checks["drift"], "fail", KUBECTL, "nodegraft repair")
    expect(checks["swap"], "fail", "/swap.img", "")
    expect(checks["mtu"], "fail", "4000", "ip link set")
    expect(checks["serving-certificate"], "fail", SERVING_CERTIFICATE, "kubectl get csr")

    lab.kubectl("delete", "node", managed_node.name)
    expect(debug(machine)["node"], "fail", "has no Node", "nodegraft repair")


@pytest.mark.full
def test_a_low_limit(managed_node: ManagedNode) -> None:
    said = managed_node.machine.run("prlimit", "--nofile=512", "nodegraft", "debug", check=False)
    assert said.returncode == 1
    assert re.search(r"fail +limits +the limit nofile is low", said.stdout), said.stdout


@pytest.mark.full
def test_a_proxy_that_the_units_do_not_use(managed_node: ManagedNode) -> None:
    proxy = {"HTTPS_PROXY": "http://127.0.0.1:3128", "NO_PROXY": "*"}
    check = debug(managed_node.machine, env=proxy)["proxy"]
    expect(check, "fail", "containerd.service, kubelet.service", "spec.proxy")


@pytest.mark.full
def test_a_hub_that_is_away(lab: Lab, managed_node: ManagedNode) -> None:
    with outage(lab, "hub"):
        managed_node.wait_until("! nodegraft overlay status -o json | grep -q 'connected.: *true'")
        expect(debug(managed_node.machine)["overlay"], "fail", lab.hub.host, "")
