"""One VM with guests on a bridge joins the overlay, with kube-proxy in IPVS mode. In order."""

import json
from collections.abc import Iterator
from pathlib import Path

import images
import pytest
from candidate import Candidate, candidate, serve_binary
from seed import HOME
from vm import Vm

from lab.host import TESTS
from lab.instance import Lab
from support.neighbours import FULL_KUBE_PROXY, kubernetes_image, lab_with, set_kube_proxy_mode

ADD_GUESTS = """
add_guests() {
    ip link add $1 up type bridge
    for n in 1 2; do
        ip netns add $1$n
        ip link add $1$n up master $1 type veth peer eth0 netns $1$n
        ip -n $1$n address add 172.31.$2.$n/24 dev eth0
        ip -n $1$n address add fd00:$2::$n/64 dev eth0 nodad
        ip -n $1$n link set eth0 up
    done
}
"""
# Without br_netfilter, a bridge's frames never meet these.
DROP_BETWEEN_GUESTS = """
iptables -w -I FORWARD -s 172.31.0.0/16 -d 172.31.0.0/16 -j DROP
ip6tables -w -P FORWARD DROP
"""
PROFILE = TESTS.parent / "packaging/cri-containerd.apparmor"


@pytest.fixture(scope="module")
def lab() -> Iterator[Lab]:
    with lab_with("vm-ipvs", {f"{FULL_KUBE_PROXY}:latest": kubernetes_image("kube-proxy")}) as own:
        set_kube_proxy_mode(own, "ipvs")
        # It sets sysctls, which on a VM are its own.
        path = "/spec/template/spec/containers/0/securityContext/privileged"
        patch = json.dumps([{"op": "add", "path": path, "value": True}])
        own.kubectl(
            "-n=kube-system", "patch", "daemonset", "kube-proxy", "--type=json", "-p", patch
        )
        yield own


@pytest.fixture(scope="module")
def node(lab: Lab, image: Path) -> Iterator[Candidate]:
    files = {f"{HOME}/before-join.sh": f"{ADD_GUESTS}add_guests old 1"}
    with candidate(lab, image, overlay=True, files=files) as made:
        serve_binary(made.vm)
        made.vm.boot()
        made.wait_until_ready()
        yield made


def guests_talk(vm: Vm, bridge: str, number: int) -> list[bool]:
    """Over IPv4, and over IPv6. Whether port 9 refuses or stays silent tells."""
    call = ("ip", "netns", "exec", f"{bridge}1", "curl", "--connect-timeout", "10")
    hosts = (f"172.31.{number}.2", f"[fd00:{number}::2]")
    return [vm.run(*call, f"http://{host}:9/", check=False).returncode == 7 for host in hosts]


def test_the_join_loads_br_netfilter_and_guests_are_not_filtered(node: Candidate) -> None:
    vm = node.vm
    assert "br_netfilter" not in vm.read(f"{HOME}/modules")
    assert "br_netfilter" in vm.read("/proc/modules")
    vm.sh(f"{DROP_BETWEEN_GUESTS}{ADD_GUESTS}add_guests new 2")
    assert guests_talk(vm, "old", 1) == guests_talk(vm, "new", 2) == [True, True]

    # The rules would bite, if the bridge were filtered.
    vm.sh("ip link set new type bridge nf_call_iptables 1 nf_call_ip6tables 1")
    assert guests_talk(vm, "new", 2) == [False, False]


def test_a_policy_holds_through_an_ipvs_service(lab: Lab, node: Candidate) -> None:
    serve = "mkdir /web; echo hello >/web/index.html; httpd -p 8080 -h /web"
    with node.pod(serve) as server, node.pod("true") as till, node.pod("true") as other:
        for pod, app in ((server, "db"), (till, "till")):
            lab.kubectl("label", "pod", pod["metadata"]["name"], f"app={app}")
        lab.kubectl("expose", "pod", server["metadata"]["name"], "--name=db", "--port=8080")
        address = lab.cluster.find("service", "db")["spec"]["clusterIP"]

        def reach() -> list[bool]:
            call = ("--", "nc", "-w5", address, "8080", "-e", "true")
            names = (pod["metadata"]["name"] for pod in (till, other, server))
            return [not lab.kubectl("exec", name, *call, check=False).returncode for name in names]

        node.vm.wait_for("the Service", lambda: reach() == [True, True, True])
        assert address in node.vm.sh("ip -brief address show kube-ipvs0")
        rule = {"from": [{"podSelector": {"matchLabels": {"app": "till"}}}]}
        policy = {"podSelector": {"matchLabels": {"app": "db"}}, "ingress": [rule]}
        path = "/apis/networking.k8s.io/v1/namespaces/default/networkpolicies"
        lab.cluster.api.call("POST", path, {"metadata": {"name": "db"}, "spec": policy})
        node.vm.wait_for("the policy", lambda: reach() == [True, False, True])


def test_the_self_test_passes_on_cgroup_v2_and_with_ipvs(node: Candidate) -> None:
    def passed() -> set[str]:
        output = node.vm.run("nodegraft", "debug", "-o", "json", check=False).stdout
        results = {check["name"]: check["result"] for check in json.loads(output)["checks"]}
        assert "fail" not in {results[name] for name in wanted}, output
        return {name for name, result in results.items() if result == "pass"}

    wanted = {"container", "services", "pod-network", "pod-services", "pod-default-dns"}
    # A call that an emulated CPU cannot make in time is skipped.
    node.vm.wait_for("each check to pass", lambda: wanted <= passed())


def test_pods_run_under_our_apparmor_profile(node: Candidate) -> None:
    """nodegraft loads it only on a later kernel than these images have."""
    if images.GIVEN and not node.vm.exists("/sys/kernel/security/apparmor"):
        pytest.skip("this image has no AppArmor")
    node.vm.run("apparmor_parser", "--replace", stdin=PROFILE.read_text())
    script = "cat /proc/self/attr/current; sleep 60 & kill $!"
    assert "cri-containerd.apparmor.d (enforce)" in node.output_of_pod(script)


def test_after_a_reboot_guests_are_still_not_filtered(node: Candidate) -> None:
    node.vm.reboot()
    node.wait_until_ready_again()
    assert "br_netfilter" in node.vm.read("/proc/modules")
    node.vm.sh(f"{DROP_BETWEEN_GUESTS}{ADD_GUESTS}add_guests old 1")
    assert guests_talk(node.vm, "old", 1) == [True, True]
