"""A join from a bundle, on a machine that can download nothing."""

import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import pytest

from fake_aws import names
from lab import addresses as at
from lab.fleet import Fleet
from lab.instance import Lab
from lab.machine import USER, Machine
from support.driver import STATE_DIRECTORY, fingerprint, init, refusal
from support.joined import slots_used, spec
from support.node import ManagedNode
from support.workstation import BINARY

BUNDLE = "/var/tmp/offline.tar.gz"
FROM_BUNDLE = spec(artifacts={"bundle": BUNDLE})
SOURCES = (
    *at.WEB_HOSTS,
    at.KUBERNETES_REGISTRY_HOST,
    names.registry_host(account=names.EKS_IMAGES_ACCOUNT),
)


@pytest.fixture(scope="module")
def workstation(lab: Lab) -> Iterator[Machine]:
    with ExitStack() as cleanup:
        yield Fleet(lab, cleanup)()


def pack(workstation: Machine, version: str, *flags: str) -> Path:
    before = fingerprint(workstation)
    path = f"/var/tmp/{version}.tar.gz"
    command = ("nodegraft", "bundle", version, "--output", Path(path).name, *flags)
    workstation.run("env", "--chdir=/var/tmp", *command, user=USER)
    assert fingerprint(workstation) == before
    assert workstation.sh("find /var/tmp -name '.*nodegraft*'") == ""
    return workstation.root / path.lstrip("/")


@pytest.fixture(scope="module")
def bundle(workstation: Machine) -> Path:
    return pack(workstation, "1.33")


def cut_off(machine: Machine, bundle: Path) -> None:
    """The lab's own kube-proxy and test images still come from its registry."""
    shutil.copy(bundle, machine.root / BUNDLE.lstrip("/"))
    for host in SOURCES:
        machine.traffic.break_name(host, "nxdomain")


def test_a_bare_machine_joins_with_no_download(lab: Lab, machine: Machine, bundle: Path) -> None:
    cut_off(machine, bundle)
    machine.sh(f"rm {BINARY}; tar -xf {BUNDLE} -C /usr/local/bin nodegraft; ! command -v iptables")
    config = lab.config(machine, "ssm", overlay=True, extra=FROM_BUNDLE)
    machine.sh(f"mv {BUNDLE} {BUNDLE}.whole; head -c 9000000 {BUNDLE}.whole > {BUNDLE}")
    assert "damaged" in refusal(machine, "init", "-c", config.path)
    assert slots_used(lab, config) == 0

    machine.sh(f"mv {BUNDLE}.whole {BUNDLE}")
    summary = init(machine)
    assert (summary["status"], summary["kubelet"]) == ("Ready", "v1.33.4")
    node = ManagedNode(lab, machine, summary["name"], config)
    node.wait("a healthy reconcile, which prunes the cache", lambda: node.repair()["healthy"])
    brought = machine.sh(f"tar -tf {BUNDLE} | grep ^sha256/").split()
    assert set(brought) <= set(machine.sh(f"cd {STATE_DIRECTORY}/cache; ls sha256/*").split())
    machine.sh(f"rm {BUNDLE} /usr/bin/kubelet /usr/local/sbin/runc")
    node.wait_until("test -x /usr/bin/kubelet -a -x /usr/local/sbin/runc")
    lab.cluster.run_pod(node.name)
    assert init(machine)["status"] == "Ready"
    assert machine.traffic.requests() == []


@pytest.mark.full
def test_an_image_is_built_and_its_node_upgraded_from_bundles(
    lab: Lab, new_machine: Fleet, workstation: Machine, bundle: Path
) -> None:
    machine = new_machine(systemd=False)
    cut_off(machine, bundle)
    assert "holds 1.33.4" in refusal(machine, "install", "1.34", "--bundle", BUNDLE)
    machine.run("nodegraft", "install", "1.33", "--bundle", BUNDLE)
    machine.boot()
    lab.config(machine, "iam-ra", extra=FROM_BUNDLE)
    assert init(machine)["status"] == "Ready"

    cut_off(machine, pack(workstation, "1.34", "--no-packages"))
    (row,) = json.loads(machine.run("nodegraft", "upgrade", "1.34", "-o", "json").stdout)["nodes"]
    assert (row["to"], row["result"]) == ("1.34.3", "upgraded")
    assert machine.traffic.requests() == []


def test_what_is_no_bundle_for_this_machine_is_refused(lab: Lab, workstation: Machine) -> None:
    config = lab.config(workstation, "ssm", extra=FROM_BUNDLE)
    for make, cause in (
        (f"rm -f {BUNDLE}", "cannot read the bundle"),
        (f"echo text > {BUNDLE}", "no bundle"),
        (f"tar -czf {BUNDLE} -C /etc hostname", "does not begin with"),
        (f"""echo '{{"format": 2}}' > bundle.json; tar -czf {BUNDLE} bundle.json""", "newer"),
    ):
        workstation.sh(make)
        assert cause in refusal(workstation, "init", "-c", config.path)
    assert slots_used(lab, config) == 0
    assert "not a regular file" in refusal(workstation, "bundle", "1.34", "--output", "/dev/null")
    assert "lists only" in refusal(workstation, "bundle", "1.20", "--output", BUNDLE)


@pytest.mark.full
def test_a_mirror_s_manifest_replaces_aws_s(lab: Lab, machine: Machine) -> None:
    published = (lab.assets.sites[at.ASSETS_HOST] / "manifest.yaml").read_bytes()
    mirror = f"https://{at.APT_HOST}/key.asc"
    lab.config(machine, "iam-ra", extra=spec(artifacts={"manifest": mirror}))
    with machine.traffic.replace("key.asc", published):
        assert init(machine)["status"] == "Ready"
    assert machine.traffic.requests("manifest.yaml") == []
