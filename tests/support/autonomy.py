"""Sites whose nodes have autonomy."""

import secrets

from lab.fleet import Fleet
from lab.host import CLUSTER_VERSION, wait_for
from lab.network import Nat
from support.driver import init
from support.joined import spec
from support.overlay_cluster import OverlayNode

UNIT = "nodegraft-autonomy.service"
STORE = "/var/lib/nodegraft-autonomy"


def join_site(
    fleet: Fleet, count: int = 1, nat: Nat = "easy", session: int | None = None, **autonomy: object
) -> list[OverlayNode]:
    """So many nodes on one LAN, in a zone of their own. `session` shortens their credentials."""
    site = f"shop-{secrets.token_hex(3)}"
    blocks = spec(node={"zone": site}, autonomy={"enabled": True, **autonomy})
    nodes = []
    for _ in range(count):
        machine = fleet(site=site, nat=nat, preinstalled=CLUSTER_VERSION)
        fleet.lab.config(
            machine, "iam-ra", overlay=True, open_host=False, extra=blocks, session=session
        )
        nodes.append(OverlayNode(fleet.lab, machine, init(machine)["name"]))
    return nodes


def wait_until_saved(node: OverlayNode, pod: str) -> None:
    """As a pod that is running."""
    script = f'grep -l \'"name": "{pod}"\' {STORE}/objects/pods-* | xargs -r grep -l Running'
    wait_for(f"{pod} to be saved", lambda: node.machine.sh(f"{script} || true"))


def is_on_saved_state(node: OverlayNode) -> bool:
    return "nodegraft-autonomy" in node.machine.sh("pgrep -ax kubelet || true")


def containers(node: OverlayNode) -> set[str]:
    """The IDs of those that run, and of their sandboxes."""
    listing = node.machine.sh("ctr -n k8s.io tasks list").splitlines()
    return {line.split()[0] for line in listing if "RUNNING" in line}
