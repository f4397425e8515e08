"""Whoever reads a changed file is told so, even if nodegraft is killed in between."""

import pytest

from lab.instance import Lab
from lab.machine import Machine
from support.driver import init, init_command, keep_service_idle
from support.joined import join

pytestmark = pytest.mark.full

CALLS, TRAP = "/run/systemctl-calls", "/run/systemctl-trap"
SYSTEMCTL = f"""#!/bin/sh
if [ "$*" = "$(cat {TRAP} 2>/dev/null)" ]; then rm {TRAP}; kill -KILL $PPID; exit 1; fi
echo "$*" >>{CALLS}
exec /usr/bin/systemctl "$@"
"""
NETWORK_MANAGER = (
    "[Service]\nExecStart=/bin/sleep infinity\nExecReload=/bin/test ! -e /run/refuses\n"
)
SETTINGS = "/etc/NetworkManager/conf.d/90-nodegraft.conf"
RELOAD = "reload NetworkManager.service"


def init_killed_at(machine: Machine, call: str) -> None:
    machine.write(TRAP, call)
    assert machine.run(*init_command(), check=False).returncode
    assert not machine.exists(TRAP)


def reloads_of_init(machine: Machine) -> list[str]:
    machine.write(CALLS, "")
    init(machine)
    return [call for call in machine.read(CALLS).splitlines() if call in (RELOAD, "daemon-reload")]


def test_a_reload_is_owed_until_it_has_been_made(lab: Lab, machine: Machine) -> None:
    keep_service_idle(machine)
    join(lab, machine)
    machine.write("/usr/local/sbin/systemctl", SYSTEMCTL, 0o755)

    machine.write("/etc/fstab", "/swap.img none swap sw 0 0\n")
    init_killed_at(machine, "daemon-reload")
    assert init(machine, "--dry-run") == {"changes": []}
    assert reloads_of_init(machine) == ["daemon-reload"]
    assert machine.sh("systemctl show --value --property=LoadState swap.target") == "masked"

    machine.write("/usr/local/sbin/NetworkManager", "#!/bin/sh\n", 0o755)
    machine.write("/etc/systemd/system/NetworkManager.service", NETWORK_MANAGER)
    machine.sh("systemctl daemon-reload; systemctl start NetworkManager")
    init_killed_at(machine, RELOAD)
    assert machine.exists(SETTINGS)
    assert reloads_of_init(machine) == [RELOAD]
    assert reloads_of_init(machine) == []

    # Settings that the service refuses do not stay in its way.
    machine.sh(f"rm {SETTINGS}; touch /run/refuses")
    assert "has not taken" in machine.run(*init_command(), check=False).stderr
    assert not machine.exists(SETTINGS)
