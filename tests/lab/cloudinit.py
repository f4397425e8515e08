"""User data for a machine that has cloud-init, by its NoCloud data source."""

from lab.machine import Machine

SEED = "/var/lib/cloud/seed/nocloud"
ONLY_THE_SEED = "datasource_list: [NoCloud]\nnetwork: {config: disabled}\n"
OUTPUT = "/var/log/cloud-init-output.log"


def write_seed(machine: Machine, instance: str, user_data: str) -> None:
    """cloud-init runs it at the next boot, and never again for that instance ID."""
    machine.write("/etc/cloud/cloud.cfg.d/90-lab.cfg", ONLY_THE_SEED)
    machine.write(f"{SEED}/meta-data", f"instance-id: {instance}\n")
    machine.write(f"{SEED}/user-data", user_data, 0o600)
