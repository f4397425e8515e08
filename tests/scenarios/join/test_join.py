"""One command turns a bare machine into a node that does a node's work.

The tests of one provider share a machine, and the reboot comes last.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

import pytest
import yaml

from lab import addresses as at
from lab.host import ARCH, CLUSTER_VERSION
from lab.instance import Lab
from lab.machine import Machine
from lab.nodeconfig import Provider
from support.assertions import booted_machine
from support.driver import SAVED_CONFIG, fingerprint, init, init_command, invocations, pause_repair
from support.joined import PROVIDERS, JoinedNode, slots_used
from support.node import warnings_in
from support.runtimes import package_of, running_binary

SUMMARY_FIELDS = [
    *("name", "status", "os", "kernel", "architecture", "kubelet", "container_runtime"),
    *("cpu", "cpu_allocatable", "memory", "memory_allocatable", "region", "zone", "ready_after"),
    "self_test",
]
SYSCTLS = {
    "vm.overcommit_memory": "1",
    "kernel.panic": "10",
    "kernel.panic_on_oops": "1",
    "net.ipv4.ip_forward": "1",
}
REGION, ZONE = "topology.kubernetes.io/region", "topology.kubernetes.io/zone"


@dataclass(frozen=True)
class FirstJoin:
    node: JoinedNode
    provider: Provider
    stdout: str
    stderr: str


def sysctls(machine: Machine) -> dict[str, str]:
    return dict(zip(SYSCTLS, machine.run("sysctl", "-n", *SYSCTLS).stdout.split(), strict=True))


def table_of(output: str) -> dict[str, str]:
    return dict(re.split(r"  +", line, maxsplit=1) for line in output.splitlines())


@pytest.fixture(scope="module", params=PROVIDERS)
def first(lab: Lab, request: pytest.FixtureRequest) -> Iterator[FirstJoin]:
    with booted_machine(lab) as machine:
        assert machine.sh("command -v kubelet containerd runc || true") == ""
        machine.run("sysctl", "net.ipv4.ip_forward=0")
        assert not sysctls(machine).items() & SYSCTLS.items()
        config = lab.config(machine, request.param)
        result = machine.run(*init_command())
        node = JoinedNode(lab, machine, config, {"name": table_of(result.stdout)["Name"]})
        yield FirstJoin(node, request.param, result.stdout, result.stderr)


def test_a_second_init_changes_nothing(lab: Lab, first: FirstJoin) -> None:
    joined = first.node
    machine = joined.machine
    files = fingerprint(machine, state=True)
    units = invocations(machine)
    requests = machine.traffic.requests()
    assert all(units.values())

    assert init(machine, "--dry-run") == {"changes": []}
    again = init(machine)

    assert (again["name"], again["status"]) == (joined.name, "Ready")
    assert fingerprint(machine, state=True) == files
    assert invocations(machine) == units
    assert machine.traffic.requests() == requests
    if first.provider == "ssm":
        assert slots_used(lab, joined.config) == 1


def test_a_bare_machine_joins_and_runs_a_private_image(lab: Lab, first: FirstJoin) -> None:
    joined = first.node
    machine = joined.machine

    if joined.config.activation:
        assert [joined.name] == [each.id for each in lab.aws.instances(joined.config.activation.id)]
    else:
        assert joined.name == machine.name
    node = joined.node()
    assert {each["type"]: each["status"] for each in node["status"]["conditions"]}[
        "Ready"
    ] == "True"
    assert node["status"]["nodeInfo"]["kubeletVersion"].startswith(f"v{CLUSTER_VERSION}")
    assert node["spec"]["providerID"] == f"eks-hybrid:///{at.REGION}/{at.CLUSTER}/{joined.name}"
    assert joined.labels()["eks.amazonaws.com/compute-type"] == "hybrid"
    assert joined.labels()["eks.amazonaws.com/hybrid-credential-provider"] == first.provider

    pod = lab.cluster.run_pod(joined.name, "echo from the log", image=at.PRIVATE_IMAGE)
    lab.cluster.wait_until_serving(joined.name)
    assert lab.kubectl("exec", pod, "--", "hostname").stdout == f"{pod}\n"
    assert lab.kubectl("logs", pod).stdout == "from the log\n"
    assert int(lab.kubectl("exec", pod, "--", "sh", "-c", "ulimit -Sn").stdout) > 1024

    ctr = "ctr --namespace k8s.io"
    sandboxes = machine.sh(f"""{ctr} containers list 'labels."io.cri-containerd.kind"==sandbox'""")
    assert {line.split()[1] for line in sandboxes.splitlines()[1:]} == {at.PAUSE_IMAGE}
    pinned = machine.sh(f"""{ctr} images list -q 'labels."io.cri-containerd.pinned"==pinned'""")
    assert at.PAUSE_IMAGE in pinned.split()
    assert f"v{CLUSTER_VERSION}" in machine.sh("kubectl version --client")
    assert machine.traffic.metadata_packets() == 0


def test_the_summary_describes_the_node_in_every_format(lab: Lab, first: FirstJoin) -> None:
    machine = first.node.machine
    name = first.node.name
    status = lab.cluster.find("node", name)["status"]

    table = table_of(first.stdout)
    assert (table["Name"], table["Status"]) == (name, "Ready")
    assert table["Kubelet"] == status["nodeInfo"]["kubeletVersion"]
    assert "downloading kubelet" in first.stderr
    assert "downloading" not in first.stdout
    assert not re.search(r"^error|\x1b", first.stderr, re.MULTILINE), first.stderr
    assert warnings_in(first.stderr) == []

    for output_format, parse in (("json", json.loads), ("yaml", yaml.safe_load)):
        text = machine.run(*init_command("-o", output_format)).stdout
        assert text.startswith("{") == (output_format == "json")
        summary = parse(text)
        assert list(summary) == SUMMARY_FIELDS
        assert isinstance(summary.pop("ready_after"), float)
        assert {"name": "container", "result": "pass"}.items() < summary.pop("self_test")[0].items()
        assert summary == {
            "name": name,
            "status": "Ready",
            "os": status["nodeInfo"]["osImage"],
            "kernel": status["nodeInfo"]["kernelVersion"],
            "architecture": ARCH,
            "kubelet": status["nodeInfo"]["kubeletVersion"],
            "container_runtime": status["nodeInfo"]["containerRuntimeVersion"],
            "cpu": status["capacity"]["cpu"],
            "cpu_allocatable": status["allocatable"]["cpu"],
            "memory": status["capacity"]["memory"],
            "memory_allocatable": status["allocatable"]["memory"],
            "region": None,
            "zone": None,
        }


def test_containerd_is_upstreams_where_the_distributions_is_too_old(first: FirstJoin) -> None:
    machine = first.node.machine
    assert running_binary(machine) == "/usr/local/bin/containerd"
    assert package_of(machine, "/usr/local/bin/containerd") == ""
    assert machine.traffic.requests(f"{at.GITHUB_HOST}/*")
    assert machine.sh("systemctl is-enabled containerd") == "enabled"


def test_sysctls_and_modules_are_set(first: FirstJoin) -> None:
    machine = first.node.machine
    assert sysctls(machine) == SYSCTLS
    modules = machine.read("/etc/modules-load.d/containerd.conf").splitlines()
    assert {"overlay", "br_netfilter"} <= set(modules)


def test_a_rebooted_node_works_unaided(lab: Lab, first: FirstJoin) -> None:
    joined = first.node
    machine = joined.machine
    pause_repair(machine)
    machine.run("rm", joined.config.path)
    machine.reboot()
    assert sysctls(machine) == SYSCTLS

    # The Node's condition dates from before the reboot, and so proves nothing.
    lab.cluster.run_pod(joined.name, image=at.PRIVATE_IMAGE)
    lab.cluster.wait_until_ready("node", joined.name)
    states = machine.sh("systemctl is-active kubelet containerd nodegraft")
    assert states.split() == ["active"] * 3
    assert init(machine, "--dry-run", config=None) == {"changes": []}


def taints(joined: JoinedNode) -> set[tuple[str, str, str]]:
    """Without those that the control plane manages."""
    return {
        (each["key"], each.get("value", ""), each["effect"])
        for each in joined.node()["spec"].get("taints", [])
        if not each["key"].startswith("node.kubernetes.io/")
    }


@pytest.mark.preinstalled
def test_labels_and_taints_come_from_the_file_and_from_flags(lab: Lab, machine: Machine) -> None:
    extra = (
        "  node:\n"
        "    region: dc-1\n"
        "    zone: rack-a\n"
        "    labels: {release: 1.30, spot: no, rack: 007, tier: file}\n"
        "    taints: [dedicated=db:NoSchedule, {key: slow, effect: PreferNoSchedule}]\n"
    )
    config = lab.config(machine, "ssm", extra=extra)
    flags = ["--zone=1.10", "--label=tier=flag", "--label=tested=1.30", "--label=backup=no"]
    summary = init(machine, *flags, "--taint=gpu=yes:NoExecute")
    joined = JoinedNode(lab, machine, config, summary)

    assert (summary["region"], summary["zone"]) == ("dc-1", "1.10")
    wanted = {REGION: "dc-1", ZONE: "1.10", "release": "1.30", "spot": "no", "rack": "007"}
    wanted |= {"tier": "flag", "tested": "1.30", "backup": "no"}
    assert wanted.items() <= joined.labels().items()
    assert taints(joined) == {
        ("dedicated", "db", "NoSchedule"),
        ("slow", "", "PreferNoSchedule"),
        ("gpu", "yes", "NoExecute"),
    }

    assert machine.sh(f"stat -c '%a %U' {SAVED_CONFIG}") == "600 root"
    saved = yaml.load(machine.read(SAVED_CONFIG), yaml.BaseLoader)["spec"]["node"]
    assert (saved["zone"], saved["labels"]["tier"]) == ("1.10", "flag")

    machine.run("rm", config.path)
    before = fingerprint(machine, state=True), invocations(machine), joined.labels()
    again = machine.run(*init_command(config=None))
    assert warnings_in(again.stderr) == []
    assert (fingerprint(machine, state=True), invocations(machine), joined.labels()) == before
    assert slots_used(lab, config) == 1

    assert init(machine, "--region=dc-2", config=None)["region"] == "dc-2"
    assert (wanted | {REGION: "dc-2"}).items() <= joined.labels().items()
