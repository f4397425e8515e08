"""Joining through a real proxy, with all else blocked."""

import re
from base64 import b64encode
from collections.abc import Iterator
from contextlib import ExitStack
from urllib.parse import quote

import pytest

from lab import addresses as at
from lab.fleet import Fleet
from lab.host import wait_for
from lab.instance import Lab
from lab.machine import Machine
from lab.product import product_binary
from support.cloud_init import FILE, ready_node, seed
from support.driver import SAVED_FLAGS, init, init_command, invocations, refusal
from support.joined import spec
from support.node import ManagedNode
from support.overlay_cluster import OverlayNode
from support.proxy import CA_FILE, PASSWORD, USERNAME, Squid
from support.uninstall import SKIP_CHECKS, uninstall
from support.workstation import BINARY

FORMS = (PASSWORD, quote(PASSWORD, safe=""), b64encode(f"{USERNAME}:{PASSWORD}".encode()).decode())


@pytest.fixture(scope="module")
def squid(lab: Lab) -> Iterator[Squid]:
    with ExitStack() as cleanup:
        proxy = Squid(Fleet(lab, cleanup)())
        proxy.set_up()
        yield proxy


def environment(machine: Machine, unit: str) -> dict[str, str]:
    pid = machine.sh(f"systemctl show --value --property=MainPID {unit}")
    return dict(
        each.split("=", 1) for each in machine.read(f"/proc/{pid}/environ").split("\0")[:-1]
    )


def test_one_setting_reaches_everything(lab: Lab, machine: Machine, squid: Squid) -> None:
    squid.enclose(machine)
    machine.sh("sed -i s,http://,https://, /etc/apt/sources.list")
    config = lab.config(machine, "ssm", overlay=True)

    def refused(**proxy: str) -> str:
        machine.write(config.path, config.text + spec(proxy=proxy))
        message = refusal(machine, "init", "-c", config.path)
        assert "hunter2" not in message
        return message

    assert "DNS lookup" in refused()
    assert "wants credentials" in refused(https=f"http://{USERNAME}:hunter2@{squid.address}")
    assert f"the proxy {squid.machine.address}:1" in refused(https=f"{squid.machine.address}:1")
    assert "spec.proxy.caFile" in refused(https=squid.url)
    assert "/nowhere.pem" in refused(https=squid.url, caFile="/nowhere.pem")

    # As PowerShell saves it, which containerd cannot read.
    machine.write(CA_FILE, machine.read(CA_FILE).encode("utf-16"))
    settings = {"https": squid.url, "caFile": CA_FILE, "noProxy": ["*.corp.test"]}
    machine.write(config.path, config.text + spec(proxy=settings))
    log = machine.run(*init_command("--verbose")).stderr
    node = ManagedNode(lab, machine, ready_node(lab, machine)["metadata"]["name"], config)
    # Its pull tests the proxy of containerd and of the ECR provider, and its `exec` the tunnel's.
    pod = lab.cluster.run_pod(node.name, image=at.PRIVATE_IMAGE)
    lab.cluster.wait_until_serving(node.name)
    assert lab.kubectl("exec", pod, "--", "echo", "relayed").stdout == "relayed\n"
    node.wait_until_healthy()
    # Pods get no proxy, and this lab's API server is not behind the gateway.
    checked = machine.run("nodegraft", "debug", check=False).stdout
    assert re.findall(r"^fail +(\S+)", checked, re.MULTILINE) == ["api-addresses"]

    visited = squid.visited(machine)
    for part in ("/pool/iptables", "kubelet.gz", "/v2/busybox/", "/v2/eks/pause/", "ssm."):
        assert part in visited
    exempt = set(environment(machine, "kubelet")["NO_PROXY"].split(","))
    assert {".corp.test", "localhost", str(at.SERVICES), str(at.NODES), str(at.PODS)} <= exempt
    public = log + machine.journal() + machine.sh("systemctl show kubelet containerd 'nodegraft*'")
    assert not [form for form in FORMS if form in public]
    patterns = " ".join(f"-e '{form}'" for form in FORMS)
    modes = machine.sh(f"grep -rlF {patterns} /etc /var/lib/nodegraft | xargs stat -c %a")
    assert set(modes.split()) <= {"600", "400"}

    before = invocations(machine)["kubelet"]
    node.edit(proxy={**settings, "https": f"{squid.machine.address}:1"})
    node.wait_for_condition("False", "NeedsAttention", "last good settings hold")
    assert invocations(machine)["kubelet"] == before
    node.edit(proxy=settings)

    machine.sh(f"rm /var/lib/nodegraft/identity/credentials* {CA_FILE}")
    machine.reboot()
    node.wait_until_healthy()
    uninstall(machine, SKIP_CHECKS)
    assert machine.sh("find /etc -name '*nodegraft*'") == ""


@pytest.mark.full
def test_the_daemon_and_the_overlay_follow_a_changed_proxy(
    lab: Lab, machine: Machine, squid: Squid
) -> None:
    squid.enclose(machine)
    users = squid.machine.read("/etc/squid/users")
    squid.machine.sh("echo old:$(openssl passwd -apr1 old) >> /etc/squid/users")
    squid.machine.sh("systemctl restart squid")
    config = lab.config(machine, "ssm", overlay=True)
    for url in (f"http://old:old@{squid.address}", squid.url):
        machine.write(config.path, config.text + spec(proxy={"https": url, "caFile": CA_FILE}))
        machine.run(*init_command())

    squid.machine.write("/etc/squid/users", users)
    # That ends every connection, and the old credentials get no new one.
    squid.machine.sh("systemctl stop squid; : > /var/log/squid/access.log; systemctl start squid")
    cache = "/var/lib/nodegraft/identity/credentials.json"
    machine.sh(f"rm {cache}")
    daemon = machine.sh("systemctl show --value --property=MainPID nodegraft")
    wait_for(
        "the daemon to watch its Node through the proxy",
        lambda: f"pid={daemon}," in machine.sh(f"ss -Htnp state established dst {squid.address}"),
    )
    wait_for(
        "new AWS credentials", lambda: machine.run("test", "-e", cache, check=False).returncode == 0
    )
    OverlayNode(lab, machine, ready_node(lab, machine)["metadata"]["name"]).wait_for_hub()
    assert "TCP_DENIED/407" not in squid.machine.read("/var/log/squid/access.log")


@pytest.mark.full
def test_the_usual_variables_are_kept_for_the_services(
    lab: Lab, machine: Machine, squid: Squid
) -> None:
    squid.enclose(machine)
    machine.sh(f"cp {CA_FILE} /usr/local/share/ca-certificates/corp.crt; update-ca-certificates")
    config = lab.config(machine, "iam-ra")
    variables = {"https_proxy": squid.url, "HTTP_PROXY": squid.url, "no_proxy": "a.test, <local>"}
    machine.run(*init_command(), env=variables)
    for unit in ("kubelet", "containerd"):
        found = environment(machine, unit)
        assert found["HTTPS_PROXY"] == found["http_proxy"] == squid.url
        assert "a.test" in found["no_proxy"].split(",")
    assert init(machine, "--dry-run", config=None) == {"changes": []}
    lab.cluster.run_pod(machine.name)
    assert "unchanged" in machine.sh(f"nodegraft upgrade 1.34 -c {config.path}")

    machine.write(config.path, config.text + spec(proxy={"https": "direct"}))
    message = refusal(machine, "init", "-c", config.path, env=variables)
    assert "DNS lookup" in message
    assert squid.address in machine.read(SAVED_FLAGS)


@pytest.mark.full
def test_user_data_fetches_the_binary_through_it(lab: Lab, machine: Machine, squid: Squid) -> None:
    config = lab.config(machine, "ssm", extra=spec(proxy={"https": squid.url, "caFile": CA_FILE}))
    url = f"https://{at.APT_HOST}/{FILE}"
    printed = machine.run(BINARY, "cloud-init", "-c", config.path, "--url", url)
    assert "the proxy's credentials" in printed.stderr
    seed(machine, printed.stdout)
    squid.enclose(machine)
    with squid.machine.traffic.replace(FILE, product_binary().read_bytes()):
        machine.reboot()
        ready_node(lab, machine)
    assert url in squid.visited(machine)
