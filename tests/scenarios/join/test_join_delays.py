"""AWS takes a while to honour what is new, and one `init` is enough all the same."""

import secrets
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fake_aws.control import Delays
from lab import addresses as at
from lab.host import run, wait_for
from lab.instance import Lab
from lab.machine import Machine
from support.driver import init

UNTIL_RELEASED = 3600


@pytest.mark.preinstalled
def test_a_late_first_role_token_and_a_late_access_entry_are_waited_for(
    lab: Lab, machine: Machine
) -> None:
    role = lab.aws.put_role(f"late-{secrets.token_hex(4)}")
    lab.config(machine, "ssm", role=role)
    entry = (f"--cluster-name={at.CLUSTER}", f"--principal-arn={role}", "--type=HYBRID_LINUX")
    began = time.time()

    def has_met(operation: str, error: str) -> bool:
        calls = lab.aws.calls(since=began, client=machine.source_address)
        return any(each.operation.endswith(operation) and each.error == error for each in calls)

    with ThreadPoolExecutor() as pool:
        try:
            lab.aws.set_delays(Delays(access=UNTIL_RELEASED, registration=UNTIL_RELEASED))
            run(*lab.aws_command("aws", "eks", "create-access-entry", *entry))
            joining = pool.submit(init, machine)
            wait_for("SSM to refuse", lambda: has_met("RoleToken", "InvalidInstanceId"), 120)
        finally:
            lab.aws.set_delays(Delays())
        try:
            wait_for("the API server to refuse", lambda: has_met("ListAccessEntries", ""), 60)
            lab.aws.add_access_entry(at.CLUSTER, role)
            assert joining.result()["status"] == "Ready"
        finally:
            lab.aws.remove_access_entry(at.CLUSTER, role)
