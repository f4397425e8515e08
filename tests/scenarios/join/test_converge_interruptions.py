"""A reboot, a power cut or a kill loses nothing."""

import signal
from typing import Literal

import pytest

from lab.host import wait_for
from lab.instance import Lab
from lab.machine import Machine
from support.driver import (
    init,
    init_command,
    invocations,
    keep_service_idle,
    remove_kubelet,
)
from support.joined import join, slots_used

GATE = "/run/gate"
GATED = f"[Service]\nExecStartPre=/bin/cat {GATE}\n"


@pytest.mark.full
@pytest.mark.parametrize("fault", ["power-cut", "kill"])
@pytest.mark.preinstalled
def test_an_interrupted_join_is_finished_with_one_slot(
    lab: Lab, machine: Machine, fault: Literal["power-cut", "kill"]
) -> None:
    config = lab.config(machine, "ssm")
    keep_service_idle(machine)
    remove_kubelet(machine)
    with (
        machine.traffic.hold("kubelet.gz", after=1_000_000) as held,
        machine.spawn(*init_command()) as first,
    ):
        try:
            held.wait()
            wait_for("containerd to start", lambda: invocations(machine)["containerd"])
            assert first.poll() is None
            if fault == "power-cut":
                machine.reboot()
        finally:
            first.kill()
    assert not machine.exists("/usr/bin/kubelet")

    summary = init(machine)
    assert summary["status"] == "Ready"
    assert slots_used(lab, config) == 1
    assert init(machine, "--dry-run") == {"changes": []}
    lab.cluster.run_pod(summary["name"])


@pytest.mark.preinstalled
@pytest.mark.full
def test_a_restart_owed_at_a_kill_is_made_by_the_next_run(lab: Lab, machine: Machine) -> None:
    keep_service_idle(machine)
    joined = join(lab, machine)
    kubelet = invocations(machine)["kubelet"]

    # kubelet's restart comes after containerd's, which stalls on reading a pipe.
    machine.write("/run/systemd/system/containerd.service.d/gate.conf", GATED)
    machine.sh(f"mkfifo {GATE}; systemctl daemon-reload")
    joined.edit(kubelet={"config": {"maxPods": 42}}, containerd={"config": "debug.level = 'warn'"})
    stalled = "systemctl show --value --property=SubState containerd"
    with machine.spawn(*init_command()) as first:
        try:
            wait_for("containerd to stall", lambda: machine.sh(stalled) == "start-pre")
            wait_for(
                "every file to be written",
                lambda: all(
                    change["kind"] != "file" for change in init(machine, "--dry-run")["changes"]
                ),
            )
        finally:
            first.kill()
    assert first.returncode == -signal.SIGKILL
    machine.sh(f"exec 3>{GATE}; rm {GATE}; touch {GATE}; exec 3>&-; systemctl start containerd")
    assert invocations(machine)["kubelet"] == kubelet

    init(machine)
    assert invocations(machine)["kubelet"] != kubelet
    assert joined.kubelet_settings()["maxPods"] == 42
    assert init(machine, "--dry-run") == {"changes": []}


@pytest.mark.full
def test_a_join_that_an_uninstall_overtakes_says_so(lab: Lab, machine: Machine) -> None:
    lab.config(machine, "iam-ra")
    # With a broken pod network the node never becomes Ready, so the join is still waiting.
    machine.sh("rm /etc/cni/net.d/*; echo '{}' > /etc/cni/net.d/10-broken.conflist")
    with machine.spawn(*init_command()) as joining:
        assert joining.stderr
        next(line for line in joining.stderr if "to be Ready" in line)
        machine.run("nodegraft", "uninstall", "--skip=pod-validation")
        assert "`nodegraft uninstall` was run meanwhile" in joining.communicate(timeout=120)[1]
