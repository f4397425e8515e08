"""MetalLB gives a site a LAN address that stays, beside the built-in pod network."""

from contextlib import ExitStack
from ipaddress import IPv4Address

import pytest

from lab.assets.neighbours import ImageOf
from lab.fleet import Fleet
from lab.host import wait_for
from support.aws_tools import needs
from support.neighbours import (
    lab_with,
    manifest,
    only,
    peer,
    reaches,
    use_lab_images,
    wait_for_pods,
)
from support.overlay_cluster import OverlayCluster
from support.streams import POD_PORT, on_lan

pytestmark = [
    pytest.mark.full,
    needs("metallb-controller", "metallb-speaker", "metallb-native.yaml"),
]

NAMESPACE = "metallb-system"


def custom(kind: str, **spec: object) -> object:
    metadata = {"name": "shop", "namespace": NAMESPACE}
    return {"apiVersion": "metallb.io/v1beta1", "kind": kind, "metadata": metadata, "spec": spec}


def test_a_lan_address_outlasts_the_node_that_announces_it() -> None:
    images = {
        f"metallb-{part}:latest": ImageOf({f"/{part}": peer(f"metallb-{part}")}, [f"/{part}"])
        for part in ("controller", "speaker")
    }
    # This lab's API server cannot call a Service.
    objects = manifest("metallb-native.yaml")
    objects = [each for each in objects if each["kind"] != "ValidatingWebhookConfiguration"]
    use_lab_images(only(objects, "DaemonSet"), "metallb-speaker")
    controller = use_lab_images(only(objects, "Deployment"), "metallb-controller")
    controller["containers"][0]["args"].append("--webhook-mode=disabled")

    with lab_with("metallb", images) as lab, ExitStack() as cleanup:
        mesh = OverlayCluster(Fleet(lab, cleanup))
        *speakers, server = mesh("easy", "easy/1/b", "easy/2")
        till = on_lan(mesh.fleet(site=mesh.site("easy").directory.name))
        address = str(IPv4Address(till.address) + 50)
        controller["nodeName"] = server.name
        lab.cluster.apply(*objects)
        wait_for_pods(lab, NAMESPACE, "app=metallb", 4)
        for speaker in speakers:
            lab.kubectl("label", "node", speaker.name, "site=shop")
        service = {
            "type": "LoadBalancer",
            "selector": {"run": server.pod_name},
            "ports": [{"port": 80, "targetPort": POD_PORT}],
        }
        lab.cluster.apply(
            custom("IPAddressPool", addresses=[f"{address}/32"]),
            custom("L2Advertisement", nodeSelectors=[{"matchLabels": {"site": "shop"}}]),
            {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "shop"}, "spec": service},
        )

        with server.pod.listen(POD_PORT):
            wait_for("the LAN address", lambda: reaches(till, address, 80), 120)
            about = ("servicel2statuses", f"--namespace={NAMESPACE}")
            (status,) = wait_for("its announcer", lambda: lab.cluster.find(*about))["items"]
            (announcer,) = (each for each in speakers if each.name == status["status"]["node"])
            announcer.machine.power_off()
            wait_for("the other node to take it", lambda: reaches(till, address, 80), 120)
