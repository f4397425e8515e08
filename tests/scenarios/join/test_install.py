"""`install` prepares an image, which later joins with nothing left to download."""

import pytest

from lab import addresses as at
from lab.fleet import Fleet
from lab.instance import Lab
from lab.machine import Machine
from lab.nodeconfig import Provider
from support.driver import SAVED_CONFIG, STATE_DIRECTORY, fingerprint, init, invocations, refusal
from support.runtimes import package_of, running_binary


@pytest.mark.parametrize(
    ("asked", "version", "provider", "flags"),
    [
        pytest.param("1.34", "1.34.3", "ssm", (), id="minor"),
        pytest.param("1.33.4", "1.33.4", "iam-ra", (), id="older-patch", marks=pytest.mark.full),
        pytest.param("1.34", "1.34.3", "iam-ra", ("--containerd-source=docker",), id="package"),
    ],
)
def test_an_image_built_without_systemd_joins_with_no_download(
    lab: Lab,
    new_machine: Fleet,
    asked: str,
    version: str,
    provider: Provider,
    flags: tuple[str, ...],
) -> None:
    image = new_machine(systemd=False)
    install = ("nodegraft", "install", asked, "-p", provider, *flags)
    assert version in image.run(*install).stdout
    assert image.traffic.requests("kubelet.gz")
    assert image.traffic.requests("*ssm*") == [], "it needs no installer or signing key of AWS's"

    assert image.sh("kubelet --version").startswith(f"Kubernetes v{version}")
    image.sh(
        "containerd --version; runc --version; iptables --version; test -x /opt/cni/bin/bridge"
    )
    for path in (f"{STATE_DIRECTORY}/identity", SAVED_CONFIG, "/var/lib/kubelet/kubeconfig"):
        assert not image.exists(path)
    assert image.read("/etc/machine-id") == ""
    assert lab.aws.calls(client=image.source_address) == []

    files = fingerprint(image, state=True)
    requests = image.traffic.requests()
    image.run(*install)
    assert fingerprint(image, state=True) == files

    image.boot()
    assert not invocations(image)["kubelet"]
    assert image.sh("systemctl --failed --no-legend") == ""
    lab.config(image, provider)
    summary = init(image)
    assert summary["status"] == "Ready"
    assert summary["kubelet"].startswith(f"v{version}")
    assert image.traffic.requests() == requests
    assert image.traffic.metadata_packets() == 0
    if flags:
        assert package_of(image, running_binary(image)) == "containerd.io"
        assert not image.traffic.requests(f"{at.GITHUB_HOST}/*")
        assert image.sh("systemctl is-enabled containerd") == "enabled"
        assert init(image, "--dry-run") == {"changes": []}
    lab.cluster.run_pod(summary["name"])


def test_a_version_that_is_not_released_is_refused_with_those_that_are(machine: Machine) -> None:
    before = fingerprint(machine)
    for asked, offered in (("1.99", "1.34"), ("1.33.99", "1.33.4")):
        message = refusal(machine, "install", asked, "-p", "ssm")
        assert asked in message
        assert offered in message
    assert fingerprint(machine) == before


def test_init_without_systemd_points_to_install(lab: Lab, new_machine: Fleet) -> None:
    image = new_machine(systemd=False)
    config = lab.config(image, "ssm")
    before = fingerprint(image)
    assert "nodegraft install" in refusal(image, "init", "-c", config.path)
    assert fingerprint(image) == before
    assert lab.aws.calls(client=image.source_address) == []
