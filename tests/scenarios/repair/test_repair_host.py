"""The overlay's wiring, the firewall, swap and modules are put back, or reported."""

from collections.abc import Iterator

import pytest

from lab import addresses as at
from lab.host import wait_for
from lab.instance import Lab
from lab.machine import Machine
from support.driver import invocations, repair_paused
from support.joined import spec
from support.node import ManagedNode, join_managed, joined_for_module, names, words
from support.overlay_cluster import INTERFACE, UNIT
from support.runtimes import NEWER_RUNC

TABLE = 41641
CHAIN = "NODEGRAFT-POSTROUTING"
NAT = "iptables -w -t nat"
WIRING = (
    f"ip -4 route show dev {INTERFACE}; ip -4 route show table {TABLE}; ip -4 rule | sort;"
    f" ip -4 -brief address show {INTERFACE}; cat /sys/class/net/{INTERFACE}/mtu;"
    f" {NAT} -S | grep {CHAIN}"
)
LOSSES = {
    "routes": f"ip route flush dev {INTERFACE}",
    "table": f"ip route flush table {TABLE}",
    "rule": f"ip rule delete lookup {TABLE}",
    "chain": f"{NAT} -F {CHAIN}",
    "jump": f"{NAT} -D POSTROUTING -j {CHAIN}",
    "address": f"ip address flush dev {INTERFACE}",
    "link": f"ip link set {INTERFACE} down",
}

# A lab machine has a plain file for /proc/swaps, and cannot use swap.
SWAP_OFF = '#!/bin/sh\necho "$*" >> /run/swapoff\nhead -1 /proc/swaps > /run/none\n'
SWAP_OFF += "cat /run/none > /proc/swaps\n"
HIDE_MODULE = "mount -t tmpfs none /proc/sys/net/bridge; mount -t tmpfs none /sys/module"
MODPROBE = '#!/bin/sh\necho "$*" >> /run/modprobe\numount /proc/sys/net/bridge /sys/module\n'
DROPS_EACH_FIRST_CALL = """#!/bin/sh
mark=/run/called-$(echo "$*" | md5sum | cut -c1-32)
if rmdir "$mark" 2>/dev/null; then exec /usr/bin/systemctl "$@"; fi
mkdir -p "$mark"
echo "Failed to get properties: Transport endpoint is not connected" >&2
exit 1
"""


@pytest.fixture(scope="module")
def shared_node(lab: Lab) -> Iterator[ManagedNode]:
    with joined_for_module(lab, overlay=True) as node:
        yield node


def wiring(machine: Machine) -> str:
    return machine.run("bash", "-c", WIRING, check=False).stdout


@pytest.mark.full
def test_the_timer_finds_routes_and_rules_that_are_lost(managed_node: ManagedNode) -> None:
    machine = managed_node.machine
    before = wiring(managed_node.machine)
    with managed_node.pod_undisturbed():
        machine.sh("; ".join(LOSSES[each] for each in ("routes", "table", "rule", "chain", "jump")))
        managed_node.wait("the wiring", lambda: wiring(machine) == before)
    managed_node.wait_for_events("Repaired", INTERFACE)


def test_a_repair_outlasts_connections_that_systemd_drops(managed_node: ManagedNode) -> None:
    machine, wrapper = managed_node.machine, "/usr/local/sbin/systemctl"
    with repair_paused(machine):
        machine.sh("systemctl disable --now kubelet")
        machine.write(wrapper, DROPS_EACH_FIRST_CALL, 0o755)
        try:
            report = managed_node.repair()
        finally:
            # The daemon may be about to run it again.
            machine.sh(f"ln -s /usr/bin/systemctl {wrapper}.new; mv {wrapper}.new {wrapper}")
    assert (report["problems"], names(report["repaired"])) == ([], {"kubelet.service"})


@pytest.mark.parametrize("loss", LOSSES)
def test_each_loss_is_noticed_by_itself(managed_node: ManagedNode, loss: str) -> None:
    machine = managed_node.machine
    before = wiring(managed_node.machine)
    machine.sh(LOSSES[loss])
    managed_node.repair()
    assert wiring(machine) == before


@pytest.mark.full
@pytest.mark.parametrize(
    "harm",
    [
        f"ip link delete {INTERFACE}",
        f"systemctl disable --now nodegraft-overlay.socket {UNIT}",
        f"systemctl kill --signal=STOP {UNIT}",
    ],
    ids=["deleted", "disabled", "hung"],
)
def test_the_tunnel_is_brought_back(managed_node: ManagedNode, harm: str) -> None:
    machine = managed_node.machine
    before = wiring(managed_node.machine)
    units = invocations(machine)
    with managed_node.pod_undisturbed():
        machine.sh(harm)
        managed_node.wait_for_reconcile()
        managed_node.wait_until("timeout 5 nodegraft overlay status")
        managed_node.wait_until_healthy()
    assert wiring(machine) == before
    assert machine.sh(f"systemctl is-enabled {UNIT}") == "enabled"
    assert invocations(machine) == units


@pytest.mark.full
def test_a_node_that_the_hub_has_forgotten_enrols_again(
    lab: Lab, managed_node: ManagedNode
) -> None:
    lab.kubectl("delete", "overlaypeer", managed_node.name)
    managed_node.wait("a new record", lambda: lab.cluster.find("overlaypeer", managed_node.name))
    managed_node.wait("the hub", lambda: managed_node.name in lab.hub.status()["connected"])
    managed_node.wait_until_healthy()
    lab.cluster.wait_until_serving(managed_node.name)


@pytest.mark.full
def test_a_packages_binary_is_healed_and_its_upgrade_is_not(lab: Lab, machine: Machine) -> None:
    managed_node = join_managed(lab, machine, extra=spec(containerd={"source": "distro"}))
    binaries = "/usr/bin/containerd /usr/bin/containerd-shim-runc-v2 /usr/sbin/runc"
    listing = f"md5sum {binaries} 2>&1; stat -c %a {binaries} 2>&1 || true"
    before = machine.sh(listing)
    with machine.traffic.break_name(at.APT_HOST, "refuse"):
        machine.sh(f"set -- {binaries}; rm $1; chmod 0 $2; echo x > /root/x; install /root/x $3")
        wait_for("the binaries", lambda: machine.sh(f"set +e; {listing}") == before, 90)
    managed_node.wait_until_healthy()

    with repair_paused(machine):
        machine.sh(NEWER_RUNC)
    newer = machine.sh(listing)
    assert managed_node.repair()["repaired"] == []
    assert managed_node.status()["healthy"]
    assert machine.sh(listing) == newer != before


@pytest.mark.full
def test_swap_is_switched_off_again_unless_it_would_not_fit(managed_node: ManagedNode) -> None:
    machine = managed_node.machine
    machine.write("/usr/local/sbin/swapoff", SWAP_OFF, 0o755)
    machine.sh(f"printf '/big.img\\tfile\\t{1 << 40}\\t{1 << 39}\\t-2\\n' >> /proc/swaps")
    managed_node.wait_for_reconcile()
    managed_node.wait_for_condition("False", "NeedsAttention", "swap")
    assert "failSwapOn" in words(managed_node.repair()["problems"])
    assert not machine.exists("/run/swapoff")
    assert "swapoff" not in machine.sh("systemctl cat kubelet")

    machine.sh("swapoff; rm /run/swapoff")
    machine.sh("printf '/small.img\\tfile\\t1024\\t0\\t-2\\n' >> /proc/swaps")
    managed_node.wait_for_reconcile()
    assert "/small.img" in machine.read("/run/swapoff")
    managed_node.wait_for_condition("True", "Healthy")


def test_a_lost_module_is_loaded_or_reported(managed_node: ManagedNode) -> None:
    machine = managed_node.machine
    units = invocations(machine)
    machine.write("/usr/local/sbin/modprobe", "#!/bin/sh\necho not found >&2; exit 1\n", 0o755)
    machine.sh(HIDE_MODULE)
    try:
        managed_node.wait_for_reconcile()
        managed_node.wait_for_condition("False", "NeedsAttention", "br_netfilter")
    finally:
        machine.write("/usr/local/sbin/modprobe", MODPROBE, 0o755)
    managed_node.wait_for_reconcile()
    managed_node.wait_for_condition("True", "Healthy")
    assert "br_netfilter" in machine.read("/run/modprobe")
    assert invocations(machine) == units


@pytest.mark.full
def test_a_port_that_was_closed_in_ufw_is_opened(managed_node: ManagedNode) -> None:
    machine = managed_node.machine
    machine.sh("apt-get update; apt-get install -y ufw; ufw logging off; ufw --force enable")
    assert managed_node.repair()["healthy"]
    rules = set(machine.sh("ufw show added").splitlines())
    machine.sh("ufw delete allow 10250/tcp; ufw delete allow 41641/udp")

    managed_node.wait_for_reconcile()

    assert set(machine.sh("ufw show added").splitlines()) == rules
    managed_node.lab.cluster.wait_until_serving(managed_node.name)
