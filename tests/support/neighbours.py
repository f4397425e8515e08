"""A lab whose registry has other projects' images, and their manifests from `PEERS`."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml

from lab import addresses as at
from lab.assets import Assets, build_assets
from lab.assets.neighbours import ImageOf, with_images
from lab.fleet import Fleet
from lab.host import CLUSTER_VERSION, LabError, kubernetes, wait_for
from lab.hub import HubSettings
from lab.instance import Lab
from support.aws_tools import PEERS
from support.driver import init
from support.overlay_cluster import OverlayNode
from support.streams import NetEndpoint

FULL_KUBE_PROXY = "kube-proxy-with-tools"


def peer(name: str) -> Path:
    return Path(PEERS or "", name)


def kubernetes_image(binary: str) -> ImageOf:
    return ImageOf({f"/usr/local/bin/{binary}": kubernetes() / "bin" / binary}, [binary])


@contextmanager
def lab_with(
    purpose: str, images: Mapping[str, ImageOf], hub: HubSettings | None = None
) -> Iterator[Lab]:
    with TemporaryDirectory() as directory:
        extended = with_images(build_assets(), Path(directory), images)

        class ExtendedLab(Lab):
            @property
            def assets(self) -> Assets:
                return extended

        lab = ExtendedLab(f"pytest-{os.getpid()}-{purpose}", volatile=True)
        try:
            lab.up(hub)
            yield lab
        finally:
            lab.down()


def manifest(name: str) -> list[Any]:
    return [each for each in yaml.safe_load_all(peer(name).read_text()) if each]


def only(objects: list[Any], kind: str) -> Any:
    (found,) = (each for each in objects if each["kind"] == kind)
    return found


def use_lab_images(workload: Any, image: str) -> Any:
    """Gives the spec of its pods."""
    pod = workload["spec"]["template"]["spec"]
    for container in (*pod.get("initContainers", []), *pod["containers"]):
        container["image"] = f"{at.REGISTRY_HOST}/{image}"
    return pod


def wait_for_pods(lab: Lab, namespace: str, selector: str, count: int) -> None:
    scope = (f"--namespace={namespace}", f"--selector={selector}")

    def are_ready() -> bool:
        pods = (lab.cluster.find("pods", *scope) or {}).get("items", [])
        conditions = (each for pod in pods for each in pod["status"].get("conditions", []))
        return (
            sum((each["type"], each["status"]) == ("Ready", "True") for each in conditions) == count
        )

    try:
        wait_for(f"the pods {selector}", are_ready, 300)
    except LabError as error:
        error.add_note(lab.kubectl("describe", "pods", *scope, check=False).stdout[-3000:])
        logs = lab.kubectl("logs", *scope, "--all-containers", "--tail=30", check=False)
        error.add_note(logs.stdout + logs.stderr)
        raise


def set_kube_proxy_mode(lab: Lab, mode: str) -> None:
    """In a lab that has the image FULL_KUBE_PROXY."""
    container = "/spec/template/spec/containers/0"
    patch = [
        {
            "op": "add",
            "path": f"{container}/image",
            "value": f"{at.REGISTRY_HOST}/{FULL_KUBE_PROXY}",
        },
        {"op": "add", "path": f"{container}/args/-", "value": f"--proxy-mode={mode}"},
    ]
    daemon_set = ("--namespace=kube-system", "daemonset", "kube-proxy")
    lab.kubectl("patch", *daemon_set, "--type=json", f"--patch={json.dumps(patch)}")


@contextmanager
def nodes_without_cni(lab: Lab) -> Iterator[list[OverlayNode]]:
    """Two, behind different NATs, under a hub whose pod network is `external`."""
    with ExitStack() as cleanup:
        fleet = Fleet(lab, cleanup, CLUSTER_VERSION)
        nodes = []
        for machine in (fleet(nat="easy"), fleet(nat="hard")):
            lab.config(machine, "iam-ra", overlay=True, open_host=False)
            assert init(machine)["status"] == "NotReady"
            nodes.append(OverlayNode(lab, machine, machine.name))
        yield nodes


def reaches(caller: NetEndpoint, address: str, port: int) -> bool:
    connection = caller.dial(address, port, timeout=2)
    if connection:
        connection.close()
    return connection is not None
