"""The error about a service that has died quotes the service's own reason."""

import pytest

from lab.instance import Lab
from lab.machine import Machine
from support.driver import keep_service_idle, refusal
from support.joined import spec

# The journal reads kubelet's output only after its unit has ended, as it may on a busy machine.
LATE_JOURNAL = """\
[Service]
ExecStartPre=systemctl kill --signal=STOP systemd-journald
ExecStopPost=systemd-run --no-block --on-active=1 --timer-property=AccuracySec=1ms \\
    systemctl kill --signal=CONT systemd-journald
"""


@pytest.mark.full
def test_a_reason_that_the_journal_reads_late_is_quoted(lab: Lab, machine: Machine) -> None:
    keep_service_idle(machine)
    machine.write("/etc/systemd/system/kubelet.service.d/late.conf", LATE_JOURNAL)
    config = lab.config(machine, "iam-ra", extra=spec(kubelet={"flags": ["--no-such-flag"]}))
    assert "no-such-flag" in refusal(machine, "init", "-c", config.path)
