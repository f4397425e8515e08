"""One VM with every kind of swap, from its first boot to `uninstall`. The tests run in order."""

import re
from collections.abc import Iterator
from pathlib import Path

import images
import pytest
from candidate import Candidate, candidate, serve_binary
from seed import HOME
from vm import Vm

from lab.instance import Lab

MODULES = {"overlay", "br_netfilter"}
# Debian's fapolicyd does not know dpkg's files, so these stand for "what no package has brought".
FAPOLICYD_RULES = """\
deny perm=execute all : dir=/usr/local/,/opt/
deny perm=execute all : path=/usr/bin/kubelet,/usr/bin/nodegraft
allow perm=any all : all
"""
PARTITION, FILE = "/dev/vdb1", "/lab.swap"


@pytest.fixture(scope="module")
def node(lab: Lab, image: Path) -> Iterator[Candidate]:
    with candidate(lab, image, swap=True) as made:
        serve_binary(made.vm)
        made.vm.boot()
        yield made


@pytest.fixture(scope="module")
def rebooted(node: Candidate) -> Candidate:
    node.wait_until_ready()
    node.vm.reboot()
    node.wait_until_ready_again()
    return node


def swap_in_use(vm: Vm) -> set[str]:
    return set(vm.sh("swapon --noheadings --show=NAME").split())


def swap_of_this_boot(vm: Vm) -> set[str]:
    """Every area that has been on, by the kernel's word."""
    return set(re.findall(r"Adding \d+k swap on (\S+)\.", vm.sh("journalctl --dmesg --output=cat")))


def modules(listing: str) -> set[str]:
    return {line.split()[0] for line in listing.splitlines()}


def test_it_gets_ready_with_no_login(node: Candidate) -> None:
    joined = node.wait_until_ready()
    assert node.identities() == [joined["metadata"]["name"]]
    assert node.vm.traffic.metadata_packets() == 0
    node.wait_until_healthy()
    assert node.planned_changes() == []
    print(joined["status"]["nodeInfo"])


def test_a_pod_runs_within_its_limit_on_cgroup_v2(node: Candidate) -> None:
    node.wait_until_ready()
    if images.GIVEN and not node.vm.exists("/sys/fs/cgroup/cgroup.controllers"):
        pytest.skip("this image boots with cgroup v1")
    assert node.output_of_pod("cat /sys/fs/cgroup/memory.max") == str(64 << 20)


@pytest.mark.parametrize(
    ("area", "needs"),
    [
        (PARTITION, "true"),
        (FILE, "true"),
        ("/dev/zram0", "test -e /usr/lib/systemd/system-generators/zram-generator"),
        ("/dev/zram1", "modinfo zram"),
    ],
    ids=["partition", "file", "zram-generator", "zram-service"],
)
def test_swap_is_switched_off(node: Candidate, area: str, needs: str) -> None:
    node.wait_until_ready()
    if images.GIVEN and node.vm.run(*needs.split(), check=False).returncode:
        pytest.skip(f"`{needs}` fails on this image")
    assert area in swap_of_this_boot(node.vm)
    assert area not in swap_in_use(node.vm)


def test_a_pod_is_confined_by_apparmor(node: Candidate) -> None:
    node.wait_until_ready()
    if images.GIVEN and not node.vm.exists("/sys/kernel/security/apparmor"):
        pytest.skip("this image has no AppArmor")
    assert node.output_of_pod("cat /proc/self/attr/current").endswith("(enforce)")


def test_missing_modules_are_loaded(node: Candidate) -> None:
    node.wait_until_ready()
    assert MODULES - modules(node.vm.read(f"{HOME}/modules"))
    assert modules(node.vm.read("/proc/modules")) >= MODULES


def test_the_next_boot_loads_the_modules_itself(rebooted: Candidate) -> None:
    missing = MODULES - modules(rebooted.vm.read(f"{HOME}/modules"))
    log = rebooted.vm.sh("journalctl --boot --identifier=systemd-modules-load")
    assert missing
    assert missing <= set(re.findall(r"Inserted module '(\w+)'", log))


def test_swap_stays_off_after_a_reboot(rebooted: Candidate) -> None:
    rebooted.wait_until_healthy()
    # Nothing keeps a service from switching its own on, so that one is switched off again.
    assert swap_of_this_boot(rebooted.vm) <= {"/dev/zram1"}
    assert not swap_in_use(rebooted.vm)


def test_a_pod_runs_after_a_reboot(rebooted: Candidate) -> None:
    assert rebooted.output_of_pod("uname -r") == rebooted.vm.sh("uname -r")
    assert len(rebooted.identities()) == 1


def test_fapolicyd_lets_the_node_run_and_nothing_else(rebooted: Candidate) -> None:
    if images.GIVEN:
        pytest.skip("only the lab's images have fapolicyd's package at hand")
    vm = rebooted.vm
    vm.sh("systemctl mask fapolicyd; apt-get -qq update; apt-get -qqy install fapolicyd")
    vm.sh("find /etc/fapolicyd/rules.d -type f ! -name '*nodegraft*' -delete")
    vm.write("/etc/fapolicyd/rules.d/90-lab.rules", FAPOLICYD_RULES)
    vm.sh("cp /usr/bin/true /usr/local/bin/unknown; nodegraft repair")
    try:
        vm.sh("systemctl unmask fapolicyd; systemctl start fapolicyd")
        vm.wait_for("a refusal", lambda: vm.run("unknown", check=False).returncode)
        vm.sh("systemctl restart containerd kubelet nodegraft")
        assert rebooted.output_of_pod("echo allowed") == "allowed"
    finally:
        vm.sh("systemctl disable --now fapolicyd")


def test_uninstall_gives_swap_back_and_stops_filtering_bridges(rebooted: Candidate) -> None:
    vm = rebooted.vm
    original = vm.read(f"{HOME}/fstab")
    assert vm.read("/etc/fstab") != original
    vm.sh("ip link add guests type bridge")
    print(vm.run("nodegraft", "uninstall", "--drain").stderr)
    assert "br_netfilter" not in modules(vm.read("/proc/modules"))
    assert vm.exists("/sys/class/net/guests")
    assert vm.read("/etc/fstab") == original
    assert swap_in_use(vm) >= {PARTITION, FILE}
    assert vm.sh("systemctl show --value --property=LoadState swap.target") == "loaded"
