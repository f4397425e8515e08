"""What a join does to the host's own settings, and the hosts that it refuses."""

import pytest

from lab import addresses as at
from lab.instance import Lab
from lab.machine import Machine
from support.assertions import remote_node_network
from support.driver import fingerprint, init, init_command, pause_repair, refusal
from support.joined import join, slots_used, spec
from support.preexisting import FSTAB, INSTALL_UFW, SWAP_LINES
from support.uninstall import SKIP_CHECKS, uninstall


def fstab(machine: Machine) -> bytes:
    return bytes.fromhex(machine.sh("od -An -v -tx1 /etc/fstab"))


def swap_target(machine: Machine) -> str:
    return machine.sh("systemctl show --value --property=LoadState swap.target")


@pytest.mark.preinstalled
def test_swap_is_disabled_until_kubelet_is_told_to_bear_it(lab: Lab, machine: Machine) -> None:
    machine.write("/etc/fstab", b"".join(FSTAB), 0o640)
    joined = join(lab, machine)

    lines = fstab(machine).split(b"\n")
    for line, original in zip(lines, b"".join(FSTAB).split(b"\n"), strict=True):
        if original in (each.rstrip(b"\n") for each in SWAP_LINES):
            assert line.startswith(b"#")
            assert line.endswith(original)
        else:
            assert line == original
    assert machine.sh("stat -c %a /etc/fstab") == "640"
    assert swap_target(machine) == "masked"
    assert init(machine, "--dry-run") == {"changes": []}

    later = b"\ntmpfs /srv/later tmpfs noauto 0 0\n"
    machine.write("/etc/fstab", fstab(machine) + later, 0o640)
    joined.edit(kubelet={"config": {"failSwapOn": False}})
    init(machine)
    assert fstab(machine) == b"".join(FSTAB) + later
    assert not machine.exists("/etc/systemd/system/swap.target")
    assert swap_target(machine) == "loaded"
    assert init(machine, "--dry-run") == {"changes": []}


@pytest.mark.preinstalled
def test_ufw_gets_the_ports_only_while_it_is_active(lab: Lab, machine: Machine) -> None:
    machine.sh(f"{INSTALL_UFW}; ufw allow 22/tcp")
    rules = machine.sh("ufw show added")
    joined = join(lab, machine)
    assert machine.sh("ufw status") == "Status: inactive"
    assert machine.sh("ufw show added") == rules

    pause_repair(machine)
    machine.sh("ufw logging off; ufw --force enable")
    init(machine)
    status = machine.sh("ufw status").splitlines()
    assert status[0] == "Status: active"
    allowed = {line.split()[0] for line in status if "ALLOW" in line}
    assert allowed == {"22/tcp", "10250/tcp", "10256/tcp", "30000:32767/tcp"}
    lab.cluster.wait_until_serving(joined.name)
    assert init(machine, "--dry-run") == {"changes": []}


def test_an_unsupported_system_is_refused_with_the_list(lab: Lab, machine: Machine) -> None:
    config = lab.config(machine, "ssm")
    machine.write("/etc/os-release", 'ID=fedora\nVERSION_ID=42\nPRETTY_NAME="Fedora Linux 42"\n')
    before = fingerprint(machine, state=True)

    for arguments in (("init", "-c", config.path), ("install", "1.34", "-p", "ssm")):
        message = refusal(machine, *arguments)
        assert "Fedora Linux 42" in message
        for name in ("Ubuntu", "Debian", "RHEL", "Rocky", "Alma", "CentOS Stream", "Amazon Linux"):
            assert name in message
    assert fingerprint(machine, state=True) == before
    assert machine.traffic.requests() == []
    assert slots_used(lab, config) == 0


def test_an_address_outside_the_remote_node_networks_is_refused(lab: Lab, machine: Machine) -> None:
    config = lab.config(machine, "iam-ra")
    before = fingerprint(machine)

    with remote_node_network(lab, "192.168.77.0/24"):
        message = refusal(machine, "init", "-c", config.path)
    assert machine.address in message
    assert "192.168.77.0/24" in message

    machine.write(config.path, config.text + spec(kubelet={"flags": ["--node-ip=192.168.77.5"]}))
    message = refusal(machine, "init", "-c", config.path)
    assert "192.168.77.5" in message
    assert str(at.NODES) in message

    assert fingerprint(machine) == before
    assert not lab.cluster.find("node", machine.name)


@pytest.mark.preinstalled
def test_a_drop_in_of_kubeadms_is_masked_until_the_uninstall(lab: Lab, machine: Machine) -> None:
    drop_in = "systemd/system/kubelet.service.d/10-kubeadm.conf"
    start = "/usr/bin/kubelet --config=/var/lib/kubelet/config.yaml"
    machine.write(f"/usr/lib/{drop_in}", f"[Service]\nExecStart=\nExecStart={start}\n")
    lab.config(machine, "ssm")
    assert init(machine)["status"] == "Ready"
    assert init(machine, "--dry-run") == {"changes": []}
    uninstall(machine, SKIP_CHECKS)
    assert machine.sh(f"find /etc /usr/lib -path '*/{drop_in}'") == f"/usr/lib/{drop_in}"


@pytest.mark.preinstalled
def test_a_file_that_could_not_be_changed_does_not_hold_up_the_uninstall(
    lab: Lab, machine: Machine
) -> None:
    lab.config(machine, "iam-ra")
    theirs = "/etc/sysctl.d/99-nodeadm.conf /etc/fstab"
    machine.sh(f"echo '/swap none swap sw 0 0' | tee {theirs}")
    machine.sh(f"for path in {theirs}; do mount --bind -o ro $path $path; done")
    try:
        assert "busy" in refusal(machine, *init_command()[1:])
        uninstall(machine, SKIP_CHECKS)
    finally:
        machine.sh(f"umount {theirs}")
