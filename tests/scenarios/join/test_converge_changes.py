"""A changed configuration reaches the node, and restarts only what it touches."""

import re
from collections.abc import Iterator

import pytest

from lab.instance import Lab
from lab.machine import Machine
from support.assertions import edit_config
from support.credential_clients import api_user
from support.driver import (
    SAVED_CONFIG,
    differences,
    error_of,
    fingerprint,
    init,
    init_command,
    invocations,
    pause_repair,
    refusal,
)
from support.joined import JoinedNode, join, joined_node
from support.node import warnings_in

pytestmark = pytest.mark.preinstalled

DROP_IN = "/etc/kubernetes/kubelet/config.json.d/00-nodeadm.conf"


@pytest.fixture(scope="module")
def shared(lab: Lab) -> Iterator[JoinedNode]:
    with joined_node(lab) as node:
        yield node


@pytest.fixture
def joined(shared: JoinedNode) -> Iterator[JoinedNode]:
    """It gets its first configuration back after each test."""
    yield shared
    shared.edit()
    init(shared.machine)


@pytest.mark.full
def test_labels_and_taints_change_with_no_restart(lab: Lab, machine: Machine) -> None:
    taints = ["old=1:NoSchedule"]
    joined = join(lab, machine, node={"labels": {"tier": "a", "gone": "soon"}, "taints": taints})
    lab.kubectl("label", "node", joined.name, "theirs=kept")
    before = joined.labels()
    units = invocations(machine)

    joined.edit(node={"zone": "rack-b", "labels": {"tier": "b", "new": "1"}, "taints": taints})
    assert init(machine, "--dry-run")["changes"]
    assert joined.labels() == before
    assert init(machine)["zone"] == "rack-b"
    del before["gone"]
    added = {"tier": "b", "new": "1", "topology.kubernetes.io/zone": "rack-b"}
    assert joined.labels() == before | added

    joined.edit(node={"taints": ["dedicated=db:NoSchedule"]})
    result = machine.run(*init_command(), check=False)
    assert joined.labels().keys() == before.keys() - {"tier"}
    assert "dedicated" in error_of(result)
    for advice in re.findall(r"kubectl (taint [^`\n]*)", result.stderr):
        lab.kubectl(*advice.split())
    keys = {each["key"] for each in joined.node()["spec"]["taints"]}
    assert keys & {"old", "dedicated"} == {"dedicated"}
    assert warnings_in(machine.run(*init_command()).stderr) == []
    assert invocations(machine) == units


@pytest.mark.full
def test_a_kubelet_setting_restarts_kubelet_alone(joined: JoinedNode) -> None:
    machine = joined.machine
    files = fingerprint(machine)
    units = invocations(machine)

    joined.edit(kubelet={"config": {"maxPods": 42}})
    planned = init(machine, "--dry-run")["changes"]
    assert {change["restarts"] for change in planned} - {None} == {"kubelet.service"}
    assert fingerprint(machine) == files
    init(machine)
    assert differences(units, units := invocations(machine)) == {"kubelet"}
    assert machine.exists(DROP_IN)
    assert joined.kubelet_settings()["maxPods"] == 42
    allowed = (SAVED_CONFIG, "/etc/kubernetes/kubelet/", "/etc/eks/kubelet/")
    assert not [p for p in differences(files, fingerprint(machine)) if not p.startswith(allowed)]

    joined.edit()
    init(machine)
    assert differences(units, invocations(machine)) == {"kubelet"}
    assert not machine.exists(DROP_IN)
    assert joined.kubelet_settings()["maxPods"] == 110


def test_a_flag_reaches_kubelet_with_its_special_characters(joined: JoinedNode) -> None:
    # kubelet takes any text as the name of this directory.
    flag = r"""--volume-plugin-dir=/var/a  b "c" 'd' $HOME ${HOME} $$ %n %% \n \\ `e` ;#f"""
    joined.edit(kubelet={"flags": [flag, "--v=3"]})
    init(joined.machine)
    arguments = joined.kubelet_arguments()
    assert arguments[arguments.index("--v=3") - 1] == flag


@pytest.mark.full
def test_a_flag_that_kubelet_rejects_fails_init_until_it_is_corrected(
    lab: Lab, machine: Machine
) -> None:
    config = lab.config(machine, "iam-ra")
    bad = config.text + "  kubelet: {flags: [--no-such-flag=1]}\n"
    for _ in ("on a bare machine", "on a node that is Ready"):
        machine.write(config.path, bad, 0o600)
        # With so long a wait, only seeing kubelet exit can end the command.
        for _ in ("with the change", "with nothing left to change"):
            message = refusal(machine, "init", "-c", config.path, "--wait-timeout=1h", timeout=60)
            assert "unknown flag: --no-such-flag" in message

        machine.write(config.path, config.text, 0o600)
        assert init(machine)["status"] == "Ready"
        lab.cluster.run_pod(machine.name)


def test_another_roles_anywhere_profile_is_shown_and_applied_with_no_restart_of_pods(
    lab: Lab, joined: JoinedNode
) -> None:
    machine = joined.machine
    profile = lab.aws.create_profile([lab.account.arns.role])
    units = invocations(machine)
    edit_config(machine, lab.account.arns.profile, profile)
    saved = "/var/lib/nodegraft/identity/profile.json"
    assert saved in [each["name"] for each in init(machine, "--dry-run")["changes"]]

    assert init(machine)["name"] == joined.name
    assert profile in machine.read(saved)
    assert differences(units, invocations(machine)) <= {"nodegraft"}
    assert api_user(machine) == f"system:node:{joined.name}"


def test_settings_that_containerd_refuses_never_replace_good_ones(joined: JoinedNode) -> None:
    machine = joined.machine
    before = invocations(machine), machine.read(SAVED_CONFIG)
    joined.edit(containerd={"config": 'oom_score = "high"'})

    assert "containerd refuses" in refusal(machine, *init_command()[1:])
    assert (invocations(machine), machine.read(SAVED_CONFIG)) == before
    assert init(machine, "--dry-run", config=None) == {"changes": []}


@pytest.mark.full
def test_lost_binaries_come_back_from_the_cache(joined: JoinedNode) -> None:
    machine = joined.machine
    pause_repair(machine)
    binaries = "/usr/bin/kubelet /usr/local/bin/kubectl /opt/cni/bin/bridge"
    sums = machine.sh(f"sha256sum {binaries}")
    requests = machine.traffic.requests()
    units = invocations(machine)

    machine.sh("rm /usr/bin/kubelet /opt/cni/bin/bridge; echo damage >>/usr/local/bin/kubectl")
    assert init(machine)["status"] == "Ready"

    assert machine.sh(f"sha256sum {binaries}") == sums
    assert machine.traffic.requests() == requests
    assert differences(units, invocations(machine)) <= {"kubelet"}
    joined.run_pod()
    machine.run("nodegraft", "repair", "--resume")
