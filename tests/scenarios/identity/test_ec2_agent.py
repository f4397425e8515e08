"""On EC2, the SSM agent may be the owner's only way in, even before it has first started."""

import pytest

from lab.instance import Lab
from lab.machine import Machine
from support import ssmagent
from support.aws_tools import SSM_AGENT
from support.driver import init

pytestmark = pytest.mark.preinstalled

CALLS = "/root/agent-calls"
NITRO = """
mkdir -p /run/class/dmi/id; cp -a /sys/class/net /run/class
echo 'Amazon EC2' >/run/class/dmi/id/sys_vendor; mount --bind /run/class /sys/class
"""
STARTED = f"""
mkdir -p {ssmagent.DATA}/runtimeconfig
echo '{{"InstanceId": "i-0123456789abcdef0", "IdentityType": "EC2"}}' >{ssmagent.RUNTIME_CONFIG}
"""


@pytest.mark.parametrize("sign", [NITRO, STARTED], ids=["firmware", "started"])
def test_the_node_registers_by_itself(lab: Lab, machine: Machine, sign: str) -> None:
    machine.write(f"/usr/bin/{SSM_AGENT}", f'#!/bin/sh\necho "$*" >>{CALLS}\n', 0o755)
    machine.write(f"/lib/systemd/system/{SSM_AGENT}.service", ssmagent.UNIT)
    machine.sh(f"systemctl daemon-reload; {sign}")
    lab.config(machine, "ssm")

    assert lab.aws.instance(init(machine, "--no-wait")["name"]).registered
    assert not machine.exists(CALLS)
    assert ssmagent.unit_state(machine) == ("disabled", "inactive")
    assert machine.traffic.metadata_packets() == 0
