"""The image and the chart, under real skopeo and real helm. The tests with a lab run in order."""

import json
import os
import shutil
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
import yaml

from lab import addresses as at
from lab.assets.cache import cached, sha256
from lab.assets.debian import build_tools
from lab.host import ARCH, CLUSTER_VERSION, FOREIGN_ARCH, TESTS, LabError, run, write
from lab.hub import HubSettings
from lab.instance import Lab
from lab.process import Daemon
from lab.product import product_binary
from support.builds import PACKAGING, version_of
from support.groups import Group
from support.node import ManagedNode, join_managed

pytestmark = pytest.mark.full

NAMESPACE = "--namespace=nodegraft-system"
SOURCE = TESTS.parent / "agent/cluster/src/node-groups.yaml"
PORT = 5000
REPOSITORY = f"{at.REGISTRY_HOST}:{PORT}/nodegraft"
WITH_IMAGE = f"--set=image.repository={REPOSITORY}"
TIMEOUT = 300


class LabWithoutHub(Lab):
    def _boot_machines(self, product: Path, settings: HubSettings) -> None:
        pass

    def _set_up_machines(self) -> None:
        pass


@dataclass(frozen=True)
class Dist:
    directory: Path
    version: str

    @property
    def image(self) -> Path:
        return self.directory / f"nodegraft-image-{self.version}.tar"

    @property
    def chart(self) -> Path:
        return self.directory / f"nodegraft-controller-{self.version}.tgz"


def build_image(directory: Path) -> None:
    """Any static program will do for the architecture that does not run here."""
    foreign = cached(build_tools) / f"busybox-{FOREIGN_ARCH}/bin/busybox"
    run("env", "LEVEL=1", PACKAGING / "image", directory, product_binary(), foreign)


@pytest.fixture(scope="module")
def dist(tmp_path_factory: pytest.TempPathFactory) -> Dist:
    directory = tmp_path_factory.mktemp("dist")
    build_image(directory)
    run(PACKAGING / "chart", directory, product_binary())
    return Dist(directory, version_of(product_binary()))


@pytest.fixture(scope="module")
def lab() -> Iterator[Lab]:
    own = LabWithoutHub(f"pytest-{os.getpid()}-chart", volatile=True)
    own.up()
    yield own
    own.down()


@pytest.fixture(scope="module")
def digest(lab: Lab, dist: Dist) -> str:
    """That of the image, once it has been pushed to a registry."""
    directory = lab.directory / "registries"
    identity = lab.key_pair("internet")
    address = f"{at.REGISTRY}:{PORT}"
    tls = {"certificate": identity.certificate, "key": identity.key}
    storage = {"filesystem": {"rootdirectory": directory / "own"}}
    config = {"version": "0.1", "storage": storage, "http": {"addr": address, "tls": tls}}
    file = write(directory / "own.json", json.dumps(config, default=str))
    registry = Daemon(directory / "own.pid")
    registry.start(*lab.cloud.command(lab.assets.registry_binary, "serve", file))
    lab.cloud.wait_for_listener(registry, address)
    # The host knows the registry by its address alone, which the certificate does not name.
    flags = ("--all", "--dest-tls-verify=false", f"--digestfile={directory}/digest")
    places = (f"oci-archive:{dist.image}", f"docker://{address}/nodegraft:{dist.version}")
    run_beside(lab, "skopeo", "copy", *flags, *places)
    return (directory / "digest").read_text()


@pytest.fixture(scope="module")
def node(lab: Lab) -> ManagedNode:
    return join_managed(lab, lab.new_machine("one", preinstalled=CLUSTER_VERSION))


def run_beside(lab: Lab, tool: str, *arguments: str | Path) -> None:
    """As the administrator, beside the control plane and with none of the host's settings."""
    program = shutil.which(tool)
    assert program, "run `tests/bin/setup --full` first"
    variables = (f"KUBECONFIG={lab.cluster.kubeconfig}", f"HOME={lab.directory}/home")
    lab.cloud.run("env", "-i", *variables, program, *arguments)


def install(lab: Lab, chart: Path, *flags: str) -> None:
    common = (NAMESPACE, WITH_IMAGE, "--wait", f"--timeout={TIMEOUT}s")
    try:
        run_beside(lab, "helm", "upgrade", "--install", "fleet", chart, *common, *flags)
    except LabError as error:
        error.add_note(lab.kubectl(NAMESPACE, "describe", "pods").stdout)
        raise


def uninstall(lab: Lab) -> None:
    run_beside(lab, "helm", "uninstall", "fleet", NAMESPACE, "--wait")


def rendered(dist: Dist, *flags: str) -> list[Any]:
    printed = run("helm", "template", "fleet", dist.chart, NAMESPACE, WITH_IMAGE, *flags)
    return [each for each in yaml.safe_load_all(printed) if each]


def controller_pods(lab: Lab) -> set[str]:
    return set(lab.kubectl(NAMESPACE, "get", "pods", "--output=name").stdout.split())


def label_arrives(node: ManagedNode, value: str) -> None:
    group = Group(node.lab.cluster, "all")
    group.apply(nodeSelector={}, config={"node": {"labels": {"tier": value}}})
    assert group.wait_until_ready(TIMEOUT)["current"] == 1
    assert node.node()["metadata"]["labels"]["tier"] == value


def test_the_image_is_for_both_architectures_and_comes_out_the_same(
    dist: Dist, tmp_path: Path
) -> None:
    for arch in (ARCH, FOREIGN_ARCH):
        inspect = ("skopeo", f"--override-arch={arch}", "inspect", "--config")
        config = json.loads(run(*inspect, f"oci-archive:{dist.image}:{dist.version}"))
        assert (config["architecture"], config["config"]["User"]) == (arch, "65532:65532")
    checked = run("env", f"--chdir={dist.directory}", "sha256sum", "--check", "SHA256SUMS")
    assert checked.splitlines() == [f"{each.name}: OK" for each in (dist.chart, dist.image)]

    build_image(tmp_path)
    assert sha256(tmp_path / dist.image.name) == sha256(dist.image)
    with pytest.raises(LabError, match="linked dynamically"):
        run("env", "VERSION=1.0.0", PACKAGING / "image", tmp_path, "/usr/bin/env")


def test_the_chart_holds_the_hubs_objects_unchanged(dist: Dist) -> None:
    objects = rendered(dist)
    for each in objects:
        del each["metadata"]["labels"]
        each["metadata"].pop("annotations", None)
    assert [each for each in yaml.safe_load_all(SOURCE.read_text()) if each not in objects] == []
    alone = rendered(dist, "--set=manifest.install=false")
    assert sorted(each["kind"] for each in alone) == ["Deployment", "ServiceAccount"]


def test_the_values_reach_the_pod(dist: Dist, tmp_path: Path) -> None:
    placement = {
        "imagePullSecrets": [{"name": "registry"}],
        "tolerations": [{"key": "system", "operator": "Exists"}],
        "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": []}},
        "priorityClassName": "high",
    }
    values = {**placement, "image": {"tag": "1.10"}, "podLabels": {"team": "yes"}}
    file = write(tmp_path / "values.json", json.dumps(values))
    objects = rendered(dist, f"--values={file}")
    (pod,) = (each["spec"]["template"] for each in objects if each["kind"] == "Deployment")
    assert {key: pod["spec"][key] for key in placement} == placement
    assert pod["metadata"]["labels"]["team"] == "yes"
    assert pod["spec"]["containers"][0]["image"] == f"{REPOSITORY}:1.10"


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--namespace=default", "use --namespace nodegraft-system"),
        ("--set=image.repository=", "image.repository is not set"),
        ("--set=image.digest=latest", "does not match pattern"),
        ("--set=replicaCount=3", "replicaCount"),
        ("--kube-version=1.29.9-eks-1", "requires kubeVersion"),
    ],
)
def test_wrong_values_are_refused(dist: Dist, flag: str, words: str) -> None:
    with pytest.raises(LabError) as refusal:
        rendered(dist, flag)
    assert words in str(refusal.value).partition("\n")[2]


@pytest.mark.usefixtures("digest")
def test_an_earlier_chart_installs_and_leads_a_group(
    lab: Lab, dist: Dist, node: ManagedNode, tmp_path: Path
) -> None:
    """It differs in its CRD, which has no `spec.reboot`."""
    with tarfile.open(dist.chart) as archive:
        archive.extractall(tmp_path, filter="data")
    chart = tmp_path / "nodegraft-controller"
    crd, *others = yaml.safe_load_all(SOURCE.read_text())
    schema = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    del schema["properties"]["spec"]["properties"]["reboot"]
    write(chart / SOURCE.name, yaml.safe_dump_all([crd, *others]))

    lab.kubectl("create", "namespace", "nodegraft-system")
    restricted = "pod-security.kubernetes.io/enforce=restricted"
    lab.kubectl("label", "namespace", "nodegraft-system", restricted)
    install(lab, chart)
    label_arrives(node, "first")
    assert "reboot" not in lab.cluster.find("nodegroup", "all")["spec"]


def test_an_upgrade_brings_its_crd(lab: Lab, dist: Dist, digest: str, node: ManagedNode) -> None:
    install(lab, dist.chart, f"--set=image.digest={digest},image.tag=unknown")
    label_arrives(node, "second")
    assert lab.cluster.find("nodegroup", "all")["spec"]["reboot"] == "Never"


def test_a_rollout_ends_though_it_drains_every_replica(lab: Lab, node: ManagedNode) -> None:
    before = controller_pods(lab)
    group = Group(lab.cluster, "all")
    group.edit(reboot="IfNeeded")
    node.machine.write("/run/reboot-required", "")
    node.machine.wait_for_reboots(1, TIMEOUT)
    group.wait_until_ready(TIMEOUT)
    assert not node.node()["spec"].get("unschedulable")
    assert controller_pods(lab).isdisjoint(before)
    assert node.machine.reboots == 1


def test_uninstall_keeps_the_groups(lab: Lab, dist: Dist, node: ManagedNode) -> None:
    before = lab.cluster.find("nodegroup", "all")["metadata"]["uid"]
    uninstall(lab)
    assert lab.cluster.find("clusterrolebinding", "nodegraft-controller") is None
    install(lab, dist.chart)
    label_arrives(node, "third")
    assert lab.cluster.find("nodegroup", "all")["metadata"]["uid"] == before


def test_it_runs_beside_the_hubs_manifest_only_if_told_to(
    lab: Lab, dist: Dist, node: ManagedNode
) -> None:
    uninstall(lab)
    manifest = run(product_binary(), "hub", "manifest")
    lab.kubectl("apply", "-f", "-", stdin=manifest)
    with pytest.raises(LabError, match="this cluster has the hub's manifest"):
        install(lab, dist.chart)
    install(lab, dist.chart, "--set=manifest.install=false")
    label_arrives(node, "fourth")
