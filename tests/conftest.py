"""The fixtures of every scenario: a lab, and fresh machines in it."""

import os
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from lab.baseline import Baseline
from lab.fleet import Fleet
from lab.host import CLUSTER_VERSION, LabError
from lab.instance import LABS, Lab, erase
from lab.kinds import open_lab
from lab.machine import Machine
from lab.vpc.bare import BareLab
from lab.vpc.instance import VpcLab
from support.assertions import booted_machine
from support.driver import STATE_DIRECTORY
from support.fake_peer import FakePeer, enrol_fake_peer
from support.node import ManagedNode, joined_for_module
from support.overlay_cluster import OverlayCluster

JOURNAL_LINES = 150
FOLDER_ORDER = (
    "release",
    "setup",
    "crashes",
    "upgrade",
    "hub",
    "workstation",
    "*",
    "gateway",
    "join",
)
"""The longest files go first and the shortest last, so that the workers end together. The lab with
a VPC runs from its first use to the end, and so starts late."""
FLEET = pytest.StashKey[Fleet]()


def pytest_configure(config: pytest.Config) -> None:
    """The labs of a run share their disk images, unless LAB names one that outlasts the run."""
    if os.environ.get("LAB"):
        return
    is_worker = hasattr(config, "workerinput")
    images = LABS / f"pytest-{os.getppid() if is_worker else os.getpid()}-images"
    Lab.shared_images = images
    if not is_worker:
        config.add_cleanup(lambda: erase(images))


def remove_labs_of_killed_runs() -> None:
    for directory in LABS.glob("pytest-*"):
        owner = re.fullmatch(r"pytest-(\d+)(-\w+)?", directory.name)
        if owner and not Path("/proc", owner[1]).exists():
            open_lab(directory.name).down()


def for_session[L: Lab](kind: type[L], suffix: str = "") -> Iterator[L]:
    """A lab for each worker. With LAB set, all use that one, and it stays up afterwards."""
    if name := os.environ.get("LAB"):
        shared = kind(name + suffix, volatile=True)
        shared.up()
        yield shared
        return
    remove_labs_of_killed_runs()
    own = kind(f"pytest-{os.getpid()}{suffix}", volatile=True)
    own.up()
    yield own
    own.down()


@pytest.fixture(scope="session")
def workers_lab() -> Iterator[Lab]:
    yield from for_session(Lab)


@pytest.fixture(scope="module")
def lab(workers_lab: Lab) -> Iterator[Lab]:
    """Each file leaves it as it found it. A lab that LAB names is not ours to clean."""
    if os.environ.get("LAB"):
        yield workers_lab
        return
    baseline = Baseline.take(workers_lab)
    yield workers_lab
    unrestored = baseline.restore()
    assert not unrestored, "this file has changed the lab for those after it"


@pytest.fixture(scope="session")
def vpc() -> Iterator[VpcLab]:
    yield from for_session(VpcLab, "-vpc")


@pytest.fixture(scope="module")
def sites(vpc: VpcLab) -> Iterator[OverlayCluster]:
    """What `mesh` is, in the lab with a VPC."""
    with ExitStack() as cleanup:
        yield OverlayCluster(Fleet(vpc, cleanup))


@pytest.fixture(scope="module")
def bare() -> Iterator[BareLab]:
    """A cluster that nobody has prepared. Each file gets a new one."""
    yield from for_session(BareLab, "-bare")


@pytest.fixture
def new_machine(lab: Lab, request: pytest.FixtureRequest) -> Iterator[Fleet]:
    version = CLUSTER_VERSION if request.node.get_closest_marker("preinstalled") else None
    with ExitStack() as cleanup:
        request.node.stash[FLEET] = fleet = Fleet(lab, cleanup, version)
        yield fleet


@pytest.fixture
def machine(new_machine: Fleet) -> Machine:
    return new_machine()


@pytest.fixture(scope="module")
def shared_machine(lab: Lab) -> Iterator[Machine]:
    with booted_machine(lab) as machine:
        yield machine


@pytest.fixture
def unjoined(shared_machine: Machine) -> Machine:
    """Without the SSM registration that an earlier refusal may have left."""
    shared_machine.run("rm", "-rf", STATE_DIRECTORY)
    return shared_machine


@pytest.fixture(scope="module")
def shared_node(lab: Lab) -> Iterator[ManagedNode]:
    with joined_for_module(lab) as node:
        yield node


@pytest.fixture
def managed_node(shared_node: ManagedNode) -> Iterator[ManagedNode]:
    """A healthy node that the tests of one module share, and may damage."""
    yield shared_node
    shared_node.restore()


@pytest.fixture(scope="module")
def mesh(lab: Lab) -> Iterator[OverlayCluster]:
    """Nodes on the overlay, which the tests of one module share."""
    with ExitStack() as cleanup:
        yield OverlayCluster(Fleet(lab, cleanup))


@pytest.fixture
def new_fake_peer(lab: Lab) -> Iterator[Callable[[], FakePeer]]:
    with ExitStack() as cleanup:
        yield lambda: enrol_fake_peer(lab, cleanup)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """A file's tests share machines, so they stay in one worker. So do all that need the VPC."""
    for item in items:
        group = "gateway" if item.path.parent.name == "gateway" else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))

    def position(item: pytest.Item) -> int:
        folder = item.path.parent.name
        return FOLDER_ORDER.index(folder) if folder in FOLDER_ORDER else FOLDER_ORDER.index("*")

    items.sort(key=position)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Show the end of each machine's journal with a failure, since the machine will be gone."""
    report = yield
    if report.failed and report.when == "call" and FLEET in item.stash:
        for each in item.stash[FLEET].made:
            with suppress(LabError):
                tail = each.journal().splitlines()[-JOURNAL_LINES:]
                report.sections.append((f"journal of {each.name}", "\n".join(tail)))
    fixtures = getattr(item, "funcargs", {})
    reporter = fixtures.get("mesh") or fixtures.get("sites") or fixtures.get("bare")
    if report.failed and reporter:
        for title, text in reporter.report().items():
            report.sections.append((title, "\n".join(text.splitlines()[-JOURNAL_LINES:])))
    return report
