"""A lab machine is a bare Debian system that cannot change the host."""

from pathlib import Path

import pytest

from lab import addresses as at
from lab.assets.cache import sha256
from lab.fleet import Fleet
from lab.host import LabError, wait_for
from lab.instance import Lab
from lab.machine import USER, Machine
from lab.process import Daemon
from support.builds import publish_build, publish_packages

CAPABILITIES = {"SYS_MODULE": 16, "SYS_BOOT": 22, "SYS_TIME": 25}
BOOT_ID = "/proc/sys/kernel/random/boot_id"
SERIAL_NUMBER = "/sys/firmware/devicetree/base/serial-number"


def test_machines_boot_bare_and_distinct(new_machine: Fleet) -> None:
    first, second = new_machine(), new_machine()
    assert first.sh("systemctl is-system-running") == "running"
    assert first.sh(". /etc/os-release; echo $ID $VERSION_ID") == "debian 12"
    assert first.sh("busctl --system status org.freedesktop.systemd1 | grep ^PID=") == "PID=1"
    assert first.sh("hostname") == first.name
    assert first.sh("command -v nodegraft") == "/usr/local/bin/nodegraft"
    assert first.sh("command -v containerd runc kubelet iptables || true") == ""
    assert first.read("/etc/machine-id") != second.read("/etc/machine-id")
    assert first.read(SERIAL_NUMBER) != second.read(SERIAL_NUMBER)
    first.write("/etc/mine", "")
    assert first.exists("/etc/mine")
    assert not second.exists("/etc/mine")


def test_commands_get_input_and_give_output(machine: Machine) -> None:
    result = machine.run(
        "sh", "-c", "cat; echo $A >&2; exit 7", stdin="in", env={"A": "b"}, check=False
    )
    assert (result.returncode, result.stdout, result.stderr) == (7, "in", "b\n")
    assert machine.run("id", "-un", user=USER).stdout == f"{USER}\n"
    with pytest.raises(LabError, match="Permission denied"):
        machine.run("touch", "/etc/mine", user=USER)
    machine.write("/new/place/file", bytes(range(256)), 0o640)
    assert machine.sh("stat -c '%a %s' /new/place/file") == "640 256"


def test_a_command_ends_with_its_timeout(machine: Machine) -> None:
    with pytest.raises(LabError, match="took over"):
        machine.run("sleep", "600", timeout=0.5)
    wait_for("sleep to end", lambda: machine.run("pgrep", "-x", "sleep", check=False).returncode)


def test_the_hosts_kernel_is_out_of_reach(machine: Machine) -> None:
    bounding = int(machine.sh("awk '/^CapBnd/ {print $2}' /proc/1/status"), 16)
    assert [name for name, bit in CAPABILITIES.items() if bounding >> bit & 1] == []
    assert machine.sh("find /dev -type b; tail -n +2 /proc/swaps") == ""
    for path in ("/proc/sys/vm/swappiness", "/sys/kernel"):
        assert machine.run("test", "-w", path, check=False).returncode == 1
    # Unfiltered, the kernel would answer that this file is not a swap area.
    machine.write("/root/not-swap", "")
    assert "Not superuser" in machine.run("swapoff", "/root/not-swap", check=False).stderr


def test_a_reboot_keeps_the_disk_and_resets_the_kernel(machine: Machine) -> None:
    assert machine.sh("stat --file-system -c %T /proc/sys/kernel/panic") == "tmpfs"
    on_host = Path("/proc/sys/kernel/panic").read_text()
    identity = machine.run("cat", "/etc/machine-id", SERIAL_NUMBER).stdout
    machine.write("/etc/sysctl.d/99-test.conf", "kernel.panic = 17\nnet.ipv4.ip_forward = 1\n")
    machine.sh(
        "sysctl vm.overcommit_memory=1; touch /var/kept /run/lost; ip link add br9 type bridge"
    )
    machine.sh("systemd-run -p ExecStop='touch /var/warned' sleep infinity")

    machine.reboot()

    settings = machine.sh("sysctl -n kernel.panic net.ipv4.ip_forward vm.overcommit_memory")
    assert settings.split() == ["17", "1", "0"]
    assert Path("/proc/sys/kernel/panic").read_text() == on_host
    assert machine.run("cat", "/etc/machine-id", SERIAL_NUMBER).stdout == identity
    paths = ("/var/kept", "/var/warned", "/run/lost", "/sys/class/net/br9")
    assert [path for path in paths if machine.exists(path)] == ["/var/kept"]


def test_a_machine_comes_back_from_its_own_reboot_but_not_from_poweroff(machine: Machine) -> None:
    boot_ids = {machine.read(BOOT_ID)}
    for count in (1, 2):
        machine.sh("touch /run/lost; systemd-run -p ExecStop='touch /var/warned' sleep infinity")
        machine.run("systemctl", "reboot", check=False)
        machine.wait_for_reboots(count)
        assert not machine.exists("/run/lost")
        machine.run("rm", "/var/warned")
        machine.run("curl", "--fail", f"https://{at.APT_HOST}/key.asc")
        boot_ids.add(machine.read(BOOT_ID))
    assert len(boot_ids) == 3

    machine.run("systemctl", "poweroff", check=False)
    wait_for("the machine to go off", lambda: not machine.is_on)
    resetter = Daemon(machine.directory / "reset.pid")
    assert b"read -r" in Path(f"/proc/{resetter.pid}/cmdline").read_bytes(), "it is still waiting"
    machine.boot()
    assert machine.reboots == 2


def test_other_builds_are_served_and_name_their_versions(lab: Lab, machine: Machine) -> None:
    build = publish_build(lab)
    machine.sh(f"curl -fsS -o /root/new {build.url}; chmod +x /root/new")
    assert machine.sh("sha256sum </root/new").split()[0] == build.sha256 != sha256(lab.product)
    assert machine.sh("/root/new --version") == f"nodegraft {build.version}"

    packages = publish_packages(lab)
    assert packages.older != packages.newer == build.version
    for version in (packages.older, packages.newer):
        packages.install(machine, version)
        assert machine.sh("nodegraft --version") == f"nodegraft {version}"


def test_an_image_is_built_without_systemd_and_then_boots(new_machine: Fleet) -> None:
    image = new_machine(systemd=False)
    assert not image.exists("/run/systemd/system")
    assert image.read("/etc/machine-id") == ""
    image.sh("apt-get update; apt-get install -y containerd iptables apparmor kmod nftables ufw")
    assert image.run("pgrep", "containerd", check=False).returncode == 1
    image.boot()
    assert image.sh("systemctl is-active containerd") == "active"


def test_dockers_repository_is_signed_and_its_containerd_starts(machine: Machine) -> None:
    base = "https://download.docker.com/linux/debian"
    source = f"deb [signed-by=/etc/apt/keyrings/docker.asc] {base} bookworm stable\n"
    machine.write("/etc/apt/sources.list.d/docker.list", source)
    assert "is not signed" in machine.run("apt-get", "update", check=False).stderr
    machine.sh(f"curl -fsS -o /etc/apt/keyrings/docker.asc {base}/gpg")
    machine.sh("apt-get update; apt-get install -y containerd.io; runc --version")
    assert "Server:" in machine.sh("ctr version")
