"""`nodegraft controller` on a lab machine, with as little as its container has."""

from collections.abc import Iterator
from contextlib import contextmanager

from lab.cluster import Cluster
from lab.machine import Machine

UNIT = "nodegraft-controller.service"
USER = "system:serviceaccount:nodegraft-system:nodegraft-controller"
METRICS = "127.0.0.1:9700"
ROOT = "/var/tmp/controller"


@contextmanager
def running_controller(cluster: Cluster, machine: Machine) -> Iterator[None]:
    """It is not root, can write nothing, and has no file but itself and a kubeconfig."""
    kubeconfig = cluster.kubeconfig_for(USER, "none").replace(cluster.host, cluster.address)
    machine.write(f"{ROOT}/kubeconfig", kubeconfig)
    machine.run("cp", "/usr/local/bin/nodegraft", ROOT)
    service = ("systemd-run", f"--unit={UNIT}", "--service-type=exec", "--remain-after-exit")
    jail = ("chroot", "--userspec=65532:65532", ROOT)
    command = (
        "/nodegraft",
        "controller",
        "--kubeconfig=/kubeconfig",
        f"--metrics-listen={METRICS}",
    )
    machine.run(*service, *jail, *command)
    try:
        yield
    finally:
        machine.sh(f"systemctl stop {UNIT}; systemctl reset-failed {UNIT} || true; rm -r {ROOT}")
