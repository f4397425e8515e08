"""The cache and the copies of overwritten files have a bound, and lose nothing that is needed."""

import hashlib
import json
from collections.abc import Iterator

import pytest

from lab import addresses as at
from lab.instance import Lab
from lab.machine import Machine
from support.assertions import booted_machine
from support.driver import STATE_DIRECTORY, fingerprint, keep_service_idle, repair_paused
from support.joined import spec
from support.node import KUBECTL, ManagedNode, join_managed
from support.runtimes import NEWER_RUNC
from support.upgrade import NEW_LINE, dud_kubelet, failed_upgrade, join_behind, status_of, upgrade

pytestmark = pytest.mark.full

CACHE = f"{STATE_DIRECTORY}/cache"
ORIGINALS = f"{STATE_DIRECTORY}/originals"
SYSCTLS = "/etc/sysctl.d/99-nodeadm.conf"
OWNERS = "# the owner's settings\n"


@pytest.fixture(scope="module")
def node(lab: Lab) -> Iterator[ManagedNode]:
    with booted_machine(lab) as machine:
        machine.write(SYSCTLS, OWNERS)
        yield join_managed(lab, machine, extra=spec(containerd={"source": "distro"}))


def cached(machine: Machine) -> set[str]:
    return set(machine.sh(f"find {CACHE} -type f").split())


def plant(machine: Machine, text: str) -> str:
    path = f"{CACHE}/sha256/{hashlib.sha256(text.encode()).hexdigest()}"
    machine.write(path, text)
    return path


def copy_of(machine: Machine, binary: str) -> str:
    return f"{CACHE}/sha256/{machine.sh(f'sha256sum {binary}').split()[0]}"


def test_a_healthy_reconcile_prunes_the_cache_and_repair_still_needs_no_network(
    node: ManagedNode,
) -> None:
    machine = node.machine
    needed = cached(machine)
    with repair_paused(machine):
        stray = plant(machine, "an old kubelet")
        assert node.status()["healthy"]
        assert machine.exists(stray), "status changes nothing"
    node.wait_for_reconcile()
    assert cached(machine) == needed

    files = fingerprint(machine, state=True)
    assert node.repair()["healthy"]
    assert fingerprint(machine, state=True) == files

    downloads = machine.traffic.requests()
    with repair_paused(machine):
        machine.sh(f"rm /usr/bin/kubelet {KUBECTL} /opt/cni/bin/loopback /usr/sbin/runc")
        machine.run("ctr", "--namespace=k8s.io", "images", "delete", at.PAUSE_IMAGE)
        with machine.traffic.break_name(at.PAUSE_IMAGE.partition("/")[0], "nxdomain"):
            assert node.repair()["healthy"]
    assert machine.traffic.requests() == downloads


def test_a_download_that_may_go_on_is_not_pruned(node: ManagedNode) -> None:
    machine = node.machine
    needed = cached(machine)
    locked = ("flock", "/run/nodegraft/driver.lock")
    script = f"echo new >{CACHE}/sha256/{'a' * 64}; nodegraft repair; ls {CACHE}/sha256"
    assert "a" * 64 in machine.run(*locked, "sh", "-ec", script).stdout

    partial = f"{CACHE}/partial/kubelet-{'b' * 64}.gz"
    machine.write(partial, "the first bytes")
    assert node.repair()["healthy"]
    assert machine.exists(partial)

    machine.run("touch", "--date=8 days ago", partial)
    assert node.repair()["healthy"]
    assert cached(machine) == needed


def test_an_updated_package_leaves_one_copy(node: ManagedNode) -> None:
    machine = node.machine
    old = copy_of(machine, "/usr/sbin/runc")
    assert machine.exists(old)
    with repair_paused(machine):
        machine.sh(NEWER_RUNC)
        node.repair()
    assert not machine.exists(old)
    assert machine.exists(copy_of(machine, "/usr/sbin/runc"))


def test_copies_of_edits_have_a_bound_and_the_original_stays(node: ManagedNode) -> None:
    machine = node.machine
    edits = [f"# edit {number}\n" for number in range(12)]
    with repair_paused(machine):
        # The first edit comes back, and is then among the latest.
        for text in (*edits[:5], edits[0], *edits[5:]):
            machine.write(SYSCTLS, text)
            node.repair()
    index = [line.split() for line in machine.read(f"{ORIGINALS}/index").splitlines()]
    kept = [machine.read(f"{ORIGINALS}/{copy}") for _, copy, path in index if path == SYSCTLS]
    assert kept == [OWNERS, *edits[3:5], edits[0], *edits[5:]]
    on_disk = machine.sh(f"cd {ORIGINALS}; find sha256 -type f").split()
    assert set(on_disk) == {copy for _, copy, _ in index}

    entry = json.loads(machine.read(f"{STATE_DIRECTORY}/ledger.json"))["entries"][f"file:{SYSCTLS}"]
    restored_by_uninstall = f"{ORIGINALS}/sha256/{entry['prior']['digest']}"
    assert machine.read(restored_by_uninstall) == OWNERS


def test_an_upgrades_downloads_stay_until_it_has_succeeded(lab: Lab, machine: Machine) -> None:
    keep_service_idle(machine)
    join_behind(lab, machine)
    old_kubelet = copy_of(machine, "/usr/bin/kubelet")
    before = cached(machine)

    def repair() -> None:
        report = json.loads(machine.run("nodegraft", "repair", "-o", "json", check=False).stdout)
        assert (report["problems"], report["drift"]) == ([], [])

    with machine.traffic.hold("kubelet.gz", after=1_000_000):
        assert "timed out" in failed_upgrade(machine, NEW_LINE, "--timeout=20s")
    begun = cached(machine)
    assert any("/partial/kubelet" in path for path in begun)
    repair()
    assert {path for path in begun if "nodegraft-new" not in path} <= cached(machine)

    machine.sh(f"rm {CACHE}/partial/*")
    with dud_kubelet(machine):
        failed_upgrade(machine)
    fetched = cached(machine)
    repair()
    assert cached(machine) == fetched > before

    assert upgrade(machine)["result"] == "upgraded"
    assert status_of(machine)["node"] == "Ready"
    assert not machine.exists(old_kubelet)
    assert len(cached(machine)) == len(before)
