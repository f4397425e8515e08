"""The containerd settings of a machine's owner and of its operators stay in force."""

import json
import tomllib
from typing import Any

import pytest

from fake_aws import names
from lab import addresses as at
from lab.host import run
from lab.instance import Lab
from lab.machine import Machine
from support.assertions import harmless_refusal
from support.driver import (
    STATE_DIRECTORY,
    init,
    init_command,
    invocations,
    keep_service_idle,
    refusal,
    repair_paused,
)
from support.joined import spec
from support.leaks import unpack
from support.node import ManagedNode, words
from support.preexisting import DEBIANS_CONTAINERD, DOCKERS_CONTAINERD
from support.uninstall import SKIP_CHECKS, uninstall

CONFIG = "/etc/containerd/config.toml"
COPY = "/etc/containerd/config.owner.toml"
DROP_IN = "/etc/containerd/conf.d/99-vendor.toml"
CRI = 'plugins."io.containerd.grpc.v1.cri"'
RUNTIME = "io.containerd.cri.v1.runtime"

# The lab's DNS does not know this registry, and kubelet has no credentials for it.
MIRRORED = "mirrored.lab.test"
MIRROR = f"""\
version = 2
[{CRI}.registry.mirrors."{MIRRORED}"]
endpoint = ["https://{{host}}"]
"""
WRAPPER = '#!/bin/sh\ntouch /run/vendor-was-used\nexec runc "$@"\n'
VENDOR = f"""\
version = 2
[{CRI}.containerd.runtimes.vendor]
runtime_type = "io.containerd.runc.v2"
options = {{ BinaryName = "/usr/local/bin/vendor-runtime" }}
"""
CGROUP_DRIVER = "containerd.runtimes.runc.options.SystemdCgroup"


def in_force(machine: Machine) -> Any:
    return tomllib.loads(machine.sh("containerd config dump"))


def overridden(log: str) -> set[str]:
    lines = (line for line in log.splitlines() if "overriding these containerd settings" in line)
    lists = (line.partition("own: ")[2].partition(". A file")[0] for line in lines)
    return {key for keys in lists for key in keys.split(", ")}


def run_vendors_pod(lab: Lab, machine: Machine) -> None:
    machine.write("/usr/local/bin/vendor-runtime", WRAPPER, 0o755)
    name = f"vendor-{machine.name}"
    runtime_class = {
        "apiVersion": "node.k8s.io/v1",
        "kind": "RuntimeClass",
        "metadata": {"name": "vendor"},
        "handler": "vendor",
    }
    lab.kubectl("apply", "--validate=false", "-f", "-", stdin=json.dumps(runtime_class))
    pod = {
        "runtimeClassName": "vendor",
        "nodeName": machine.name,
        "terminationGracePeriodSeconds": 0,
    }
    overrides = f"--overrides={json.dumps({'spec': pod})}"
    lab.kubectl("run", name, f"--image={at.BUSYBOX_IMAGE}", overrides, "--", "sleep", "infinity")
    lab.cluster.wait_until_ready("pod", name)
    lab.kubectl("delete", "pod", name)
    assert machine.exists("/run/vendor-was-used")


@pytest.mark.full
def test_mirrors_credentials_runtimes_and_imports_outlast_the_join(
    lab: Lab, machine: Machine
) -> None:
    password = run(*lab.aws_command("aws", "ecr", "get-login-password")).strip()
    owners = f"""\
version = 2
imports = ["site/*.toml"]
disabled_plugins = ["io.containerd.grpc.v1.cri"]
[{CRI}.registry.configs."{names.registry_host()}".auth]
username = "AWS"
password = "{password}"
"""
    mirror = MIRROR.format(host=names.registry_host())
    machine.write("/etc/containerd/site/mirror.toml", 'imports = ["../vendor.toml"]\n' + mirror)
    machine.write("/etc/containerd/vendor.toml", VENDOR)
    machine.write(CONFIG, owners, 0o640)
    machine.run("nodegraft", "install", "1.34")
    assert machine.read(CONFIG) == owners
    owners = f'root = "/var/elsewhere"\n{owners}'
    machine.write(CONFIG, owners, 0o640)
    node = ManagedNode(lab, machine, machine.name, lab.config(machine, "iam-ra"))

    foreseen = machine.run(*init_command("--dry-run"))
    assert not machine.exists(COPY)
    joined = machine.run(*init_command("--verbose"))

    assert overridden(joined.stderr) == overridden(foreseen.stderr) == {"disabled_plugins"}
    assert in_force(machine)["root"] == "/var/elsewhere"
    lab.cluster.run_pod(node.name, image=f"{MIRRORED}/busybox")
    run_vendors_pod(lab, machine)
    assert init(machine, "--dry-run") == {"changes": []}

    machine.write("/etc/containerd/site/new.toml", '[debug]\nlevel = "warn"\n')
    node.wait_until(f"grep -q warn {CONFIG}")
    machine.sh(f"sed -i '1i temp = \"/var/tmp\"' {COPY}")
    node.wait_until(f"grep -q /var/tmp {CONFIG}")

    machine.run("nodegraft", "debug", "--bundle", "/root/debug.tar.gz", check=False)
    bundled = unpack(machine, "/root/debug.tar.gz")
    assert f"nodegraft-debug/files{COPY}" in bundled
    said = [foreseen.stdout, foreseen.stderr, joined.stderr, machine.journal("nodegraft")]
    assert not [text for text in (*said, *bundled.values()) if password in text]
    holders = machine.sh(f"grep -rlF -e {password} /etc {STATE_DIRECTORY} -I").split()
    assert {CONFIG, COPY} <= set(holders)
    assert set(machine.sh(f"stat -c %a {' '.join(holders)}").split()) == {"600"}

    uninstall(machine, SKIP_CHECKS)
    assert (machine.read(CONFIG), machine.sh(f"stat -c %a {CONFIG}")) == (owners, "640")
    assert not machine.exists(COPY)
    assert machine.sh(f"grep -rl /var/tmp {STATE_DIRECTORY}/originals"), "the edit is kept"


DEFAULTS = f"\ncontainerd config default >{CONFIG}"


@pytest.mark.parametrize(
    ("owners", "source", "keys"),
    [
        pytest.param(DOCKERS_CONTAINERD, None, {"disabled_plugins"}, id="docker"),
        pytest.param(DEBIANS_CONTAINERD, "none", {"cni.bin_dir"}, id="debian"),
        pytest.param(
            DOCKERS_CONTAINERD + DEFAULTS,
            None,
            # The lab has Debian's build, whose defaults name its own CNI directory.
            {"pinned_images.sandbox", CGROUP_DRIVER, "cni.bin_dirs"},
            id="defaults-of-2",
        ),
        pytest.param(
            DEBIANS_CONTAINERD + DEFAULTS,
            "none",
            {"sandbox_image", CGROUP_DRIVER},
            id="defaults-of-1",
        ),
        pytest.param(
            DEBIANS_CONTAINERD + DEFAULTS,
            None,
            {"sandbox_image", CGROUP_DRIVER},
            id="defaults-of-1-for-upstream",
        ),
    ],
)
@pytest.mark.full
def test_a_stock_file_is_overridden_only_where_a_node_needs_it(
    lab: Lab, machine: Machine, owners: str, source: str | None, keys: set[str]
) -> None:
    machine.sh(owners)
    stock = machine.read(CONFIG)
    lab.config(machine, "iam-ra", extra=spec(containerd={"source": source}) if source else "")

    said = machine.run(*init_command()).stderr

    assert overridden(said) == keys
    assert machine.read(COPY) == stock
    lab.cluster.run_pod(machine.name, image=at.PRIVATE_IMAGE)
    assert init(machine, "--dry-run") == {"changes": []}


@pytest.mark.full
@pytest.mark.parametrize("source", ["none", "upstream"])
def test_a_file_of_version_1_keeps_its_mirror(lab: Lab, machine: Machine, source: str) -> None:
    machine.sh(DEBIANS_CONTAINERD)
    mirror = MIRROR.format(host=at.REGISTRY_HOST).replace(CRI, "plugins.cri")
    # As an editor on Windows saves it.
    text = mirror.replace("version = 2", "[plugins.cri]\nsystemd_cgroup = true")
    machine.write(CONFIG, text.replace("\n", "\r\n").encode("utf-8-sig"))
    lab.config(machine, "iam-ra", extra=spec(containerd={"source": source}))

    assert overridden(machine.run(*init_command()).stderr) == {"systemd_cgroup"}
    lab.cluster.run_pod(machine.name, image=f"{MIRRORED}/busybox")


def test_a_file_that_containerd_could_not_read_stops_the_join(lab: Lab, unjoined: Machine) -> None:
    lab.config(unjoined, "iam-ra")
    for text, cause in (("[plugins\n", "line 1"), ('imports = ["gone.toml"]\n', "gone.toml")):
        unjoined.write(CONFIG, text)
        message = harmless_refusal(unjoined)
        assert CONFIG in message
        assert cause in message


@pytest.mark.full
def test_a_runtime_that_an_operator_adds_stays(lab: Lab, managed_node: ManagedNode) -> None:
    """As NVIDIA's toolkit does it: a drop-in, `config.toml` written anew, and a restart."""
    machine = managed_node.machine
    imports = 'imports = ["/etc/containerd/conf.d/*.toml"]'
    add_import = f"sed -i -e '/^#/d' -e '/^root/i {imports}' {CONFIG}; systemctl restart containerd"

    def starts() -> int:
        return machine.journal("containerd").count("containerd successfully booted")

    with managed_node.pod_undisturbed():
        with repair_paused(machine):
            machine.write(DROP_IN, VENDOR)
            machine.sh(add_import)
            managed_node.wait_until("ctr version")
            before = starts()
        managed_node.wait_until(f"grep -q vendor {CONFIG}")
        managed_node.wait_for_reconcile()
        assert starts() == before + 1, "containerd never ran without the runtime"
        assert managed_node.status()["healthy"]
        run_vendors_pod(lab, machine)

        # The operator's pod does the same at each of its starts.
        machine.sh(add_import)
        managed_node.wait_until(f"! grep -q ^imports {CONFIG}")
        managed_node.wait_until_healthy()
        assert "vendor" in in_force(machine)["plugins"][RUNTIME]["containerd"]["runtimes"]

    machine.run("rm", DROP_IN)
    managed_node.wait_until(f"! grep -q vendor {CONFIG}")


@pytest.mark.full
def test_a_bad_drop_in_is_reported_without_its_credentials(managed_node: ManagedNode) -> None:
    machine = managed_node.machine
    units = invocations(machine)
    try:
        machine.write(DROP_IN, f'[{CRI}.registry.configs."a.test"]\npassword = "hunter2hunter2')
        assert "hunter2" not in managed_node.wait_for_condition("False", "NeedsAttention", DROP_IN)
        assert "last good settings hold" in words(managed_node.status()["problems"])
        assert invocations(machine) == units
    finally:
        machine.run("rm", DROP_IN)


@pytest.mark.full
def test_credentials_that_containerd_refuses_are_not_quoted(lab: Lab, machine: Machine) -> None:
    machine.sh(DEBIANS_CONTAINERD)
    owners = f'version = 2\n[{CRI}.registry.configs."a.test"]\nauth = "hunter2hunter2"\n'
    machine.write(CONFIG, owners)
    config = lab.config(machine, "iam-ra", extra=spec(containerd={"source": "none"}))
    message = refusal(machine, "init", "-c", config.path)
    assert "containerd refuses" in message
    assert "hunter2" not in message
    assert machine.read(CONFIG) == owners


@pytest.mark.full
def test_settings_that_an_earlier_join_dropped_come_back_on_request(
    lab: Lab, machine: Machine
) -> None:
    keep_service_idle(machine)
    machine.write(CONFIG, MIRROR.format(host=at.REGISTRY_HOST))
    lab.config(machine, "iam-ra")
    init(machine)
    # Version 0.1 made no copy.
    machine.run("rm", COPY)
    for path in (f"{STATE_DIRECTORY}/ledger.json", f"{STATE_DIRECTORY}/ledger.copy.json"):
        ledger = json.loads(machine.read(path))
        del ledger["entries"][f"file:{COPY}"]
        machine.write(path, json.dumps(ledger), 0o600)

    said = machine.run(*init_command()).stderr
    assert MIRRORED not in machine.read(CONFIG)

    machine.sh(said.partition("To bring them back, run `")[2].partition("`")[0])
    assert "earlier join" not in machine.run(*init_command()).stderr
    lab.cluster.run_pod(machine.name, image=f"{MIRRORED}/busybox")
