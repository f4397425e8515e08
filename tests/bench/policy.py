"""What NetworkPolicy costs in traffic, in a pod's start and in the hub, and how soon it holds."""

import json
import secrets
import select
import socket
import statistics
import struct
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from bench.harness import ROUNDS, Process, Run, machines, milliseconds, own_lab, turns
from bench.population import Population, send_all
from bench.tunnel import gigabits, iperf, nsenter, serve
from lab.host import wait_for
from lab.hub import UNIT
from lab.instance import Lab
from support.overlay_cluster import OverlayNode, join_overlay
from support.policies import POLICIES, Namespace, Pod, isolation_of, labelled, namespace

POLICY_COUNT = 1000
IPERF_PORT, CONNECT_PORT = 5201, 5202
SAMPLE_SECONDS, SAMPLES = 1, 30
WRITES, FIRST_PORT = 100, 10_000
STARTS = 5
RESET_AT_CLOSE = struct.pack("ii", 1, 0)
CNI_CONFIG = "/etc/cni/net.d/05-nodegraft.conflist"


def admitting(name: str, app: str, port: dict[str, object]) -> dict[str, object]:
    rule = {"from": [{"podSelector": labelled(app)}], "ports": [port]}
    return {
        "metadata": {"name": name},
        "spec": {"podSelector": labelled("server"), "ingress": [rule]},
    }


def put_server_under_policies(shop: Namespace, node: OverlayNode, server: Pod, count: int) -> None:
    """All of them select it, and only the last admits the client."""
    path = POLICIES.format(shop.name)
    shop.lab.cluster.api.call("DELETE", path)
    policies = [admitting(f"other-{at}", f"app-{at}", {"port": 1 + at}) for at in range(1, count)]
    if count:
        policies.append(
            admitting("the-client", "client", {"port": IPERF_PORT, "endPort": CONNECT_PORT})
        )
    send_all(shop.lab, [("POST", path, each) for each in policies])
    wait_for("the policies", lambda: len(isolation_of(node, server).get("ingress", [])) == count)
    # A pod's start returns only once the kernel has all that the node knows.
    witness = f"witness-{secrets.token_hex(3)}"
    shop.run(witness, node)
    shop.delete_pod(witness)
    time.sleep(3)


def connections_per_second(client: Pod, server: Pod) -> float:
    def call_again_and_again() -> float:
        client.endpoint.enter()
        count, end = 0, time.monotonic() + SAMPLE_SECONDS
        while time.monotonic() < end:
            with socket.create_connection((server.address, CONNECT_PORT), 10) as caller:
                caller.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, RESET_AT_CLOSE)
                listener.accept()[0].close()
            count += 1
        return count / SAMPLE_SECONDS

    with server.endpoint.listen(CONNECT_PORT) as listener, ThreadPoolExecutor(1) as thread:
        return thread.submit(call_again_and_again).result()


def apply_milliseconds(shop: Namespace, client: Pod, server: Pod, port: int) -> float:
    """From the start of the write that opens a port to the first datagram through it."""
    policy = admitting("moving", "client", {"protocol": "UDP", "port": port})
    with (
        server.endpoint.listen(port, socket.SOCK_DGRAM) as receiver,
        client.endpoint.open(socket.SOCK_DGRAM) as sender,
    ):
        sender.sendto(b"", (server.address, port))
        assert not select.select([receiver], [], [], 0.02)[0], "the port is open already"
        began = time.monotonic()
        path = f"{POLICIES.format(shop.name)}/moving"
        shop.lab.cluster.api.call(
            "PATCH", path, policy, {"Content-Type": "application/merge-patch+json"}
        )
        while not select.select([receiver], [], [], 0.002)[0]:
            assert time.monotonic() - began < 60, "the policy has not taken effect"
            sender.sendto(b"", (server.address, port))
        return (time.monotonic() - began) * 1000


def restore_milliseconds(node: OverlayNode) -> float:
    """From the deletion of the table until it is there again."""
    table = "ip nodegraft-policy"
    wait = f"until nft list chain {table} deny-ingress; do sleep 0.01; done"
    time.sleep(1)
    return milliseconds(node.machine, f"(nft delete table {table}; {wait})")[0]


def add_milliseconds(shop: Namespace, node: OverlayNode, plugin: str) -> float:
    """One `ADD` of a CNI plugin, for a pod that kubelet cannot start for lack of a volume."""
    name = f"unstarted-{secrets.token_hex(3)}"
    spec = {
        "nodeName": node.name,
        "containers": [
            {"name": "c", "image": "none", "volumeMounts": [{"name": "v", "mountPath": "/v"}]}
        ],
        "volumes": [{"name": "v", "configMap": {"name": "missing"}}],
    }
    pod = {"metadata": {"name": name, "labels": {"app": "server"}}, "spec": spec}
    uid = shop.lab.cluster.api.call("POST", f"/api/v1/namespaces/{shop.name}/pods", pod)[
        "metadata"
    ]["uid"]

    machine = node.machine
    network = json.loads(machine.read(CNI_CONFIG))
    config = network["plugins"][0] | {key: network[key] for key in ("cniVersion", "name")}
    machine.write("/root/cni.json", json.dumps(config))
    arguments = (
        f"IgnoreUnknown=1;K8S_POD_NAMESPACE={shop.name};K8S_POD_NAME={name};K8S_POD_UID={uid}"
    )
    call = (
        f"CNI_CONTAINERID={name} CNI_NETNS=/run/netns/{name} CNI_IFNAME=eth0 CNI_PATH=/opt/cni/bin"
        f" CNI_ARGS='{arguments}' /opt/cni/bin/{plugin} < /root/cni.json"
    )
    machine.run("ip", "netns", "add", name)
    time.sleep(0.3)
    (taken,) = milliseconds(machine, f"CNI_COMMAND=ADD {call}")
    machine.sh(f"CNI_COMMAND=DEL {call}; ip netns delete {name}")
    shop.delete_pod(name)
    return taken


def measure_hub(run: Run, lab: Lab, population: Population) -> None:
    size = population.pod_count
    for _ in range(ROUNDS):
        lab.hub.machine.run("systemctl", "restart", UNIT)
        hub = Process.of(lab.hub.machine, UNIT)
        with population.following():
            run.add(f"policy_hub_start_ms.{size}", hub.cpu_milliseconds())
            run.add(f"policy_hub_rss_mb.{size}", hub.megabytes("VmRSS"))
            before = hub.cpu_milliseconds()
            changes = population.relabel_some()
            run.add(f"policy_hub_pod_change_ms.{size}", (hub.cpu_milliseconds() - before) / changes)


@dataclass(frozen=True)
class Pair:
    """A client and a server on two nodes."""

    shop: Namespace
    near: OverlayNode
    far: OverlayNode
    client: Pod
    server: Pod


@contextmanager
def pair_in(lab: Lab) -> Iterator[Pair]:
    with machines(lab) as fleet, namespace(lab, "shop") as shop:
        near, far = (join_overlay(lab, fleet(site=name)) for name in ("client", "server"))
        client, server = shop.run("client", near), shop.run("server", far)
        serve(far.machine, IPERF_PORT, nsenter(far, server.endpoint))
        near.wait_for_path(far, "direct")
        yield Pair(shop, near, far, client, server)


def measure_traffic(run: Run, policed: Pair) -> None:
    """Against a twin cluster with no policy. With short turns, other load hits both alike."""
    with own_lab("-twin") as twin, pair_in(twin) as plain:
        put_server_under_policies(policed.shop, policed.far, policed.server, POLICY_COUNT)
        for count, pair in turns(((0, plain), (POLICY_COUNT, policed)), SAMPLES):
            inside = nsenter(pair.near, pair.client.endpoint)
            length = f"--time={SAMPLE_SECONDS}"
            stream = iperf(pair.near.machine, pair.server.address, length, inside=inside)
            run.add(f"policy_tcp_gbit.{count}", gigabits(stream))
            rate = connections_per_second(pair.client, pair.server)
            run.add(f"policy_connects_per_s.{count}", rate)
    put_server_under_policies(policed.shop, policed.far, policed.server, 0)


def measure(run: Run, lab: Lab) -> None:
    with pair_in(lab) as pair:
        measure_traffic(run, pair)
        shop, far, client, server = pair.shop, pair.far, pair.client, pair.server

        population = Population(lab)
        for namespaces in (10, 100):
            population.grow_to(namespaces)
            measure_hub(run, lab, population)

        # Its peers are every pod of the cluster, so the node holds 10,000 addresses.
        everyone = [{"from": [{"namespaceSelector": {}}], "ports": [{"port": 1}]}]
        moving = admitting("moving", "client", {"port": 2})
        lab.cluster.api.call("POST", POLICIES.format(shop.name), moving)
        ports = iter(range(FIRST_PORT, 65536))
        with population.following(), shop.policy("everyone", "server", ingress=everyone):
            wait_for("the policies", lambda: len(isolation_of(far, server).get("ingress", [])) == 2)
            for _ in range(ROUNDS):
                times = [
                    apply_milliseconds(shop, client, server, next(ports)) for _ in range(WRITES)
                ]
                run.add("policy_apply_ms", statistics.quantiles(times, n=100)[-1])
                run.add("policy_apply_median_ms", statistics.median(times))
                run.add("policy_restore_ms", restore_milliseconds(far))
            for plugin in turns(("nodegraft-cni", "bridge")):
                times = [add_milliseconds(shop, far, plugin) for _ in range(STARTS)]
                run.add(f"pod_network_add_ms.{plugin}", statistics.median(times))
