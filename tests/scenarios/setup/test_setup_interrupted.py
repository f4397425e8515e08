"""A `setup` that is killed, or that AWS fails, is finished by running it again."""

import subprocess

import pytest

from lab import addresses as at
from lab.host import wait_for
from lab.vpc.bare import BareLab
from support.setup import SETUP, STACK, Laptop, account_state, least_policy

pytestmark = pytest.mark.full

FLAGS = ("--yes", "--grant-admin")


@pytest.fixture(scope="module")
def laptop(bare: BareLab) -> Laptop:
    laptop = Laptop.at_site(bare, "a")
    laptop.assume_role("operator", least_policy())
    return laptop


def kill_after(laptop: Laptop, operation: str, *flags: str) -> None:
    """AWS carries the call out, and its answer never arrives."""
    aws = laptop.lab.aws
    fault = aws.add_fault(operation, "apply-then-hold", client=laptop.machine.source_address)
    with laptop.machine.spawn(*SETUP, *flags) as command:
        try:
            aws.wait_for_fault(fault, timeout=300)
        finally:
            command.kill()
            aws.remove_fault(fault)
            print(operation, *command.communicate(), sep="\n")


def test_kills_after_each_kind_of_change(bare: BareLab, laptop: Laptop) -> None:
    before = account_state(bare)
    for operation in (
        *("CreateStack", "PutObject", "UpdateStack", "CreateAccessEntry"),
        *("AssociateAccessPolicy", "UpdateClusterConfig", "UpdateStack"),
    ):
        kill_after(laptop, operation, *FLAGS)
    assert "pass their checks" in laptop.setup(*FLAGS).stdout
    assert bare.aws.cluster(at.CLUSTER)["remote_node_cidrs"] == ["10.200.0.0/20"]

    first = {each.id for each in bare.aws.network().instances}
    kill_after(laptop, "UpdateStack", "--yes", "--replace-hubs")
    kill_after(laptop, "UpdateStack", "--yes")
    laptop.setup("--yes")
    second = {each.id for each in bare.aws.network().instances}
    assert len(second) == 2
    assert second.isdisjoint(first)

    for operation in (
        *("UpdateStack", "DeleteRoute", "UpdateClusterConfig"),
        *("DeleteAccessEntry", "DeleteObject", "DeleteStack"),
    ):
        kill_after(laptop, operation, "--remove", "--yes")
    laptop.setup("--remove", "--yes")
    assert account_state(bare) == before


def test_what_aws_fails_is_named_and_the_next_run_goes_on(bare: BareLab, laptop: Laptop) -> None:
    before = account_state(bare)

    def failure(*flags: str) -> str:
        result = laptop.setup(*flags, check=False)
        assert result.returncode == 1, result.stderr
        return result.stderr[result.stderr.index("error: ") :]

    bare.aws.fail_resource("Hub2Address", "The maximum number of addresses has been reached")
    assert "maximum number of addresses" in failure(*FLAGS)
    bare.aws.fail_cluster_update(at.CLUSTER, "No room for the rules")
    assert "No room for the rules" in failure(*FLAGS)
    bare.aws.fail_resource("Hub1Instance", "Insufficient capacity")
    assert "Insufficient capacity" in failure(*FLAGS)
    assert "pass their checks" in laptop.setup(*FLAGS).stdout

    bare.aws.fail_resource("HubGroup", "It has a dependent object")
    assert "dependent object" in failure("--remove", "--yes")
    assert "--remove" in laptop.refusal(*FLAGS)
    laptop.setup("--remove", "--yes")
    assert account_state(bare) == before


def test_a_stack_that_was_deleted_by_hand_is_still_cleaned_up_after(
    bare: BareLab, laptop: Laptop
) -> None:
    before = account_state(bare)
    laptop.setup(*FLAGS)
    command = bare.aws_command("aws", "cloudformation", "delete-stack", "--stack-name", STACK)
    subprocess.run(command, check=True)
    wait_for("the full bucket to stop it", lambda: laptop.stack().status == "DELETE_FAILED")
    laptop.setup("--remove", "--yes")
    assert account_state(bare) == before
