"""The daemon gets an identity by itself, and keeps it through outages."""

import time

import pytest

from lab.host import TESTS, wait_for
from lab.instance import Lab
from lab.machine import Machine
from support.credential_clients import api_user, epoch, grants, wait_past
from support.driver import SAVED_CONFIG
from support.joined import slots_used
from support.node import ManagedNode, outage, report_of, words

UNIT = "nodegraft.service"
SESSION = 10


@pytest.mark.full
def test_the_daemon_joins_once_aws_is_there_and_outlasts_a_later_outage(
    lab: Lab, machine: Machine
) -> None:
    config = lab.config(machine, "ssm", session=SESSION)
    activation = config.activation
    assert activation
    machine.write(SAVED_CONFIG, config.text, 0o600)
    machine.write(f"/etc/systemd/system/{UNIT}", (TESTS.parent / "systemd" / UNIT).read_text())
    machine.sh(f"rm {config.path}; mv /usr/local/bin/nodegraft /usr/bin/")

    with outage(lab, "aws"):
        machine.sh(f"systemctl enable --now {UNIT}")
        wait_for("three tries", lambda: machine.journal(UNIT).count("found Debian") > 2, 180)
        assert machine.journal(UNIT).count("cannot connect to ssm.") == 1
        assert not report_of(machine, "status")["healthy"]
        assert machine.sh(f"systemctl show --value --property=NRestarts {UNIT}") == "0"

    [instance] = wait_for("a registration", lambda: lab.aws.instances(activation.id), 180)
    managed_node = ManagedNode(lab, machine, instance.id, config)
    managed_node.wait_for_condition("True", "Healthy")
    lab.cluster.wait_until_ready("node", managed_node.name)
    assert managed_node.status()["state"] == "joined"
    assert slots_used(lab, config) == 1

    # kubelet's calls to `nodegraft token` would renew the credentials in the daemon's stead.
    machine.sh("nodegraft repair --pause 1h; systemctl stop kubelet")
    with outage(lab, "aws"):
        wait_past(time.time() + SESSION)
        status = managed_node.status()
        assert epoch(status["credentials_until"]) < time.time()
        assert "credentials" in words(status["problems"])
    back = time.time()
    managed_node.wait("new credentials", lambda: grants(lab, machine, "ssm", back))
    assert api_user(machine) == f"system:node:{managed_node.name}"
    machine.sh("nodegraft repair --resume")
    managed_node.wait_until_healthy()
