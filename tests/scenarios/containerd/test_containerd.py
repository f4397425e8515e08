"""containerd comes from each of its sources, or is the one that was there."""

import tomllib

import pytest

from lab import addresses as at
from lab.instance import Lab
from lab.machine import Machine
from support.driver import fingerprint, init, refusal
from support.joined import join, slots_used, spec
from support.preexisting import DEBIANS_CONTAINERD, DOCKERS_CONTAINERD
from support.runtimes import package_of, running_binary


@pytest.mark.parametrize(
    ("source", "binary", "package"),
    [
        # Bookworm's own is too old for the lab's Kubernetes.
        pytest.param(None, "/usr/local/bin/containerd", "", id="default"),
        pytest.param("upstream", "/usr/local/bin/containerd", "", id="upstream"),
        pytest.param("distro", "/usr/bin/containerd", "containerd", id="distro"),
        pytest.param("docker", "/usr/bin/containerd", "containerd.io", id="docker"),
    ],
)
@pytest.mark.full
def test_a_pod_runs_on_containerd_from_each_source(
    lab: Lab, machine: Machine, source: str | None, binary: str, package: str
) -> None:
    joined = join(lab, machine, **({"containerd": {"source": source}} if source else {}))

    assert running_binary(machine) == binary
    assert package_of(machine, binary) == package
    assert bool(machine.traffic.requests(f"{at.GITHUB_HOST}/*")) == (not package)
    assert machine.sh("systemctl is-enabled containerd") == "enabled"
    pod = lab.cluster.run_pod(joined.name, image=at.PRIVATE_IMAGE)
    lab.cluster.wait_until_serving(joined.name)
    assert int(lab.kubectl("exec", pod, "--", "sh", "-c", "ulimit -Sn").stdout) > 1024
    assert init(machine, "--dry-run") == {"changes": []}


def test_a_dead_repository_does_not_hide_the_systems_containerd(
    lab: Lab, unjoined: Machine
) -> None:
    unjoined.write("/etc/apt/sources.list.d/dead.list", "deb http://127.0.0.1:9/ stable main\n")
    config = lab.config(unjoined, "iam-ra", extra=spec(containerd={"source": "distro"}))
    said = unjoined.run("nodegraft", "init", "-c", config.path, "--dry-run").stderr
    assert "containerd 1.6.20 is older than" in said


def test_the_source_none_needs_a_containerd_and_then_uses_it(lab: Lab, machine: Machine) -> None:
    config = lab.config(machine, "ssm", extra=spec(containerd={"source": "none"}))
    before = fingerprint(machine)
    message = refusal(machine, "init", "-c", config.path)
    assert "no containerd" in message
    assert "spec.containerd.source" in message
    assert fingerprint(machine) == before
    slots_of_the_refusal = slots_used(lab, config)

    machine.sh(DEBIANS_CONTAINERD)
    summary = init(machine)
    assert running_binary(machine) == "/usr/bin/containerd"
    assert not machine.traffic.requests(f"{at.GITHUB_HOST}/*")
    lab.cluster.run_pod(summary["name"])
    assert (slots_of_the_refusal, slots_used(lab, config)) == (0, 1)


@pytest.mark.full
def test_a_good_containerd_is_kept_with_its_data(lab: Lab, machine: Machine) -> None:
    machine.write("/etc/containerd/config.toml", 'version = 2\nroot = "/var/elsewhere"\n')
    machine.sh(DOCKERS_CONTAINERD + "ctr namespaces create earlier")
    binary = fingerprint(machine)["/usr/bin/containerd"]

    joined = join(lab, machine)

    assert running_binary(machine) == "/usr/bin/containerd"
    assert fingerprint(machine)["/usr/bin/containerd"] == binary
    assert not machine.traffic.requests(f"{at.GITHUB_HOST}/*")
    assert tomllib.loads(machine.sh("containerd config dump"))["root"] == "/var/elsewhere"
    assert "earlier" in machine.sh("ctr namespaces list --quiet").split()
    joined.run_pod()
    assert init(machine, "--dry-run") == {"changes": []}


@pytest.mark.full
def test_a_containerd_that_is_too_old_is_replaced_by_upstreams(lab: Lab, machine: Machine) -> None:
    machine.sh(DEBIANS_CONTAINERD)
    joined = join(lab, machine)

    assert running_binary(machine) == "/usr/local/bin/containerd"
    assert package_of(machine, "/usr/bin/containerd") == "containerd"
    joined.run_pod()
    assert init(machine, "--dry-run") == {"changes": []}
