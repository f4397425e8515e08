"""A workstation has what an administrator's laptop has, and reaches its own site alone."""

import configparser
import secrets

from lab import addresses as at
from lab.fleet import Fleet
from lab.instance import Lab
from lab.machine import Machine
from lab.vpc.instance import VpcLab
from lab.workstation import AWS_CONFIG, AWS_CREDENTIALS, KUBECONFIG
from support.driver import refusal


def host_name(workstation: Machine, host: str) -> str:
    return workstation.sh(f"ssh -o BatchMode=yes -o StrictHostKeyChecking=yes {host} hostname")


def assert_kubeconfig_works(machine: Machine) -> None:
    assert "no such Node" in refusal(machine, "remove", "--node=unknown")


def test_it_logs_in_to_the_machines_of_its_site(lab: Lab, new_machine: Fleet) -> None:
    site = f"office-{secrets.token_hex(3)}"
    earlier, elsewhere = new_machine(site=site, nat="hard"), new_machine()
    workstation = new_machine(site=site, workstation=True)
    later = new_machine(site=site)
    for server in (earlier, later):
        assert host_name(workstation, server.name) == server.name
        assert host_name(workstation, server.address) == server.name
    assert not elsewhere.exists("/usr/sbin/sshd")

    earlier.reboot()
    lab.new_machine(later.name, site=site)
    for server in (earlier, later):
        assert host_name(workstation, server.name) == server.name


def test_it_has_the_administrators_credentials(lab: Lab, new_machine: Fleet) -> None:
    workstation = new_machine(nat="easy", workstation=True)
    profiles = configparser.ConfigParser()
    for path in (AWS_CONFIG, AWS_CREDENTIALS):
        profiles.read_string(workstation.read(path))
    keys = lab.aws.admin_credentials()
    assert dict(profiles["default"]) == {
        "region": at.REGION,
        "aws_access_key_id": keys.access_key_id,
        "aws_secret_access_key": keys.secret_access_key,
    }
    assert_kubeconfig_works(workstation)


def test_both_kubeconfigs_work_from_outside_the_vpc(vpc: VpcLab) -> None:
    workstation = vpc.new_machine("laptop", nat="hard", workstation=True)
    try:
        assert_kubeconfig_works(workstation)
        workstation.write(KUBECONFIG, vpc.kubectl("config", "view", "--flatten").stdout, 0o600)
        assert_kubeconfig_works(workstation)
    finally:
        vpc.remove_machine(workstation.name)
