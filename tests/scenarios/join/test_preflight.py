"""What can be known about a machine beforehand is refused beforehand, or made to work."""

import json

import pytest

from lab import addresses as at
from lab.host import wait_for
from lab.instance import Lab
from lab.machine import Machine
from lab.nodeconfig import CONFIG_PATH
from support.assertions import diagnosis_of, fix_of, harmless_refusal
from support.driver import init, init_command
from support.joined import join, slots_used

FAULTS = """
systemd-run --quiet --unit other-kubernetes nc -lk 0.0.0.0 10250
umount /sys/fs/cgroup/memory
mkdir -p /srv/containerd /var/lib/containerd /etc/modprobe.d
mount --bind /srv/containerd /var/lib/containerd
mount -t tmpfs -o noexec hardened /opt
echo 'install veth /bin/true' > /etc/modprobe.d/cis.conf
"""
NO_REPOSITORIES = "rm -rf /etc/apt/sources.list /etc/apt/sources.list.d/* /var/lib/apt/lists/*"
REASONS = {
    "memory": "cgroup_enable=memory",
    "/etc/modprobe.d/cis.conf": "Remove those lines",
    "/opt is mounted with noexec": "remount,exec /opt",
    "/var/lib/containerd is on a file system of the type overlay": "snapshotter",
    "of other-kubernetes.service": "spec.kubelet.config.port",
}


def test_every_reason_is_given_at_once_and_nothing_is_spent(lab: Lab, machine: Machine) -> None:
    config = lab.config(machine, "ssm")
    machine.sh(FAULTS + NO_REPOSITORIES)
    wait_for("the listener", lambda: machine.sh("ss -Hltn sport = 10250"))

    message = harmless_refusal(machine)

    assert "for 6 reasons" in message
    assert "iptables" in diagnosis_of(message)
    for cause, fix in REASONS.items():
        assert cause in diagnosis_of(message)
        assert fix in fix_of(message)
    debug = machine.run("nodegraft", "debug", "-c", CONFIG_PATH, "-o", "json", check=False)
    (check,) = (each for each in json.loads(debug.stdout)["checks"] if each["name"] == "preflight")
    assert check["result"] == "fail"
    assert all(cause in check["detail"] for cause in REASONS)
    assert init(machine, "--dry-run", "--skip=preflight")["changes"]
    assert slots_used(lab, config) == 0


def test_a_package_that_the_repositories_lack(lab: Lab, machine: Machine) -> None:
    config = lab.config(machine, "ssm")
    machine.sh(NO_REPOSITORIES)
    diagnosis = diagnosis_of(harmless_refusal(machine))
    assert "cannot install the packages iptables" in diagnosis
    assert "E: " in diagnosis
    assert slots_used(lab, config) == 0


def test_a_network_inside_the_service_cidr_is_warned_of(lab: Lab, machine: Machine) -> None:
    lab.config(machine, "iam-ra")
    machine.sh(f"ip link add guests up type bridge; ip address add {at.SERVICES[1]}/24 dev guests")
    said = machine.run(*init_command("--dry-run")).stderr
    assert f"{at.SERVICES} overlaps a network of this machine: guests" in said


@pytest.mark.preinstalled
def test_a_machine_with_no_dns_server_and_reserved_cpus_runs_pods(
    lab: Lab, machine: Machine
) -> None:
    services = ("ssm", "rolesanywhere", "sts", "eks", "api.ecr")
    names = [f"{service}.{at.REGION}.amazonaws.com" for service in services]
    names += [at.API_HOST, at.REGISTRY_HOST, at.PAUSE_IMAGE.partition("/")[0]]
    names.append(f"prod-{at.REGION}-starport-layer-bucket.s3.{at.REGION}.amazonaws.com")
    entries = [f"{machine.sh(f'getent ahostsv4 {name}').split()[0]} {name}\n" for name in names]
    machine.write("/etc/hosts", machine.read("/etc/hosts") + "".join(entries))
    machine.write("/etc/resolv.conf", "")

    joined = join(lab, machine, kubelet={"config": {"reservedSystemCPUs": "0"}})

    assert joined.kubelet_settings()["reservedSystemCPUs"] == "0"
    lab.cluster.run_pod(joined.name)


def test_a_name_that_only_the_c_library_knows(lab: Lab, machine: Machine) -> None:
    lab.config(machine, "iam-ra")
    # As mDNS or sssd would answer.
    getent = f"""#!/bin/sh\n[ "$3" != {at.API_HOST} ] || echo "{at.API} STREAM $3"\n"""
    machine.write("/usr/local/sbin/getent", getent, 0o755)
    with machine.traffic.break_name(at.API_HOST, "nxdomain"):
        assert init(machine, "--dry-run")["changes"]
        machine.run("rm", "/usr/local/sbin/getent")
        assert "no such name" in harmless_refusal(machine, "--dry-run")
