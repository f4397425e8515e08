"""An upgrade that only waits, for its drain or for the API server, does not keep repair away."""

import pytest

from lab.host import wait_for
from lab.instance import Lab
from lab.machine import Machine
from lab.vpc.instance import VpcLab
from support.gateway import endpoint_access, own_fleet
from support.node import KUBECTL, ManagedNode, outage, words
from support.upgrade import (
    NEW,
    NEW_LINE,
    OLD,
    assert_in_service,
    deployment,
    error_message,
    is_cordoned,
    join_behind,
    outcome_of,
    upgrade_command,
)

HOLD_KUBELET = """[Service]
ExecStartPre=/bin/sh -c 'touch /run/held; until test -e /run/go; do sleep 0.1; done'
"""


@pytest.mark.full
def test_a_node_is_repaired_while_its_upgrade_waits(lab: Lab, machine: Machine) -> None:
    node = join_behind(lab, machine)
    managed_node = ManagedNode(lab, machine, node.name, node.config)
    # The budget lets one of the two go, so the drain begins and then waits.
    with deployment(node, replicas=2) as workload:
        workload.protect(healthy=2)

        command = machine.spawn(*upgrade_command(NEW_LINE, "--timeout=40s"))
        managed_node.wait("the cordon", lambda: is_cordoned(node))
        with outage(lab, "api"):
            assert "cannot reopen the node" in error_message(outcome_of(command))
            machine.sh(f"rm {KUBECTL}")
            managed_node.wait_until(f"test -x {KUBECTL}")
            assert not managed_node.status()["healthy"]
        managed_node.wait("the end", lambda: managed_node.status()["state"] == "joined")
        assert_in_service(node, OLD)
        assert "has stopped" in words(managed_node.status()["warnings"])

        managed_node.wait("both pods", lambda: len(workload.wait_for_pod()) == 2)
        lab.kubectl("annotate", "node", node.name, f"nodegraft.io/upgrade-to={NEW_LINE}")
        managed_node.wait("the daemon's cordon", lambda: is_cordoned(node))
        machine.sh("systemctl stop containerd")
        managed_node.wait_until("systemctl is-active containerd")
        assert managed_node.status()["state"] == "upgrading"
        workload.release()
        assert_in_service(node, NEW)


@pytest.mark.full
def test_an_upgrade_ends_although_the_endpoint_moves_during_its_switch(vpc: VpcLab) -> None:
    with endpoint_access(vpc, "private"), own_fleet(vpc) as mesh:
        machine = mesh.fleet(nat="hard")
        node = join_behind(vpc, machine, overlay=True)
        machine.write("/etc/systemd/system/kubelet.service.d/hold.conf", HOLD_KUBELET)
        command = machine.spawn(*upgrade_command(NEW_LINE, "--wait-timeout=15s"))
        wait_for("the switch", lambda: machine.exists("/run/held"), 120)
        vpc.endpoint.move()
        machine.sh("touch /run/go")
        assert "cannot see whether the node is Ready" in error_message(outcome_of(command))
        assert_in_service(node, NEW)
