"""What `setup` finds out, or asks, before it makes anything."""

from collections.abc import Iterator

import pytest

from fake_aws.network import PrefixList
from lab import addresses as at
from lab import workstation
from lab.product import previous_binary
from lab.vpc import plan
from lab.vpc.bare import BareLab
from support.driver import refusal
from support.setup import SETUP, Laptop, least_policy
from support.workstation import on_terminal

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def own_laptop(bare: BareLab) -> Laptop:
    return Laptop.at_site(bare, "a")


@pytest.fixture
def laptop(bare: BareLab, own_laptop: Laptop) -> Iterator[Laptop]:
    yield own_laptop
    workstation.use_aws_keys(own_laptop.machine, bare.aws.admin_credentials())
    bare.endpoint.set_public_access_cidrs("0.0.0.0/0")
    bare.endpoint.set_access("both")
    assert own_laptop.changes() == []


def test_a_dry_run_shows_the_plan_by_name_or_by_arn(bare: BareLab, laptop: Laptop) -> None:
    shown = laptop.setup("--dry-run").stdout
    for each in ("10.200.0.0/20", "10.208.0.0/12", *plan.TABLES, plan.SECOND_TABLE, "AWS bills"):
        assert each in shown
    arn = shown.split()[1]
    no_profile = {"AWS_CONFIG_FILE": "/dev/null"}
    by_arn = laptop.machine.run(*SETUP[:-1], arn, "--dry-run", env=no_profile)
    assert by_arn.stdout == shown
    by_name = laptop.machine.run(*SETUP, "--dry-run", env=no_profile, check=False)
    assert "cannot tell the cluster's region" in by_name.stderr

    bare.aws.set_page_size(1)
    try:
        assert laptop.setup("--dry-run").stdout == shown
    finally:
        bare.aws.set_page_size(None)


def test_it_asks_and_takes_nothing_but_a_yes(laptop: Laptop) -> None:
    assert "--yes" in laptop.refusal()
    terminal = on_terminal(laptop.machine, " ".join(SETUP))
    assert "AWS bills" in terminal.read_until("Go ahead? [y/N] ")
    terminal.type("")
    code, rest = terminal.finish()
    assert code == 1
    assert "nothing has been changed" in rest


def test_a_range_in_a_routed_prefix_list_is_taken(bare: BareLab, laptop: Laptop) -> None:
    sites = PrefixList("pl-0123456789abcdef0", ["10.200.0.0/16"])
    bare.aws.put_prefix_list(sites)
    bare.aws.set_route(plan.SECOND_TABLE, sites.id, plan.TRANSIT_GATEWAY)
    try:
        assert "10.201.0.0/20" in laptop.setup("--dry-run").stdout
        assert plan.SECOND_TABLE in laptop.refusal("--yes", "--node-cidr", "10.200.0.0/20")
    finally:
        bare.aws.set_route(plan.SECOND_TABLE, sites.id, None)


@pytest.mark.parametrize(
    "lacking", [{"ec2:RunInstances", "iam:DeleteRole"}, {"ec2:DescribeVpcs", "s3:PutObject"}]
)
def test_every_missing_permission_is_named(laptop: Laptop, lacking: set[str]) -> None:
    policy = least_policy()
    for statement in policy["Statement"]:
        statement["Action"] = [each for each in statement["Action"] if each not in lacking]
    laptop.assume_role("short", policy)
    message = laptop.refusal("--yes", "--grant-admin")
    assert all(each in message for each in lacking), message
    assert "ec2:AllocateAddress" not in message


def test_yes_implies_no_consent(bare: BareLab, laptop: Laptop) -> None:
    role = laptop.assume_role("operator", least_policy())
    mode = bare.aws.cluster(at.CLUSTER)["authentication_mode"]
    bare.aws.change_cluster(at.CLUSTER, authentication_mode="CONFIG_MAP")
    try:
        message = laptop.refusal("--yes")
    finally:
        bare.aws.change_cluster(at.CLUSTER, authentication_mode=mode)
    for each in (role, "--grant-admin", "--change-authentication-mode"):
        assert each in message


def test_an_api_server_out_of_reach_is_named(bare: BareLab, laptop: Laptop) -> None:
    bare.endpoint.set_public_access_cidrs("198.51.100.250/32")
    assert "publicAccessCidrs admit only 198.51.100.250/32" in laptop.refusal("--yes")
    bare.endpoint.set_access("private")
    assert "The endpoint is private" in laptop.refusal("--yes")


def test_a_vpc_with_no_public_subnet_is_named(bare: BareLab, laptop: Laptop) -> None:
    bare.aws.set_route(plan.BALANCER_TABLE, "0.0.0.0/0", plan.NAT_GATEWAY)
    try:
        assert "has no public subnet" in laptop.refusal("--yes")
    finally:
        bare.aws.set_route(plan.BALANCER_TABLE, "0.0.0.0/0", plan.INTERNET_GATEWAY)


def test_what_ec2_would_not_launch_is_named(bare: BareLab, laptop: Laptop) -> None:
    assert "offers no t3.smal in" in laptop.refusal("--yes", "--instance-type", "t3.smal")
    assert "has no image" in laptop.refusal("--yes", "--ami", "ami-0123456789abcdef0")
    assert "is for arm64" in laptop.refusal("--yes", "--ami", bare.aws.publish_image("arm64"))


def test_a_binary_of_another_release_is_not_stored(laptop: Laptop) -> None:
    laptop.machine.write("/root/old", previous_binary().read_bytes())
    assert "it is not nodegraft" in laptop.refusal("--yes", "--binary", "/root/old")


def test_another_accounts_arn_removes_nothing(laptop: Laptop) -> None:
    arn = f"arn:aws:eks:{at.REGION}:999999999999:cluster/gone"
    assert "belong to the account" in refusal(laptop.machine, "setup", "--cluster", arn, "--remove")
