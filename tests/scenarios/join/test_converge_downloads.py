"""Downloads run side by side, survive a bad link, and are made only once."""

from contextlib import ExitStack

import pytest

from lab.host import ARCH, wait_for
from lab.instance import Lab
from lab.machine import Machine
from support.driver import (
    STATE_DIRECTORY,
    init,
    init_command,
    keep_service_idle,
    refusal,
    remove_kubelet,
)
from support.joined import join

KUBELET = "kubelet.gz"
CUT = 1_000_000


def test_all_that_kubelet_needs_is_downloaded_at_once_and_before_kubectl_and_timed(
    lab: Lab, machine: Machine
) -> None:
    lab.config(machine, "iam-ra")
    files = (KUBELET, "cni-plugins.tgz", "containerd-*.tar.gz", f"runc.{ARCH}")
    with ExitStack() as cleanup:
        holds = [machine.traffic.hold(each) for each in (*files, "iptables_*.deb")]
        process = cleanup.enter_context(machine.spawn(*init_command("--verbose")))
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

    chart = stderr.partition("timeline, in seconds:\n")[2]
    ends = {line.split("| ")[-1]: float(line.split()[1]) for line in chart.splitlines()}
    # The wait for Ready is left out where the node has got there during kubectl's download.
    last_step = "wait for Ready" if "wait for Ready" in ends else "download kubectl"
    assert 0 < ends["download kubelet"] < ends[last_step]
    assert ends["download kubelet"] < ends["download kubectl"]


@pytest.mark.full
def test_a_cut_download_resumes_and_a_busy_server_is_asked_again(
    lab: Lab, machine: Machine
) -> None:
    machine.traffic.cut(KUBELET, after=CUT, times=2)
    busy = {"manifest.yaml": 503, "kubectl.gz": 429, "cni-plugins.tgz": 500, "kubelet.sha256": 503}
    for each, status in busy.items():
        machine.traffic.fail(each, status=status, times=1)
    join(lab, machine)

    ranges = [each.range for each in machine.traffic.requests(KUBELET)]
    assert ranges == [None, f"bytes={CUT}-", f"bytes={2 * CUT}-"]
    for each, status in busy.items():
        assert [request.status for request in machine.traffic.requests(each)] == [status, 200]


@pytest.mark.full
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


@pytest.mark.full
@pytest.mark.preinstalled
def test_a_download_that_was_killed_resumes_in_the_next_run(lab: Lab, machine: Machine) -> None:
    lab.config(machine, "iam-ra")
    keep_service_idle(machine)
    remove_kubelet(machine)
    received = f"find {STATE_DIRECTORY} -ignore_readdir_race -size {CUT}c"
    with machine.traffic.hold(KUBELET, after=CUT) as held, machine.spawn(*init_command()) as first:
        try:
            held.wait()
            wait_for("the first bytes to be on disk", lambda: machine.sh(received))
        finally:
            first.kill()

    assert init(machine)["status"] == "Ready"
    assert [each.range for each in machine.traffic.requests(KUBELET)] == [None, f"bytes={CUT}-"]


@pytest.mark.full
def test_a_download_that_stalls_is_given_up_and_resumed(machine: Machine) -> None:
    with machine.traffic.hold("kubelet.gz", after=1_000_000, times=1):
        machine.run("nodegraft", "install", "1.34")
    assert [bool(each.range) for each in machine.traffic.requests("kubelet.gz")] == [False, True]
