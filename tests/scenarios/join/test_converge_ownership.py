"""nodegraft removes only what its ledger says that it made, and keeps what it replaces."""

import pytest

from lab.instance import Lab
from lab.machine import Machine
from support.driver import (
    STATE_DIRECTORY,
    fingerprint,
    init,
    invocations,
    keep_service_idle,
    pause_repair,
)
from support.joined import join, slots_used

LEDGERS = (f"{STATE_DIRECTORY}/ledger.json", f"{STATE_DIRECTORY}/ledger.copy.json")
DROP_IN = "/etc/kubernetes/kubelet/config.json.d/00-nodeadm.conf"
MAX_PODS = {"config": {"maxPods": 42}}


@pytest.mark.preinstalled
@pytest.mark.full
def test_one_copy_of_the_ledger_stands_in_for_the_other(lab: Lab, machine: Machine) -> None:
    keep_service_idle(machine)
    joined = join(lab, machine, kubelet=MAX_PODS)
    before = fingerprint(machine), invocations(machine)

    for harm in ("truncate --size=100", "rm"):
        for ledger in LEDGERS:
            machine.sh(f"{harm} {ledger}")
            init(machine)
            assert machine.read(LEDGERS[0]) == machine.read(LEDGERS[1])
    assert (fingerprint(machine), invocations(machine)) == before

    machine.write(LEDGERS[0], "{")
    joined.edit()
    init(machine)
    assert not machine.exists(DROP_IN)


@pytest.mark.preinstalled
def test_with_both_copies_of_the_ledger_lost_nothing_is_deleted(lab: Lab, machine: Machine) -> None:
    keep_service_idle(machine)
    joined = join(lab, machine, "ssm", kubelet=MAX_PODS, node={"labels": {"tier": "a"}})
    files = fingerprint(machine)
    assert DROP_IN in files

    machine.write(LEDGERS[0], b"\0" * 512)
    machine.run("rm", LEDGERS[1])
    joined.edit()
    summary = init(machine)

    assert (summary["name"], summary["status"]) == (joined.name, "Ready")
    assert files.keys() - fingerprint(machine).keys() == set()
    assert joined.labels()["tier"] == "a"
    assert slots_used(lab, joined.config) == 1
    assert init(machine, "--dry-run") == {"changes": []}


@pytest.mark.full
def test_replaced_files_are_kept_and_foreign_ones_left_alone(lab: Lab, machine: Machine) -> None:
    replaced = {
        "/etc/sysctl.d/99-nodeadm.conf": "# the owner's settings\n",
        "/usr/local/bin/kubectl": "#!/bin/sh\necho the owner's kubectl\n",
        "/opt/cni/bin/bridge": "#!/bin/sh\necho the owner's bridge\n",
    }
    foreign = ("/opt/cni/bin/cilium-cni", "/opt/cni/bin/vendor/notes", "/usr/local/bin/backup")
    for path, text in (replaced | dict.fromkeys(foreign, "#!/bin/sh\n")).items():
        machine.write(path, text, 0o755)
    before = fingerprint(machine)

    join(lab, machine)
    pause_repair(machine)
    machine.run("rm", "/opt/cni/bin/loopback")
    init(machine)

    after = fingerprint(machine)
    assert [after.get(path) for path in foreign] == [before[path] for path in foreign]
    copies = machine.sh(f"find {STATE_DIRECTORY}/originals/sha256 -type f").split()
    assert {machine.read(each) for each in copies} == set(replaced.values())
    for path in replaced:
        assert after[path] != before[path]
