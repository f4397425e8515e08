"""The services hang up on a request past their limits, in little memory, and go on answering."""

import base64
import json
import socket
import ssl
from collections.abc import Callable

import pytest
import yaml

from lab import hub, routers
from lab.fleet import Fleet
from lab.host import wait_for
from lab.instance import Lab
from support import autonomy, overlay_cluster, policies
from support.fake_peer import MESSAGE, FakePeer
from support.limits import assert_hangs_up, capped
from support.service_calls import CLUSTER_DNS, look_up
from support.streams import NetEndpoint

pytestmark = pytest.mark.full

SOCKETS = {
    overlay_cluster.UNIT: "run/nodegraft-overlay.sock",
    policies.UNIT: "run/nodegraft-firewall/control.sock",
}


@pytest.mark.parametrize("feed", ["policy", "services"])
def test_a_line_without_end_to_a_hubs_feed(
    lab: Lab, new_fake_peer: Callable[[], FakePeer], feed: str
) -> None:
    fake_peer = new_fake_peer()
    with capped(lab.hub.machine, hub.UNIT):
        with fake_peer.line() as line:
            line.hello()
            line.say(type=feed)
            assert json.loads(line.next(MESSAGE))["type"] == feed
            assert_hangs_up(line.connection)
        with fake_peer.attached():
            pass


def test_a_nodes_sockets_and_the_ports_of_autonomy(new_machine: Fleet) -> None:
    [node] = autonomy.join_site(new_machine)
    machine = node.machine
    for unit, path in SOCKETS.items():
        with capped(machine, unit), socket.socket(socket.AF_UNIX) as client:
            client.connect(str(machine.root / path))
            assert_hangs_up(client)
    assert node.status()["hubs"]
    assert policies.policy_status(node)["has_rules"]

    autonomy.wait_until_saved(node, node.pod_name)
    wait_for("the Services", lambda: machine.exists(f"{autonomy.STORE}/services.json"))
    with routers.wan_cut(node.site):
        machine.reboot()
        wait_for("the saved state", lambda: autonomy.is_on_saved_state(node), 120)
        name = "kubernetes.default.svc.cluster.local"
        address = wait_for("its DNS", lambda: (it := look_up(node.host, name))[0].isdigit() and it)
        kubeconfig = yaml.safe_load(machine.read("/run/nodegraft-autonomy/kubeconfig"))
        port = int(kubeconfig["clusters"][0]["cluster"]["server"].rpartition(":")[2])
        tls = ssl.create_default_context(
            cadata=base64.b64decode(
                kubeconfig["clusters"][0]["cluster"]["certificate-authority-data"]
            ).decode()
        )
        with capped(machine, autonomy.UNIT):
            plain = NetEndpoint(machine.network.path, "127.0.0.1").dial("127.0.0.1", port)
            assert plain
            with tls.wrap_socket(plain, server_hostname="127.0.0.1") as client:
                assert_hangs_up(client, b"GET /api HTTP/1.1\r\nhost: ")
            over_tcp = node.host.dial(CLUSTER_DNS, 53)
            assert over_tcp
            with over_tcp:
                assert_hangs_up(over_tcp)
            assert look_up(node.host, name) == address
