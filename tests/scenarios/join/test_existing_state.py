"""Situations in which a careless join would cost someone their pods, their keys or their node."""

import pytest

from lab.fleet import Fleet
from lab.instance import Lab
from lab.machine import Machine
from support.driver import (
    STATE_DIRECTORY,
    init,
    init_command,
    invocations,
    pause_repair,
    refusal,
)
from support.joined import join, slots_used

CREDENTIALS = "/eks-hybrid/.aws/credentials"


@pytest.mark.preinstalled
def test_a_node_with_pods_and_no_record_is_not_taken_over(lab: Lab, machine: Machine) -> None:
    joined = join(lab, machine, "ssm")
    joined.run_pod()
    machine.sh(f"systemctl stop nodegraft; mv {STATE_DIRECTORY} /var/lost")
    before = invocations(machine)

    assert "already a Kubernetes node" in refusal(machine, *init_command()[1:])
    assert (slots_used(lab, joined.config), invocations(machine)) == (1, before)
    assert init(machine, "--new-identity")["name"] != joined.name


def test_pods_under_another_root_directory_count_too(lab: Lab, machine: Machine) -> None:
    lab.config(machine, "ssm")
    machine.write("/data/kubelet/pods/one/volumes/data", "theirs")
    machine.write("/etc/default/kubelet", "KUBELET_EXTRA_ARGS='--root-dir=/data/kubelet'\n")
    assert "already a Kubernetes node" in refusal(machine, *init_command()[1:])

    machine.sh("rm /etc/default/kubelet")
    kubelet = "exec -a /opt/kubelet bash -c 'echo; read' - --root-dir /data/kubelet"
    with machine.spawn("bash", "-c", kubelet) as running:
        assert running.stdout
        assert running.stdout.readline()
        assert "already a Kubernetes node" in refusal(machine, *init_command()[1:])


@pytest.mark.full
def test_a_name_is_refused_until_its_machine_is_gone(lab: Lab, new_machine: Fleet) -> None:
    first = join(lab, new_machine())
    second = new_machine()
    lab.config(second, "iam-ra")
    for path in (first.config.path, "/etc/iam/pki/server.pem", "/etc/iam/pki/server.key"):
        second.write(path, first.machine.read(path), 0o600)

    assert "another machine is running" in refusal(second, *init_command()[1:])
    assert not second.exists("/usr/bin/kubelet")
    first.machine.power_off()
    assert init(second)["name"] == first.name
    assert first.node()["status"]["nodeInfo"]["machineID"] == second.sh("cat /etc/machine-id")


@pytest.mark.preinstalled
def test_kubelet_starts_although_sysctl_conf_disagrees(lab: Lab, machine: Machine) -> None:
    machine.write("/etc/sysctl.d/99-sysctl.conf", "vm.overcommit_memory = 0\n")
    joined = join(lab, machine)
    pause_repair(machine)
    machine.reboot()
    joined.run_pod()


@pytest.mark.preinstalled
def test_an_earlier_default_profile_comes_back(lab: Lab, machine: Machine) -> None:
    theirs = "[backup]\naws_access_key_id = B\n[default]\naws_access_key_id = MINE\n"
    machine.write(CREDENTIALS, theirs, 0o600)
    config = lab.config(machine, "iam-ra")
    for enabled in (True, False, True, False):
        machine.write(config.path, f"{config.text}    enableCredentialsFile: {enabled}\n", 0o600)
        init(machine)
        assert (machine.read(CREDENTIALS) == theirs) != enabled


def test_a_silent_dns_server_is_passed_over(lab: Lab, machine: Machine) -> None:
    lab.config(machine, "iam-ra")
    machine.write("/etc/resolv.conf", "nameserver 127.0.0.9\n" + machine.read("/etc/resolv.conf"))
    machine.sh("echo 'options timeout:0' >> /etc/resolv.conf")
    assert init(machine, "--dry-run")["changes"]
