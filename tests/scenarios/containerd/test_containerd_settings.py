"""The user's containerd settings take effect beside nodegraft's own, and disturb no pod."""

import tomllib
from collections.abc import Iterator
from typing import Any

import pytest

from lab import addresses as at
from lab.instance import Lab
from lab.machine import Machine
from support.driver import differences, init, invocations
from support.joined import JoinedNode, join, joined_node
from support.runtimes import package_of, running_binary

CRI = "io.containerd.grpc.v1.cri"
IMAGES = "io.containerd.cri.v1.images"
RUNTIME = "io.containerd.cri.v1.runtime"


def plugins(machine: Machine) -> Any:
    return tomllib.loads(machine.sh("containerd config dump"))["plugins"]


def container(joined: JoinedNode, pod: str) -> tuple[str, int]:
    [status] = joined.lab.cluster.find("pod", pod)["status"]["containerStatuses"]
    return status["containerID"], status["restartCount"]


@pytest.fixture(scope="module")
def joined(lab: Lab) -> Iterator[JoinedNode]:
    with joined_node(lab) as node:
        yield node


def test_a_setting_restarts_containerd_alone_and_pods_run_on(lab: Lab, joined: JoinedNode) -> None:
    machine = joined.machine
    pod = lab.cluster.run_pod(joined.name, "echo first run >/tmp/mark-$RANDOM$RANDOM")
    lab.cluster.wait_until_serving(joined.name)
    mark = ("exec", pod, "--", "ls", "/tmp")
    before = container(joined, pod), lab.kubectl(*mark).stdout
    units = invocations(machine)

    for settings, downloads in (
        (f'[plugins."{CRI}"]\nmax_concurrent_downloads = 7\n', 7),
        (f'version = 3\n[plugins."{IMAGES}"]\nmax_concurrent_downloads = 9\n', 9),
        ("", 3),
    ):
        joined.edit(**({"containerd": {"config": settings}} if settings else {}))
        assert init(machine)["status"] == "Ready"
        assert differences(units, units := invocations(machine)) == {"containerd"}
        dump = plugins(machine)
        assert dump[IMAGES]["max_concurrent_downloads"] == downloads
        assert dump[IMAGES]["pinned_images"]["sandbox"] == at.PAUSE_IMAGE
        assert dump[RUNTIME]["containerd"]["runtimes"]["runc"]["options"]["SystemdCgroup"]
        assert dump[RUNTIME]["restrict_oom_score_adj"], "the machine's own fragment still counts"
        joined.run_pod()

    assert (container(joined, pod), lab.kubectl(*mark).stdout) == before


@pytest.mark.full
def test_the_distributions_containerd_1_runs_pods_and_a_setting_displaces_no_section(
    lab: Lab, machine: Machine
) -> None:
    settings = f'[plugins."{CRI}"]\nmax_concurrent_downloads = 7\n'
    joined = join(lab, machine, containerd={"source": "distro", "config": settings})

    assert joined.summary["container_runtime"].startswith("containerd://1.")
    dump = plugins(machine)[CRI]
    assert (dump["max_concurrent_downloads"], dump["sandbox_image"]) == (7, at.PAUSE_IMAGE)
    assert dump["containerd"]["runtimes"]["runc"]["options"]["SystemdCgroup"]

    assert package_of(machine, running_binary(machine)) == "containerd"
    assert not machine.traffic.requests(f"{at.GITHUB_HOST}/*")
    assert machine.sh("systemctl is-enabled containerd") == "enabled"
    lab.cluster.run_pod(joined.name, image=at.PRIVATE_IMAGE)
    assert init(machine, "--dry-run") == {"changes": []}


def test_images_are_pulled_through_a_mirror(lab: Lab, joined: JoinedNode) -> None:
    machine = joined.machine
    # The lab's DNS knows neither registry, so only the mirror can supply the image.
    for plugin, registry in ((CRI, "two.lab.test"), (IMAGES, "three.lab.test")):
        section = f'[plugins."{plugin}".registry.mirrors."{registry}"]'
        joined.edit(containerd={"config": f'{section}\nendpoint = ["https://{at.REGISTRY_HOST}"]'})
        init(machine)
        assert registry in plugins(machine)[IMAGES]["registry"]["mirrors"]
        lab.cluster.run_pod(joined.name, image=f"{registry}/busybox")
