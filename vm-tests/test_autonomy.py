"""A node with autonomy loses its power in the middle of a write, and boots with no WAN or clock."""

import itertools
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pytest
from candidate import PODS, Candidate, candidate, serve_binary

from lab import routers
from lab.instance import Lab
from support.autonomy import STORE, UNIT
from support.groups import MERGE_PATCH

STOP_IN_A_WRITE = f"""
shopt -s dotglob nullglob
service=$(systemctl show --value --property=MainPID {UNIT})
while :; do
    set -- {STORE}/objects/*.nodegraft-new
    [ $# = 0 ] && continue
    kill -STOP "$service"
    [ -e "$1" ] && break
    kill -CONT "$service"
done
"""


@pytest.fixture
def node(lab: Lab, image: Path) -> Iterator[Candidate]:
    extra = "  node: {zone: shop}\n  autonomy: {enabled: true}\n"
    with candidate(lab, image, overlay=True, extra=extra) as made:
        serve_binary(made.vm)
        made.vm.boot()
        made.wait_until_ready()
        yield made


@contextmanager
def changing(lab: Lab, pod: str) -> Iterator[None]:
    """Each change has the node save the pod again."""
    over = threading.Event()

    def change() -> None:
        for number in itertools.takewhile(lambda _: not over.wait(1), itertools.count()):
            patch = {"metadata": {"annotations": {"load": f"{number:9}" * 20_000}}}
            lab.cluster.api.call("PATCH", f"{PODS}/{pod}", patch, MERGE_PATCH)

    with ThreadPoolExecutor(1) as thread:
        changes = thread.submit(change)
        try:
            yield
        finally:
            over.set()
        changes.result()


def test_a_pod_whose_write_was_cut_off_starts_with_no_wan(lab: Lab, node: Candidate) -> None:
    vm = node.vm
    with node.pod("hostname -i") as pod:
        name = pod["metadata"]["name"]
        saved = ("grep", "-rq", f'"name": "{name}"', STORE)
        vm.wait_for("the pod to be saved", lambda: vm.run(*saved, check=False).returncode == 0)
        with changing(lab, name):
            vm.run("bash", "-c", STOP_IN_A_WRITE)
            vm.power_off()

        with routers.wan_cut(vm.link.site):
            replace(vm, clock_error=timedelta(days=-1)).boot()
            log = f"cat /var/log/pods/default_{name}_*/main/1.log 2>/dev/null || true"
            vm.wait_for("the pod's second start", lambda: "finished" in vm.sh(log))
            assert pod["status"]["podIP"] in vm.sh(log).split()
            assert "moving the clock forward" in vm.sh(f"journalctl --boot --unit={UNIT}")
            assert "runs on saved state" in vm.run("nodegraft", "status", check=False).stdout

        node.wait_until_ready_again()
        staged = f"find {STORE} -name '*.nodegraft-new'"
        vm.wait_for("the cut-off write to be cleared up", lambda: not vm.sh(staged))
