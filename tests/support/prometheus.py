"""A real Prometheus in a pod, set up with the files of packaging/monitoring."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from typing import Any
from urllib.parse import urlencode

import pytest
import yaml

from lab import addresses as at
from lab.assets.cache import copy
from lab.assets.prometheus import SERVER
from lab.host import TESTS, LabError, wait_for
from lab.hub import CONFIG_PATH, Hub
from support.overlay_cluster import OverlayNode
from support.streams import NetEndpoint

SHIPPED = TESTS.parent / "packaging/monitoring"
NAMESPACE = "monitoring"
PORT = 9090
HUB_PORT = 9642
VARIABLES = {"$zone": ".*", "$hostname": ".*", "$__rate_interval": "1m"}
"""As Grafana fills them in for `All`."""

needs_prometheus = pytest.mark.skipif(not SERVER.exists(), reason="Prometheus is for amd64 only")


def rules() -> list[Any]:
    groups = yaml.safe_load((SHIPPED / "alerts.yaml").read_text())["groups"]
    return [rule for group in groups for rule in group["rules"]]


def dashboard_queries() -> list[str]:
    """Of its panels and its variables, as PromQL."""

    def expressions(value: Any) -> Iterator[str]:
        if isinstance(value, dict):
            yield from [value["expr"]] if "expr" in value else expressions(list(value.values()))
        elif isinstance(value, list):
            for each in value:
                yield from expressions(each)

    dashboard = json.loads((SHIPPED / "dashboard.json").read_text())
    queries = list(expressions(dashboard["panels"]))
    for variable in dashboard["templating"]["list"]:
        if variable["type"] == "query":
            parts = re.fullmatch(r"label_values\((.+)\}, (\w+)\)", variable["query"])
            assert parts, variable
            queries.append(f'{parts[1]}, {parts[2]}!=""}}')
    return [re.sub(r"\$\w+", lambda name: VARIABLES[name[0]], query) for query in queries]


@dataclass(frozen=True)
class Prometheus:
    pod: NetEndpoint

    def get(self, path: str, **parameters: str) -> Any:
        """None while it starts. A query that it refuses is an error."""
        connection = HTTPConnection("127.0.0.1")
        if not (stream := self.pod.dial("127.0.0.1", PORT)):
            return None
        with stream:
            connection.sock = stream
            connection.request("GET", f"/api/v1/{path}?{urlencode(parameters)}")
            response = connection.getresponse()
            text = response.read().decode()
        if response.status not in (200, 503):
            raise LabError(f"Prometheus refuses {parameters}: {text}")
        return json.loads(text)["data"] if response.status == 200 else None

    def query(self, expression: str) -> list[Any]:
        found = self.get("query", query=expression)
        return [each for each in found["result"] if each["value"][1] != "NaN"] if found else []

    def wait_for_data(self, *expressions: str) -> None:
        missing = list(expressions)

        def all_have_data() -> bool:
            missing[:] = [each for each in missing if not self.query(each)]
            return not missing

        try:
            wait_for("data for each query", all_have_data, 120)
        except LabError as error:
            targets = (self.get("targets") or {}).get("activeTargets", [])
            error.add_note("\n".join(missing))
            error.add_note(str([(each["scrapeUrl"], each["lastError"]) for each in targets]))
            raise


@contextmanager
def serving_metrics(hub: Hub, *, to_overlay: bool = False) -> Iterator[None]:
    """A hub's own address is closed to the overlay, unless it is listed by itself."""
    text = hub.machine.read(CONFIG_PATH)
    config = yaml.safe_load(text)
    config["spec"]["metrics"] = {"listen": f"0.0.0.0:{HUB_PORT}"}
    if to_overlay:
        config["spec"]["gateway"]["networks"].append(f"{hub.machine.address}/32")
    hub.machine.write(CONFIG_PATH, yaml.safe_dump(config))
    try:
        hub.machine.run("nodegraft", "hub", "reload")
        yield
    finally:
        hub.machine.write(CONFIG_PATH, text)
        hub.machine.run("nodegraft", "hub", "reload")


def pod_running(node: OverlayNode, path: str, *arguments: str, **container: object) -> Any:
    """The spec of a pod that runs a static program of the node's."""
    main = {
        "name": "main",
        "image": at.BUSYBOX_IMAGE,
        "command": ["/program", *arguments],
        "volumeMounts": [{"name": "program", "mountPath": "/program"}],
    }
    return {
        "nodeName": node.name,
        "terminationGracePeriodSeconds": 0,
        "volumes": [{"name": "program", "hostPath": {"path": path, "type": "File"}}],
        "containers": [main | container],
    }


@contextmanager
def prometheus_on(node: OverlayNode, *hubs: str) -> Iterator[Prometheus]:
    """The example is changed only by the hubs' addresses, and to scrape every second."""
    config = yaml.safe_load((SHIPPED / "prometheus.yaml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    (job,) = (each for each in config["scrape_configs"] if each["job_name"] == "nodegraft-hubs")
    job["static_configs"][0]["targets"] = [f"{address}:{HUB_PORT}" for address in hubs]
    files = {"config": yaml.safe_dump(config), "alerts.yaml": (SHIPPED / "alerts.yaml").read_text()}

    program = "/var/tmp/prometheus"
    copy(SERVER, node.machine.root / program.lstrip("/"))
    pod = pod_running(node, program, "--config.file=/files/config", "--storage.tsdb.path=/tmp/data")
    pod["serviceAccountName"] = "prometheus"
    pod["volumes"].append({"name": "files", "configMap": {"name": "prometheus"}})
    pod["containers"][0]["volumeMounts"].append({"name": "files", "mountPath": "/files"})
    own = {"apiVersion": "v1", "metadata": {"name": "prometheus", "namespace": NAMESPACE}}
    rights = (SHIPPED / "rbac.yaml").read_text()
    cluster = node.lab.cluster
    try:
        cluster.apply(
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}},
            *yaml.safe_load_all(rights),
            own | {"kind": "ServiceAccount"},
            own | {"kind": "ConfigMap", "data": files},
            own | {"kind": "Pod", "spec": pod},
        )

        def address() -> Any:
            return cluster.find("pod", "prometheus", f"--namespace={NAMESPACE}")["status"].get(
                "podIP"
            )

        yield Prometheus(node.endpoint_at(wait_for("Prometheus's pod", address, 120)))
    finally:
        cluster.kubectl("delete", "--ignore-not-found", "-f", "-", stdin=rights)
        cluster.kubectl(
            "delete", "pod,configmap", "prometheus", f"--namespace={NAMESPACE}", check=False
        )
        node.machine.run("rm", program)
