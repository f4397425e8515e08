"""`add`, `remove` and `cloud-init` with a kubeconfig, and no file that has a credential."""

import base64
import re
import secrets
import signal
from collections.abc import Iterator
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from typing import Any

import pytest

from lab.fleet import Fleet
from lab.host import CLUSTER_VERSION
from lab.instance import Lab
from lab.machine import Machine
from lab.product import product_binary
from lab.workstation import KUBECONFIG
from support.cloud_init import FILE, URL, ready_node, seed
from support.driver import refusal
from support.overlay_cluster import OverlayNode
from support.upgrade import OLD, OLD_LINE, kubelet_of
from support.workstation import as_admin, start_as_admin

SITE = f"office-{secrets.token_hex(3)}"
MADE = re.compile(r"made the bootstrap token (\w+)")
LEAVE = "--skip=pod-validation"


@pytest.fixture(scope="module")
def laptop(lab: Lab) -> Iterator[Machine]:
    with ExitStack() as cleanup:
        yield Fleet(lab, cleanup)(site=SITE, nat="easy", workstation=True)


def tokens(lab: Lab) -> dict[str, dict[str, str]]:
    """Those that nodegraft has made, by their IDs."""
    found = lab.cluster.find("secrets", "--namespace=kube-system") or {"items": []}
    decoded = [
        {key: base64.b64decode(value).decode() for key, value in each["data"].items()}
        for each in found["items"]
        if each["type"] == "bootstrap.kubernetes.io/token"
    ]
    return {
        each["token-id"]: each for each in decoded if "nodegraft" in each.get("description", "")
    }


def life_of(token: dict[str, str]) -> timedelta:
    return datetime.fromisoformat(token["expiration"]) - datetime.now(UTC)


def labels_of(lab: Lab, name: str) -> Any:
    return lab.cluster.find("node", name)["metadata"]["labels"]


def test_a_machine_behind_a_nat_joins_and_leaves_with_no_file(
    lab: Lab, laptop: Machine, new_machine: Fleet
) -> None:
    server = new_machine(site=SITE, preinstalled=CLUSTER_VERSION)
    host = f"--host={server.name}"
    [row], log = as_admin(laptop, "add", host, "--dry-run")
    assert (row["result"], MADE.findall(log)) == ("planned", [])

    laptop.write("/root/hosts", f"{server.name} zone=rack-a label=tier=db\r\n".encode("utf-16"))
    laptop.write("/root/more.yaml", "spec: {kubelet: {config: {maxPods: 42}}}")
    settings = (f"--kubeconfig={KUBECONFIG}", "-c", "more.yaml")
    [row], log = as_admin(laptop, "add", "--hosts-file=hosts", "--zone=other", *settings)
    assert (row["name"], row["result"], row["report"]["zone"]) == (server.name, "Ready", "rack-a")
    assert (len(MADE.findall(log)), tokens(lab)) == (1, {})
    OverlayNode(lab, server, server.name).wait_for_hub()

    saved = server.read("/etc/nodegraft/config.yaml")
    assert "maxPods: 42" in saved
    for flags in ((), settings):
        [row], log = as_admin(laptop, "add", host, *flags)
        assert (row["result"], MADE.findall(log)) == ("Ready", [])
        assert server.read("/etc/nodegraft/config.yaml") == saved
    assert labels_of(lab, server.name)["tier"] == "db"

    [row], _ = as_admin(laptop, "remove", host)
    assert (row["result"], row["message"]) == ("removed", "its Node is deleted")
    assert lab.cluster.find("node", server.name) is None


def test_mistakes_are_named_before_any_host_is_reached(lab: Lab, laptop: Machine) -> None:
    add = ("add", f"--kubeconfig={KUBECONFIG}", "--hosts-file=hosts")
    laptop.write("/root/hosts", "nowhere.lab.test label=tier\n")
    assert "zone or labels of nowhere.lab.test" in refusal(laptop, *add)
    whole = "spec:\n  hybrid:\n    bootstrapToken: {tokenFile: /token}\n"
    command = ("nodegraft", *add, "-c", "-")
    clash = laptop.run(*command, stdin=whole, check=False).stderr
    assert "line 3: spec.hybrid.bootstrapToken.tokenFile: names an identity" in clash
    nothing = refusal(laptop, "add", "--host=nowhere.lab.test", env={"KUBECONFIG": "/missing"})
    assert "--cluster" in nothing
    assert tokens(lab) == {}


@pytest.mark.full
def test_a_token_outlasts_neither_an_interruption_nor_a_failure_and_a_repeat_finishes(
    lab: Lab, laptop: Machine, new_machine: Fleet
) -> None:
    server = new_machine(site=SITE)
    add = ("add", f"--host={server.name}", f"--kubernetes-version={OLD_LINE}")
    with server.traffic.fail("kubelet", status=404):
        [row], log = as_admin(laptop, *add)
    assert (row["result"], len(MADE.findall(log)), tokens(lab)) == ("failed", 1, {})

    # That machine's daemon goes on with the join, and would be the one to be held.
    server.power_off()
    server = new_machine(site=SITE)
    add = ("add", f"--host={server.name}", add[-1])
    with server.traffic.hold("kubelet") as held, start_as_admin(laptop, *add) as command:
        held.wait()
        [token] = tokens(lab).values()
        assert server.name in token["description"]
        assert timedelta(0) < life_of(token) <= timedelta(minutes=10)
        for machine in (server, laptop):
            assert token["token-secret"] not in machine.sh("ps -eww -o args")
        command.send_signal(signal.SIGINT)
        log = command.communicate(timeout=60)[1]
        assert (command.returncode, tokens(lab)) == (1, {})
        assert "interrupted" in log
        assert token["token-secret"] not in log
        server.reboot()

    server.run("systemctl", "start", "ssh")
    [row], _ = as_admin(laptop, *add)
    assert (row["result"], kubelet_of(lab, server.name), tokens(lab)) == ("Ready", OLD, {})


@pytest.mark.full
def test_no_token_is_made_until_the_host_has_the_binary(
    lab: Lab, laptop: Machine, new_machine: Fleet
) -> None:
    server = new_machine(site=SITE)
    # Only the job's check of the upload runs this.
    server.write("/usr/local/bin/sha256sum", "#!/bin/sh\necho damaged\n", 0o755)
    [row], log = as_admin(laptop, "add", f"--host={server.name}")
    assert "arrived damaged" in row["error"]["cause"]
    assert (MADE.findall(log), tokens(lab)) == ([], {})


@pytest.mark.full
def test_a_host_of_another_cluster_is_not_joined_and_its_namesake_is_not_deleted(
    lab: Lab, laptop: Machine, new_machine: Fleet
) -> None:
    server = new_machine(site=SITE, preinstalled=CLUSTER_VERSION)
    host = f"--host={server.name}"
    as_admin(laptop, "add", host)
    server.run("systemctl", "stop", "nodegraft")
    server.write("/etc/kubernetes/pki/ca.crt", lab.key_pair("untrusted-ca").certificate.read_text())
    [row], _ = as_admin(laptop, "add", host)
    assert "a node of another cluster" in row["error"]["what"]

    [row], log = as_admin(laptop, "remove", host, LEAVE, f"--kubeconfig={KUBECONFIG}")
    assert row["result"] == "removed"
    assert f"kubectl delete node {server.name}" in row["message"]
    assert "not known to be its cluster" in log
    assert lab.cluster.find("node", server.name)


@pytest.mark.full
def test_user_data_gets_a_token_of_its_own(lab: Lab, laptop: Machine, new_machine: Fleet) -> None:
    printed = laptop.run("nodegraft", "cloud-init", f"--url={URL}", "--expires=2h", "--zone=b")
    [token] = tokens(lab).values()
    assert timedelta(hours=1) < life_of(token) <= timedelta(hours=2)
    machine = new_machine()
    seed(machine, printed.stdout)
    with machine.traffic.replace(FILE, product_binary().read_bytes()):
        machine.reboot()
        assert ready_node(lab, machine)["metadata"]["labels"]["topology.kubernetes.io/zone"] == "b"
    [withdrawal] = re.findall(r"run `kubectl (.*)`", printed.stderr)
    lab.cluster.kubectl(*withdrawal.split())
    assert tokens(lab) == {}
