"""cyclonus, a NetworkPolicy test suite by other people, on two nodes behind NAT."""

import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

import pytest

from lab import addresses as at
from lab.assets import Assets
from lab.assets.agnhost import with_agnhost
from lab.host import ENVIRONMENT, TESTS
from lab.instance import Lab
from support.aws_tools import PEERS, needs
from support.overlay_cluster import OverlayCluster

CYCLONUS = "cyclonus"
pytestmark = [pytest.mark.full, needs(CYCLONUS)]

RESULTS = TESTS.parent / "target/cyclonus.xml"
NAMESPACES = ("x", "y", "z")
CHANGING_PODS = "action,example,upstream-e2e"
"""Under these tags it creates and relabels pods, and then has no Service address for them."""
BY_SERVICE = "--destination-type=service-ip"
RUNS = {
    "ingress": ((BY_SERVICE, f"--exclude={CHANGING_PODS}", "--include=ingress"), 103),
    "egress": ((BY_SERVICE, f"--exclude={CHANGING_PODS},ingress"), 107),
    "changing-pods": (
        ("--destination-type=pod-ip", "--exclude=", f"--include={CHANGING_PODS}"),
        20,
    ),
}
"""Each run's choice of cases, and their number. It dials addresses, as this lab has no DNS."""
FLAGS = (
    "--server-protocol=TCP,UDP",
    # Kubernetes says that a pod cannot block itself, and cyclonus' model lets it.
    "--ignore-loopback",
    "--job-timeout-seconds=1",
    "--retries=2",
    "--perturbation-wait-seconds=1",
    "--pod-creation-timeout-seconds=180",
    f"--image-registry={at.REGISTRY_HOST}",
)


class AgnhostLab(Lab):
    @property
    def assets(self) -> Assets:
        return with_agnhost(super().assets)


@pytest.fixture(scope="module")
def lab() -> Iterator[Lab]:
    own = AgnhostLab(f"pytest-{os.getpid()}-cyclonus", volatile=True)
    own.up()
    yield own
    own.down()


def nodes_with_its_pods(lab: Lab) -> set[str]:
    pods = lab.cluster.api.call("GET", "/api/v1/pods")["items"]
    return {pod["spec"]["nodeName"] for pod in pods if pod["metadata"]["namespace"] in NAMESPACES}


@pytest.fixture(scope="module")
def suites() -> Iterator[ElementTree.Element]:
    """Takes the JUnit results of each run, and leaves them in one file."""
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.unlink(missing_ok=True)
    root = ElementTree.Element("testsuites")
    yield root
    ElementTree.ElementTree(root).write(RESULTS)


@pytest.mark.parametrize("run", RUNS)
def test_cyclonus_passes_every_case(
    lab: Lab, mesh: OverlayCluster, suites: ElementTree.Element, tmp_path: Path, run: str
) -> None:
    nodes = mesh("easy", "easy/2")
    for node in nodes:
        lab.cluster.wait_until_serving(node.name)
    choice, count = RUNS[run]
    junit = tmp_path / "junit.xml"
    flags = (*FLAGS, *choice, f"--junit-results-file={junit}")
    # Its heap grows with each probe, and by default Go would take twice as much.
    variables = (f"KUBECONFIG={lab.cluster.kubeconfig}", "GOGC=25")
    cyclonus = Path(PEERS or "", CYCLONUS).resolve()
    command = lab.cloud.command("env", *variables, cyclonus, "generate", *flags)
    with RESULTS.with_name(f"cyclonus-{run}.log").open("w") as log:
        subprocess.run(command, env=ENVIRONMENT, stdout=log, stderr=log, check=True)

    results = ElementTree.parse(junit)
    suites.extend(results.iter("testsuite"))
    assert nodes_with_its_pods(lab) == {node.name for node in nodes}
    # It exits with 0 whatever it has found.
    cases = list(results.iter("testcase"))
    assert [case.get("name") for case in cases if case.find("failure") is not None] == []
    assert len(cases) == count
