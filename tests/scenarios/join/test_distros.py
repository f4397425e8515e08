"""The recipes of other distributions, against real apt and real dnf."""

import shutil

import pytest

from lab import addresses as at
from lab.fleet import Fleet
from lab.instance import Lab
from lab.machine import Machine
from support.distros import SYSTEMS, dress
from support.driver import init
from support.joined import join, spec
from support.node import ManagedNode
from support.proxy import CA_FILE, Squid
from support.uninstall import SKIP_CHECKS, uninstall

pytestmark = pytest.mark.full

DEBS = "dpkg-query -W -f '${db:Status-Status}:${Package}\\n' 'containerd*' iptables"
RPMS = "rpm -qa --qf '%{NAME}\\n'"


def case(system: str, source: str | None, *packages: str) -> object:
    return pytest.param(system, source, set(packages), id=f"{system}-{source}")


def packages(machine: Machine, system: str) -> set[str]:
    if system.startswith("ubuntu"):
        listed = machine.run("bash", "-c", DEBS, check=False).stdout.split()
        return {each.split(":")[1] for each in listed if each.startswith("installed:")}
    return set(machine.sh(RPMS).split()) - {"gpg-pubkey", "iptables-libs"}


@pytest.mark.parametrize(
    ("system", "source", "expected"),
    [
        # The lab's containerd package is too old, as 22.04's first one was.
        case("ubuntu-22.04", None, "iptables"),
        case("ubuntu-24.04", "docker", "iptables", "containerd.io"),
        case("rhel-8", "docker", "iptables", "containerd.io", "container-selinux"),
        case("rocky-9", None, "iptables-nft"),
        case("alma-10", "docker", "iptables-nft", "containerd.io", "container-selinux"),
        case("amzn-2023", None, "iptables-nft", "containerd"),
    ],
)
def test_each_system_joins_heals_and_leaves(
    lab: Lab, machine: Machine, system: str, source: str | None, expected: set[str]
) -> None:
    dress(machine, system)
    joined = join(lab, machine, containerd={"source": source})
    assert joined.summary["os"] == SYSTEMS[system][2]
    assert packages(machine, system) == expected
    assert init(machine, "--dry-run") == {"changes": []}
    joined.run_pod()

    shim = machine.sh("command -v containerd-shim-runc-v2")
    machine.run("rm", shim)
    ManagedNode(lab, machine, joined.name, joined.config).wait_until(f"test -x {shim}")

    uninstall(machine, SKIP_CHECKS)
    assert packages(machine, system) == expected - {"containerd", "containerd.io"}
    assert machine.sh("find /etc -name '*nodegraft*'") == ""


def test_dnf_goes_through_the_proxy(lab: Lab, new_machine: Fleet) -> None:
    squid = Squid(new_machine())
    machine = new_machine()
    squid.set_up()
    dress(machine, "amzn-2023")
    squid.enclose(machine)
    join(lab, machine, proxy={"https": squid.url, "caFile": CA_FILE})
    assert f"{at.APT_HOST}/rpm/containerd-" in squid.visited(machine)


def test_a_bundle_brings_rpms(lab: Lab, new_machine: Fleet) -> None:
    maker = new_machine()
    machine = new_machine()
    path = "var/tmp/offline.tar.gz"
    for each in (maker, machine):
        dress(each, "rocky-9")
    assert "rocky-9" in maker.run("nodegraft", "bundle", "1.34", "--output", f"/{path}").stdout
    shutil.copy(maker.root / path, machine.root / path)
    before = machine.traffic.requests()
    lab.config(machine, "iam-ra", extra=spec(artifacts={"bundle": f"/{path}"}))
    assert init(machine)["status"] == "Ready"
    assert packages(machine, "rocky-9") == {"iptables-nft"}
    assert machine.traffic.requests() == before
