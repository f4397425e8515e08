"""A node's map of its peers, across its own restart and the hub's."""

from collections.abc import Callable

import pytest

from lab.host import wait_for
from support.fake_peer import FakePeer
from support.overlay_cluster import UNIT, OverlayCluster, OverlayNode


def saved_map(node: OverlayNode) -> str:
    return node.machine.sh("cat /var/lib/nodegraft-overlay/map.json")


@pytest.mark.full
def test_a_node_that_was_away_catches_up_with_a_hub_that_has_restarted(
    mesh: OverlayCluster, new_fake_peer: Callable[[], FakePeer]
) -> None:
    lab, (node,) = mesh.lab, mesh("easy/map")
    staying, removed = new_fake_peer(), new_fake_peer()
    with staying.attached() as line:
        line.say(type="endpoints", endpoints=["192.0.2.77:1"])
        wait_for("the peer to be online", lambda: (node.peer(staying.name) or {}).get("online"))
    wait_for("the peer to be offline", lambda: not node.peer(staying.name)["online"])
    wait_for("both on disk", lambda: removed.name in saved_map(node))
    wait_for("the endpoint on disk", lambda: "192.0.2.77:1" in saved_map(node))

    node.machine.sh(f"systemctl stop {UNIT}")
    try:
        lab.hub.forget(removed.name)
        added = new_fake_peer()
        lab.stop("hub")
    finally:
        lab.start("hub")
        node.machine.sh(f"systemctl start {UNIT}")
    node.wait_for_hub()
    assert [bool(node.peer(each.name)) for each in (staying, added, removed)] == [True, True, False]
    wait_for("the removal on disk", lambda: removed.name not in saved_map(node))
    assert "192.0.2.77:1" in saved_map(node)

    # It claims to be where it was, and is not.
    with staying.line() as line:
        line.hello()
        line.say(type="resume", unchanged=True)
        line.say(type="endpoints", endpoints=["192.0.2.78:1"])
        wait_for("the new endpoint on disk", lambda: "192.0.2.78:1" in saved_map(node))
    for each in mesh.members.values():
        each.wait_for_hub()
