"""A repair that does not end is reported, holds up no other, and does no damage."""

from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from lab.instance import Lab
from lab.machine import Machine
from support.driver import SAVED_CONFIG
from support.node import KUBECTL, ManagedNode, joined_for_module, words

pytestmark = pytest.mark.full

HOOK = "/etc/apt/apt.conf.d/99hold"
# It writes to apt's output once it goes on, which a closed pipe would not let it do.
HOLD = 'DPkg::Pre-Invoke {"touch /run/held; flock /run/hold true; echo going on";};\n'


@pytest.fixture(scope="module")
def shared_node(lab: Lab) -> Iterator[ManagedNode]:
    with joined_for_module(lab) as node:
        yield node


def unit_property(machine: Machine, name: str) -> str:
    return machine.sh(f"systemctl show --value --property={name} nodegraft")


def assert_all_report(node: ManagedNode, problem: str) -> None:
    node.wait_for_condition("False", "NeedsAttention", problem)
    assert node.metrics()["healthy"] == 0
    assert problem in unit_property(node.machine, "StatusText")
    assert problem in words(node.status()["problems"])


@contextmanager
def lock_held(machine: Machine, path: str) -> Iterator[None]:
    machine.sh(f"systemd-run --unit=holder flock {path} sleep infinity")
    try:
        yield
    finally:
        machine.sh("systemctl stop holder")


def test_a_hung_package_manager_is_reported_and_never_killed(managed_node: ManagedNode) -> None:
    machine = managed_node.machine
    machine.write(HOOK, HOLD)
    with lock_held(machine, "/run/hold"):
        machine.sh("dpkg --remove --force-depends iptables")
        managed_node.wait_until("test -e /run/held")
        apt = machine.sh("pgrep --oldest -x apt-get")
        assert "nodegraft.service" not in machine.read(f"/proc/{apt}/cgroup")

        machine.sh(f"rm {KUBECTL}")
        managed_node.wait_until(f"test -x {KUBECTL}")
        assert_all_report(managed_node, "the package manager is busy")
        assert unit_property(machine, "NRestarts") == "0"

        # The first is what the watchdog sends, and the second reaches the unit's whole cgroup.
        for signal in ("--kill-whom=main --signal=ABRT", "--signal=KILL"):
            machine.sh(f"systemctl kill {signal} nodegraft")
            assert managed_node.wait_for_reconcile()["healthy"] == 0
        machine.sh("systemctl stop nodegraft; systemctl start nodegraft")
        assert machine.sh("pgrep --oldest -x apt-get") == apt

    managed_node.wait_for_condition("True", "Healthy")
    assert machine.sh("dpkg --audit") == ""
    assert machine.sh("grep -c 'install iptables' /var/log/dpkg.log") == "2"


def test_a_reconcile_that_does_not_end_is_unhealthy(managed_node: ManagedNode) -> None:
    machine = managed_node.machine
    with lock_held(machine, "/run/nodegraft/converge.lock"):
        machine.run("touch", SAVED_CONFIG)
        assert_all_report(managed_node, "a reconcile of the daemon is stuck")

        # A reconcile that outlived its daemon would later take the lock from under the next one.
        waiting = machine.sh("pgrep -f 'daemon --reconcile-onc[e]'")
        machine.sh("systemctl kill --kill-whom=main --signal=KILL nodegraft")
        managed_node.wait_until(f"! test -e /proc/{waiting}")
    managed_node.wait_for_condition("True", "Healthy")
    assert managed_node.wait_for_reconcile()["healthy"] == 1
    assert unit_property(machine, "StatusText") == "Healthy"
