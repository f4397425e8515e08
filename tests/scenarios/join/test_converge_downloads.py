"""Downloads run side by side, survive a bad link, and are made only once."""

from contextlib import ExitStack

import pytest

from lab.host import ARCH, wait_for
from lab.instance import Lab
from lab.machine import Machine
from support.driver import (
    STATE_DIRECTORY,
    differences,
    init,
    init_command,
    invocations,
    keep_service_idle,
    pause_repair,
    refusal,
)
from support.joined import join

KUBELET = "kubelet.gz"
CUT = 1_000_000


def test_all_that_kubelet_needs_is_downloaded_at_once_and_before_kubectl(
    lab: Lab, machine: Machine
) -> None:
    lab.config(machine, "iam-ra")
    files = (KUBELET, "cni-plugins.tgz", "containerd-*.tar.gz", f"runc.{ARCH}")
    with ExitStack() as cleanup:
        holds = [machine.traffic.hold(each) for each in (*files, "iptables_*.deb")]
        process = cleanup.enter_context(machine.spawn(*init_command()))
        cleanup.callback(process.kill)
        for held in holds:
            # Well short of the time after which a stalled download is given up.
            held.wait(timeout=20)
        assert machine.traffic.requests("kubectl.gz") == []
        for held in holds:
            held.remove()
        _, stderr = process.communicate(timeout=120)
    assert process.returncode == 0, stderr
    for each in (*files, "kubectl.gz"):
        assert [request.status for request in machine.traffic.requests(each)].count(200) == 1


def test_a_cut_download_resumes_and_a_busy_server_is_asked_again(
    lab: Lab, machine: Machine
) -> None:
    machine.traffic.cut(KUBELET, after=CUT, times=2)
    busy = ("manifest.yaml", "kubectl.gz", "cni-plugins.tgz.sha256")
    for each in busy:
        machine.traffic.fail(each, status=503, times=1)
    join(lab, machine)

    ranges = [each.range for each in machine.traffic.requests(KUBELET)]
    assert ranges == [None, f"bytes={CUT}-", f"bytes={2 * CUT}-"]
    for each in busy:
        assert [request.status for request in machine.traffic.requests(each)] == [503, 200]


def test_a_download_that_failed_resumes_in_the_next_run(lab: Lab, machine: Machine) -> None:
    config = lab.config(machine, "iam-ra")
    keep_service_idle(machine)
    machine.traffic.cut(KUBELET, after=CUT)
    with machine.traffic.fail(KUBELET, status=404):
        message = refusal(machine, "init", "-c", config.path)
    assert "kubelet" in message
    assert "404" in message
    assert not machine.exists("/usr/bin/kubelet")

    assert init(machine)["status"] == "Ready"
    last = machine.traffic.requests(KUBELET)[-1]
    assert (last.status, last.range) == (206, f"bytes={CUT}-")


def test_a_download_that_was_killed_resumes_in_the_next_run(lab: Lab, machine: Machine) -> None:
    lab.config(machine, "iam-ra")
    keep_service_idle(machine)
    received = f"find {STATE_DIRECTORY} -ignore_readdir_race -size {CUT}c"
    with machine.traffic.hold(KUBELET, after=CUT) as held, machine.spawn(*init_command()) as first:
        try:
            held.wait()
            wait_for("the first bytes to be on disk", lambda: machine.sh(received))
        finally:
            first.kill()

    assert init(machine)["status"] == "Ready"
    assert [each.range for each in machine.traffic.requests(KUBELET)] == [None, f"bytes={CUT}-"]


@pytest.mark.preinstalled
def test_lost_programs_come_back_from_the_cache(lab: Lab, machine: Machine) -> None:
    joined = join(lab, machine)
    pause_repair(machine)
    programs = "/usr/bin/kubelet /usr/local/bin/kubectl /opt/cni/bin/bridge"
    sums = machine.sh(f"sha256sum {programs}")
    requests, units = machine.traffic.requests(), invocations(machine)

    machine.sh("rm /usr/bin/kubelet /opt/cni/bin/bridge; echo damage >>/usr/local/bin/kubectl")
    assert init(machine)["status"] == "Ready"

    assert machine.sh(f"sha256sum {programs}") == sums
    assert machine.traffic.requests() == requests
    assert differences(units, invocations(machine)) <= {"kubelet"}
    joined.run_pod()


@pytest.mark.full
def test_a_download_that_stalls_is_given_up_and_resumed(machine: Machine) -> None:
    with machine.traffic.hold("kubelet.gz", after=1_000_000, times=1):
        machine.run("nodegraft", "install", "1.34")
    assert [bool(each.range) for each in machine.traffic.requests("kubelet.gz")] == [False, True]
