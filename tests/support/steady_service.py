"""A Service that is meant to stay up through a rollout, and callers that never rest."""

import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

from lab import addresses as at
from lab.instance import Lab
from support.streams import NetEndpoint

PORT = 8080
CALL_TIMEOUT = 10
SERVE = f"mkdir /tmp/www; echo hello >/tmp/www/index.html; httpd -f -p {PORT} -h /tmp/www & wait"


@contextmanager
def two_replicas(lab: Lab, zones: Sequence[str]) -> Iterator[str]:
    """In those zones, with a budget of one. Gives the Service's address."""
    name = f"web-{secrets.token_hex(4)}"
    labels = {"app": name}
    in_zones = {"key": "topology.kubernetes.io/zone", "operator": "In", "values": list(zones)}
    required = {"nodeSelectorTerms": [{"matchExpressions": [in_zones]}]}
    container = {
        "name": "web",
        "image": at.BUSYBOX_IMAGE,
        "args": ["sh", "-c", f"trap exit TERM; {SERVE}"],
        "readinessProbe": {"tcpSocket": {"port": PORT}, "periodSeconds": 2, "timeoutSeconds": 5},
        # Each node's kube-proxy needs a moment to hear that a pod is leaving.
        "lifecycle": {"preStop": {"sleep": {"seconds": 5}}},
    }
    pod = {
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}},
        "containers": [container],
    }
    selector = {"matchLabels": labels}
    template = {"metadata": {"labels": labels}, "spec": pod}
    specs = {
        ("apps/v1", "Deployment"): {"replicas": 2, "selector": selector, "template": template},
        ("policy/v1", "PodDisruptionBudget"): {"minAvailable": 1, "selector": selector},
        ("v1", "Service"): {"selector": labels, "ports": [{"port": PORT}]},
    }
    lab.cluster.apply(
        *(
            {"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec}
            for (version, kind), spec in specs.items()
        )
    )
    try:
        lab.kubectl("rollout", "status", "deployment", name, "--timeout=180s")
        yield str(lab.cluster.find("service", name)["spec"]["clusterIP"])
    finally:
        lab.kubectl("delete", "deployment,poddisruptionbudget,service", name)


def call(source: NetEndpoint, address: str, timeout: float = CALL_TIMEOUT) -> str | None:
    """One request on a new connection, with no second try. Says what has gone wrong."""
    try:
        with source.open() as connection:
            connection.settimeout(timeout)
            connection.connect((address, PORT))
            connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
            answer = connection.makefile("rb").read()
    except OSError as error:
        return repr(error)
    return None if answer.endswith(b"hello\n") else repr(answer)


@dataclass
class Calls:
    seconds: list[float] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


@contextmanager
def steady_calls(sources: Sequence[NetEndpoint], address: str) -> Iterator[Calls]:
    """Each source makes up to ten requests a second."""
    calls = Calls()
    over = threading.Event()

    def keep_calling(source: NetEndpoint) -> None:
        while not over.wait(0.1):
            began = time.monotonic()
            if failure := call(source, address):
                calls.failures.append(f"{time.strftime('%T')} from {source.address}: {failure}")
            calls.seconds.append(time.monotonic() - began)

    with ThreadPoolExecutor(len(sources)) as threads:
        callers = [threads.submit(keep_calling, source) for source in sources]
        try:
            yield calls
        finally:
            over.set()
        for caller in callers:
            caller.result()
