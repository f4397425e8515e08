"""NetworkPolicy holds behind Services that kube-proxy serves with nftables."""

from contextlib import ExitStack

import pytest

from lab.fleet import Fleet
from support.neighbours import FULL_KUBE_PROXY, kubernetes_image, lab_with, set_kube_proxy_mode
from support.node import report_of
from support.overlay_cluster import OverlayCluster
from support.policies import assert_only, flow, labelled, namespace, wait_until_only

pytestmark = pytest.mark.full


def test_policies_hold_through_a_cluster_ip() -> None:
    images = {f"{FULL_KUBE_PROXY}:latest": kubernetes_image("kube-proxy")}
    with lab_with("nftables", images) as lab, ExitStack() as cleanup:
        set_kube_proxy_mode(lab, "nftables")
        near, far = OverlayCluster(Fleet(lab, cleanup))("easy", "hard")
        shop = cleanup.enter_context(namespace(lab, "shop"))
        database = shop.run("db", near)
        tills = [shop.run(f"till-{node.name}", node, app="till") for node in (near, far)]
        others = [shop.run(f"other-{node.name}", node) for node in (near, far)]
        ports = [{"port": 5432, "targetPort": 80}]
        service = {"metadata": {"name": "db"}, "spec": {"selector": {"app": "db"}, "ports": ports}}
        made = lab.cluster.api.call("POST", f"/api/v1/namespaces/{shop.name}/services", service)
        allowed, denied = (
            [flow(pod, database).by(made["spec"]["clusterIP"], 5432) for pod in pods]
            for pods in (tills, others)
        )
        wait_until_only([*allowed, *denied], [])
        with shop.policy("db", "db", ingress=[{"from": [{"podSelector": labelled("till")}]}]):
            wait_until_only(allowed, denied)
            assert_only(allowed, denied)
        for node in (near, far):
            assert "service-ips" in node.machine.sh("nft list table ip kube-proxy")
            assert report_of(node.machine, "repair")["healthy"]
