"""A newcomer types the guides' commands on a laptop, and sees what the guides show.

The pages follow one cluster's life, in the order of this file.
"""

import shutil

import pytest

from lab.host import TESTS
from lab.machine import Machine
from lab.vpc.bare import BareLab
from lab.workstation import KUBECONFIG
from support.manual import follow, follow_guide, install_kubectl, steps_of
from support.setup import Laptop

pytestmark = pytest.mark.full
PAGES = ("docs/eks.md", "docs/operations.md", "docs/fleet.md")
PAGES_WITH_KUBECTL = ("docs/node-groups.md", "docs/autonomy.md", "docs/monitoring.md")


@pytest.fixture(scope="module")
def laptop(bare: BareLab) -> Machine:
    """Its site has the bare machine that the guides name."""
    machine = Laptop.at_site(bare, "leeds").machine
    bare.new_machine("till-1", site="leeds")
    return machine


@pytest.mark.parametrize("page", PAGES)
def test_each_command_prints_what_the_guide_shows(laptop: Machine, page: str) -> None:
    follow_guide(laptop, page)


def test_the_guides_that_use_kubectl(bare: BareLab, laptop: Machine) -> None:
    """The guide to a fleet has ended with the node's removal, so it joins again."""
    install_kubectl(laptop)
    laptop.write(KUBECONFIG, bare.cluster.kubeconfig_for("reader", "system:masters"), 0o600)
    shutil.copy(TESTS.parent / "packaging/monitoring/rbac.yaml", laptop.root / "root")
    (join,) = (step for step in steps_of(PAGES[0]) if step.command.startswith("nodegraft add"))
    follow(laptop, join)
    for page in PAGES_WITH_KUBECTL:
        follow_guide(laptop, page)


def test_the_guide_to_provisioning(bare: BareLab, laptop: Machine) -> None:
    for name in ("rack-1", "rack-2"):
        bare.new_machine(name, site="leeds")
    for section in ("Over SSH", "With cloud-init"):
        follow_guide(laptop, f"docs/provisioning.md#{section}")


def test_the_readme_shows_steps_of_the_guide() -> None:
    guide = {step.command: "\n".join(step.shown) for step in steps_of(PAGES[0])}
    steps = steps_of("README.md")
    assert steps
    for step in steps:
        assert step.lines_missing_from(guide[step.command]) == []
