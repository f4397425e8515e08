"""nodegraft, called as nodeadm, does what nodeadm does, but for the differences listed here.

Each table gives nodeadm's value and then nodegraft's. docs/migration.md gives the reasons.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack

import pytest

from lab.fleet import Fleet
from lab.host import wait_for
from lab.instance import Lab
from lab.machine import Machine
from lab.nodeconfig import Provider
from support import nodeadm
from support.aws_tools import needs
from support.joined import JoinedNode, spec
from support.nodeadm_parity import (
    ABSENT,
    containerd_settings,
    differences,
    facts,
    joined_pair,
    kubelet_flags,
    machine_pair,
    node_object,
)

pytestmark = needs(*nodeadm.BINARIES)

type Table = dict[str, tuple[object, object]]
type NodePair = tuple[JoinedNode, JoinedNode]

KUBELET_SETTINGS: Table = {}
KUBELET_FLAGS: Table = {}
CONTAINERD_SETTINGS: Table = {"imports": (["/etc/containerd/config.d/*.toml"], [])}
CONTAINERD_WHEN_TUNED: Table = {
    "plugins.io.containerd.cri.v1.images.registry.config_path": (
        "/etc/containerd/certs.d:/etc/docker/certs.d",
        "/etc/containerd/certs.d",
    )
}
NODE: Table = {"status.conditions.NodegraftHealthy": (ABSENT, "True")}
EXIT_CODES_WHEN_BARE: Table = {
    "config check -c node.yaml": (1, 0),
    "config check -c file://roles-anywhere.yaml": (1, 0),
    "install 1.34 --credential-provider=other": (1, 2),
    "install 1.34 -p iam-ra --containerd-source=other": (1, 2),
    "init": (2, 1),
    "init -c file://no-region.yaml": (0, 1),
    "debug": (2, 1),
    "sync-artifacts 1.34": (1, 2),
    "upgrade 1.34 -c file://node.yaml": (0, 1),
}
EXIT_CODES_WHEN_JOINED: Table = {}

CONTAINERD_CONFIG = """\
[plugins."io.containerd.grpc.v1.cri"]
max_container_log_line_size = 32768
[plugins."io.containerd.grpc.v1.cri".containerd]
discard_unpacked_layers = false
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.other]
runtime_type = "io.containerd.runc.v2"
"""
TUNED = spec(
    kubelet={
        "config": {
            "maxPods": 42,
            "shutdownGracePeriod": "30s",
            "clusterDNS": ["172.20.0.53"],
            "evictionHard": {"memory.available": "200Mi"},
            "kubeReserved": {"cpu": "150m"},
            "featureGates": {"KubeletPSI": False},
            "serializeImagePulls": True,
        },
        "flags": [
            "--node-labels=example.com/rack=a,example.com/row=7",
            "--register-with-taints=example.com/twin=yes:NoSchedule",
            "--image-gc-high-threshold=90",
            "--v=3",
        ],
    },
    containerd={"config": CONTAINERD_CONFIG},
)
CASES: dict[str, tuple[Provider, str]] = {"plain": ("ssm", ""), "tuned": ("iam-ra", TUNED)}

MISTAKES = {
    "unknown-field": ("  cluster:\n", "  clutser: {}\n  cluster:\n"),
    "no-region": ("    region: us-west-2\n", ""),
    "no-cluster-name": ("    name: lab\n", ""),
    "two-providers": ("  hybrid:\n", "  hybrid:\n    iamRolesAnywhere: {nodeName: one}\n"),
    "bad-activation-id": ("activationId: ", "activationId: x"),
    "hostname-override": (
        "  hybrid:\n",
        "  kubelet: {flags: [--hostname-override=x]}\n  hybrid:\n",
    ),
    "not-yaml": ("spec:\n", "spec: [\n"),
}
"""What to replace in a good configuration for SSM, by the name of the file that results."""

ON_BARE = (
    "",
    "--help",
    "--version",
    "init --help",
    "frobnicate",
    "--frobnicate",
    "config",
    "config check",
    "config check -c file://node.yaml",
    "config check --config-source=file:///root/node.yaml --development",
    "config check -c node.yaml",
    "config check -c file://roles-anywhere.yaml",
    "config check -c file://missing.yaml",
    "config check -c ftp://node.yaml",
    *(f"config check -c file://{name}.yaml" for name in MISTAKES),
    "install",
    "install 1.34 --credential-provider=other",
    "install 1.34 -p iam-ra --containerd-source=other",
    "install 1.34 -p iam-ra --timeout=soon",
    "install 1.34 -p iam-ra --private-mode",
    "install 1.34 -p iam-ra --region=nowhere-1",
    "install 1.12 -p iam-ra",
    "install latest -p iam-ra",
    "init",
    "init --frobnicate",
    "init -c file://no-region.yaml",
    "upgrade",
    "upgrade 1.34 -c file://node.yaml",
    "uninstall",
    "uninstall --force --skip=node-validation,pod-validation",
    "debug",
    "sync-artifacts 1.34",
)
ON_JOINED = (
    "init -c file://missing.yaml",
    "init -c file://broken.yaml",
    "upgrade 1.12 -c file://node.yaml",
    "init -c file://node.yaml --skip=cni-validation,node-ip-validation",
)


@pytest.fixture(scope="module", params=CASES)
def pair(lab: Lab, request: pytest.FixtureRequest) -> Iterator[NodePair]:
    with ExitStack() as cleanup:
        yield joined_pair(Fleet(lab, cleanup), *CASES[request.param])


def compare(pair: NodePair, view: Callable[[JoinedNode], object]) -> Table:
    theirs, ours = (facts(node, view(node)) for node in pair)
    assert theirs
    return differences(theirs, ours)


def exit_codes(machines: tuple[Machine, ...], lines: tuple[str, ...]) -> Table:
    theirs, ours = (
        {line: nodeadm.run(machine, *line.split(), check=False).returncode for line in lines}
        for machine in machines
    )
    return differences(theirs, ours)


def test_what_is_compared_shows_the_configuration(pair: NodePair) -> None:
    theirs = pair[0]
    shown = (
        theirs.kubelet_settings()["maxPods"] == 42,
        kubelet_flags(theirs).get("--v") == "3",
        32768 in facts(theirs, containerd_settings(theirs)).values(),
        "example.com/rack" in node_object(theirs)["metadata"]["labels"],
    )
    assert shown == (TUNED in theirs.config.text,) * 4


def test_kubelets_settings(pair: NodePair) -> None:
    assert compare(pair, JoinedNode.kubelet_settings) == KUBELET_SETTINGS


def test_kubelets_flags(pair: NodePair) -> None:
    assert compare(pair, kubelet_flags) == KUBELET_FLAGS


def test_containerds_settings(pair: NodePair) -> None:
    more = CONTAINERD_WHEN_TUNED if TUNED in pair[0].config.text else {}
    assert compare(pair, containerd_settings) == CONTAINERD_SETTINGS | more


def test_the_nodes(pair: NodePair) -> None:
    for node in pair:
        node.run_pod()
    wait_for("the daemon's report", lambda: "NodegraftHealthy" in str(pair[1].node()))
    ours = pair[1]
    said = {
        "hostname": ours.machine.name,
        "lan-address": ours.machine.address,
        "agent-version": ours.machine.sh("nodegraft --version").split()[1],
    }
    metadata = {
        "labels.nodegraft.io/hostname": ours.machine.name,
        "annotations": {f"nodegraft.io/{key}": value for key, value in said.items()},
    }
    added = differences({}, facts(ours, {"metadata": metadata}))
    assert compare(pair, node_object) == NODE | added


def test_exit_codes_on_a_joined_node(pair: NodePair) -> None:
    for node in pair:
        node.machine.write("/root/broken.yaml", node.config.text + "  clutser: {}\n", 0o600)
    machines = tuple(node.machine for node in pair)
    assert exit_codes(machines, ON_JOINED) == EXIT_CODES_WHEN_JOINED
    assert [machine.traffic.metadata_packets() for machine in machines] == [0, 0]


def test_exit_codes_with_nothing_installed(lab: Lab, new_machine: Fleet) -> None:
    machines = machine_pair(new_machine)
    for machine in machines:
        machine.write("/root/roles-anywhere.yaml", lab.config(machine, "iam-ra").text, 0o600)
        good = lab.config(machine, "ssm").text
        for name, (old, new) in MISTAKES.items():
            assert good.count(old) == 1
            machine.write(f"/root/{name}.yaml", good.replace(old, new), 0o600)
    assert exit_codes(machines, ON_BARE) == EXIT_CODES_WHEN_BARE
    assert not any(machine.exists("/usr/bin/kubelet") for machine in machines)
