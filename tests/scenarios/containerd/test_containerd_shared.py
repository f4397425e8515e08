"""Upstream's containerd and runc go in front of those that others run on only if that is asked."""

import pytest

from lab import addresses as at
from lab.instance import Lab
from lab.machine import Machine
from support.assertions import assert_unchanged, harmless_refusal
from support.driver import SAVED_CONFIG, init, refusal
from support.joined import spec
from support.preexisting import DEBIANS_CONTAINERD
from support.runtimes import running_binary
from support.upgrade import NEW_LINE, failed_upgrade, upgrade

CONFIG = "/etc/containerd/config.toml"
DOCKER = "/usr/bin/dockerd"
OURS = ("/usr/local/bin/containerd", "/usr/local/sbin/runc")
NODEADMS_CONFIG = f"""\
version = 2
imports = ["/etc/containerd/config.d/*.toml"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{at.PAUSE_IMAGE}"
# Added by hand.
[plugins."io.containerd.grpc.v1.cri".registry.mirrors."mirrored.lab.test"]
endpoint = ["https://{at.REGISTRY_HOST}"]
"""


@pytest.mark.full
def test_an_old_containerd_that_others_use_needs_a_named_source(lab: Lab, machine: Machine) -> None:
    machine.sh(DEBIANS_CONTAINERD)
    config = lab.config(machine, "iam-ra")

    machine.write(DOCKER, "#!/bin/sh\n", 0o755)
    message = harmless_refusal(machine)
    assert [word for word in ("1.6.20", "Docker", "containerd.source") if word not in message] == []
    assert "Docker" in harmless_refusal(machine, "--dry-run")
    with assert_unchanged(machine):
        assert "Docker" in refusal(machine, "install", NEW_LINE)

    machine.sh(
        f"rm {DOCKER}; ctr --namespace theirs images pull {at.BUSYBOX_IMAGE}:latest;"
        f" ctr --namespace theirs run --rm {at.BUSYBOX_IMAGE}:latest theirs true"
    )
    assert "theirs" in harmless_refusal(machine)
    machine.run("systemctl", "stop", "containerd")
    assert "theirs" in harmless_refusal(machine)

    machine.write(config.path, config.text + spec(containerd={"source": "upstream"}), 0o600)
    assert init(machine)["status"] == "Ready"
    assert running_binary(machine) == OURS[0]


@pytest.mark.full
def test_an_upgrade_of_an_adopted_node_asks_too(lab: Lab, machine: Machine) -> None:
    machine.sh(DEBIANS_CONTAINERD)
    machine.write(CONFIG, NODEADMS_CONFIG)
    machine.write("/opt/nodeadm/tracker", "Artifacts: {Containerd: distro}\n")
    machine.write(DOCKER, "#!/bin/sh\n", 0o755)
    config = lab.config(machine, "iam-ra")
    init(machine)
    assert running_binary(machine) == "/usr/bin/containerd"

    with assert_unchanged(machine):
        assert "Docker" in failed_upgrade(machine)

    machine.write(SAVED_CONFIG, config.text + spec(containerd={"source": "none"}), 0o600)
    init(machine, config=None)
    assert upgrade(machine)["result"] == "unchanged"
    assert [path for path in OURS if machine.exists(path)] == []

    machine.write(config.path, config.text + spec(containerd={"source": "upstream"}), 0o600)
    assert upgrade(machine, NEW_LINE, "-c", config.path)["result"] == "upgraded"
    assert running_binary(machine) == OURS[0]
    lab.cluster.run_pod(machine.name, image="mirrored.lab.test/busybox")
