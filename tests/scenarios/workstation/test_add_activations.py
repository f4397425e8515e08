"""`add`, `remove` and `cloud-init` with `--cluster`, and exactly the manual's IAM policy."""

import re
import signal
import time

import pytest

from fake_aws.control import Activation
from lab import addresses as at
from lab.host import CLUSTER_VERSION
from lab.nodeconfig import install_cni
from lab.product import product_binary
from lab.vpc import plan
from lab.vpc.bare import BareLab
from support.cloud_init import ready_node, seed
from support.driver import refusal
from support.setup import Laptop, least_policy
from support.workstation import as_admin, start_as_admin

pytestmark = pytest.mark.full

CLUSTER = f"--cluster={at.CLUSTER}"
ARM64 = (183).to_bytes(2, "little")
"""ELF's number for it, which stands at offset 18."""


@pytest.fixture(scope="module")
def laptop(bare: BareLab) -> Laptop:
    """Its cluster is routed, and has a second stored build that only claims to be for arm64."""
    laptop = Laptop.at_site(bare, "a", "none")
    laptop.assume_role("operator", least_policy())
    assert "nodegraft setup" in refusal(laptop.machine, "add", CLUSTER, "--host=nowhere")
    binary = product_binary().read_bytes()
    laptop.machine.write("/root/arm64", binary[:18] + ARM64 + binary[20:])
    ranges = (f"--node-cidr={plan.SITES}", f"--pod-cidr={plan.SITE_PODS}")
    laptop.setup("--yes", "--grant-admin", "--no-addons", "--no-overlay", "--binary=arm64", *ranges)
    return laptop


def named(lab: BareLab, host: str | None) -> list[Activation]:
    return [each for each in lab.aws.activations() if each.instance_name == host]


def test_one_activation_serves_one_host_once(bare: BareLab, laptop: Laptop) -> None:
    server = bare.new_machine("one", site="a", preinstalled=CLUSTER_VERSION)
    install_cni(server)
    add = ("add", CLUSTER, "--host=one")
    assert "never newer" in refusal(laptop.machine, *add, "--kubernetes-version=1.99")
    assert as_admin(laptop.machine, *add, "--dry-run")[0][0]["result"] == "planned"
    assert named(bare, "one") == []

    [row], log = as_admin(laptop.machine, *add)
    assert row["result"] == "Ready", log
    [used] = named(bare, "one")
    assert (used.limit, used.registrations, used.deleted) == (1, 1, True)
    assert used.tags["EKSClusterARN"].endswith(f":cluster/{at.CLUSTER}")
    assert 0 < used.expires - time.time() <= 600
    assert used.code not in log + server.journal() + server.read("/etc/nodegraft/config.yaml")

    laptop.machine.write("/root/more.yaml", "spec: {node: {labels: {tier: db}}}")
    for flags in (("-c", "more.yaml"), ()):
        assert as_admin(laptop.machine, *add, *flags)[0][0]["name"] == row["name"]
        assert bare.cluster.find("node", row["name"])["metadata"]["labels"]["tier"] == "db"
    assert named(bare, "one") == [used]

    [removed], _ = as_admin(laptop.machine, "remove", "--host=one")
    assert removed["message"] == "its Node is deleted"
    assert bare.cluster.find("node", row["name"]) is None


def test_an_activation_is_withdrawn_even_if_the_interruption_beats_its_reply(
    bare: BareLab, laptop: Laptop
) -> None:
    server = bare.new_machine("two", site="a", preinstalled=CLUSTER_VERSION)
    # The host must not get as far as its registration, whichever comes first.
    blocked = bare.aws.add_fault("RegisterManagedInstance", "deny", times=None)
    late = bare.aws.add_fault("CreateActivation", "apply-then-hold")
    with start_as_admin(laptop.machine, "add", CLUSTER, "--host=two") as command:
        bare.aws.wait_for_fault(late)
        command.send_signal(signal.SIGINT)
        bare.aws.remove_fault(late)
        assert "interrupted" in command.communicate(timeout=60)[1]
    bare.aws.remove_fault(blocked)
    assert [each.deleted for each in named(bare, "two")] == [True]

    denied = bare.aws.add_fault("CreateActivation", "deny")
    [row], _ = as_admin(laptop.machine, "add", CLUSTER, "--host=two")
    bare.aws.remove_fault(denied)
    assert "iam:PassRole" in row["error"]["fix"]
    assert server.sh("find /usr/bin -name '.nodegraft-job-*'") == ""


def test_another_architecture_gets_the_stored_build(bare: BareLab, laptop: Laptop) -> None:
    server = bare.new_machine("three", site="a")
    server.write("/usr/local/bin/uname", "#!/bin/sh\necho aarch64\n", 0o755)
    record = "#!/bin/sh\n/usr/bin/sha256sum | tee /root/received\n"
    server.write("/usr/local/bin/sha256sum", record, 0o755)
    as_admin(laptop.machine, "add", CLUSTER, "--host=three", "--dry-run")
    assert server.sh("cat /root/received") == laptop.machine.sh("sha256sum </root/arm64")


def test_user_data_needs_no_file_and_no_url(bare: BareLab, laptop: Laptop) -> None:
    printed = laptop.machine.run("nodegraft", "cloud-init", CLUSTER, "--count=2")
    [made] = named(bare, None)
    assert (made.limit, round((made.expires - time.time()) / 3600)) == (2, 24)
    assert re.search(f"aws ssm delete-activation .* --activation-id {made.id}", printed.stderr)
    assert "temporary AWS keys" in printed.stderr
    assert made.code not in printed.stderr

    machine = bare.new_machine("four", site="a", preinstalled=CLUSTER_VERSION)
    install_cni(machine)
    seed(machine, printed.stdout)
    machine.run("rm", "-f", "/usr/bin/nodegraft")
    machine.reboot()
    ready_node(bare, machine)
    assert [each.registrations for each in named(bare, None)] == [1]
