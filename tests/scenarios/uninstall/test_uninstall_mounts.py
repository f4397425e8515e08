"""`uninstall` never deletes across a mount, and unmounts only what belongs to pods."""

import json
import secrets
from shlex import quote

import pytest

from lab import addresses as at
from lab.instance import Lab
from lab.machine import Machine
from support.assertions import diagnosis_of
from support.driver import STATE_DIRECTORY, fingerprint, pause_repair, refusal
from support.joined import JoinedNode, join
from support.uninstall import SKIP_CHECKS, mount_points, uninstall

pytestmark = pytest.mark.preinstalled

KUBELET = "/var/lib/kubelet"
STAGING = f"{KUBELET}/plugins/kubernetes.io/csi"
"""kubelet itself clears out what it does not know under `pods`, but not here."""
KUBELET_AT_BOOT = "/etc/systemd/system/multi-user.target.wants/kubelet.service"
DATA = "/var/precious"
"""On the same filesystem as /var/lib/kubelet, so a bind of it has the same device number."""


def fill(machine: Machine, directory: str) -> None:
    for name in ("ledger.db", "deeper/still/notes"):
        machine.write(f"{directory}/{name}", secrets.token_hex(16))


def contents(machine: Machine, *directories: str) -> set[str]:
    digests = machine.run("find", *directories, "-type", "f", "-exec", "cksum", "{}", "+")
    return set(digests.stdout.splitlines())


def bind(machine: Machine, source: str, target: str, how: str = "--bind") -> None:
    machine.sh(f"mkdir -p {quote(target)}; mount {how} {quote(source)} {quote(target)}")


def mounts_under(machine: Machine, directory: str) -> set[str]:
    return {each for each in mount_points(machine) if each.startswith(f"{directory}/")}


def run_pod_with_sub_paths(joined: JoinedNode, *paths: str) -> None:
    """kubelet binds each `subPath` of a host's volume into the pod's own directory."""
    name = f"pod-{secrets.token_hex(4)}"
    container = {
        "name": name,
        "image": at.BUSYBOX_IMAGE,
        "command": ["sleep", "infinity"],
        "volumeMounts": [
            {"name": "host", "subPath": path.lstrip("/"), "mountPath": f"/host{path}"}
            for path in paths
        ],
    }
    spec = {
        "nodeName": joined.name,
        "terminationGracePeriodSeconds": 0,
        "containers": [container],
        "volumes": [{"name": "host", "hostPath": {"path": "/"}}],
    }
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
    joined.lab.kubectl("create", "-f", "-", stdin=json.dumps(pod))
    joined.lab.cluster.wait_until_ready("pod", name)


def test_what_pods_have_mounted_is_unmounted_and_keeps_its_data(lab: Lab, machine: Machine) -> None:
    joined = join(lab, machine)
    inner = "/srv/shared tree/inner"
    machine.sh(f"mkdir -p '{inner}'; mount -t tmpfs inner '{inner}'")
    kept = (DATA, "/etc/precious", inner)
    for directory in kept:
        fill(machine, directory)
    before = contents(machine, *kept)
    mounted = mounts_under(machine, "/srv")

    run_pod_with_sub_paths(joined, "/etc", DATA, f"{DATA}/ledger.db")
    assert len([each for each in mount_points(machine) if "volume-subpaths" in each]) == 3
    for name in ("plain", "with two spaces", "tab\tand\nnewline", r"back\040slash", "x (deleted)"):
        bind(machine, DATA, f"{STAGING}/{name}/globalmount")
    bind(machine, "/etc/precious", f"{STAGING}/plain/globalmount")
    bind(machine, DATA, f"{STAGING}/hidden/below")
    machine.run("mount", "-t", "tmpfs", "cover", f"{STAGING}/hidden")
    # Unmounting the copy of `inner` would spread to the original, with which it is shared.
    bind(machine, "/srv/shared tree", f"{STAGING}/recursive", "--rbind")
    machine.sh(f"ln -s {DATA} {KUBELET}/pod-resources/link")
    machine.write(f"{STAGING}/a driver's volume/data", "not mounted\n")

    uninstall(machine, SKIP_CHECKS, "--force")

    assert mounts_under(machine, "/srv") == mounted
    assert contents(machine, *kept) == before
    assert mounts_under(machine, KUBELET) == set()
    assert not machine.exists(f"{KUBELET}/pods")
    assert not machine.exists(f"{KUBELET}/pod-resources")
    assert machine.read(f"{STAGING}/a driver's volume/data") == "not mounted\n"


def test_a_busy_mount_stops_it_before_anything_is_deleted(lab: Lab, machine: Machine) -> None:
    join(lab, machine)
    fill(machine, DATA)
    volume = f"{STAGING}/in use"
    bind(machine, DATA, volume)
    machine.run(
        "systemd-run",
        "--unit=holder",
        "--service-type=exec",
        f"--working-directory={volume}",
        "sleep",
        "infinity",
    )
    files = fingerprint(machine)
    data = contents(machine, DATA)

    assert volume in diagnosis_of(refusal(machine, "uninstall", "--force"))
    assert files.keys() - fingerprint(machine).keys() == {KUBELET_AT_BOOT}
    assert volume in mount_points(machine)
    assert contents(machine, DATA) == data

    machine.run("systemctl", "stop", "holder")
    uninstall(machine)
    assert mounts_under(machine, KUBELET) == set()
    assert contents(machine, DATA) == data


def test_mounts_that_are_no_volumes_stay_with_their_data(lab: Lab, machine: Machine) -> None:
    machine.sh(f"mkdir -p {KUBELET}; mount -t tmpfs -o size=16g,mode=755 own-disk {KUBELET}")
    machine.write(f"{KUBELET}/notes", "the owner's\n")
    join(lab, machine)
    # kubelet would clear out the mount among the pods' logs.
    pause_repair(machine)
    machine.run("systemctl", "stop", "kubelet")
    fill(machine, DATA)
    before = contents(machine, DATA, f"{KUBELET}/notes")
    parents = (
        "/etc/kubernetes",
        "/etc/kubernetes/pki",
        STATE_DIRECTORY,
        f"{STATE_DIRECTORY}/cache",
        f"{STATE_DIRECTORY}/identity",
        "/etc/cni/net.d",
        KUBELET,
        "/var/lib/containerd",
        "/var/log/pods",
    )
    targets = {f"{each}/the owner's" for each in parents} | {"/var/lib/cni"}
    for target in targets:
        bind(machine, DATA, target)
    machine.sh(f"rm -r /var/log/containers; ln -s {DATA} /var/log/containers")
    machine.write(f"{STATE_DIRECTORY}/notes", "the owner's\n")

    uninstall(machine, "--force")

    assert contents(machine, DATA, f"{KUBELET}/notes") == before
    assert machine.exists(f"{STATE_DIRECTORY}/notes")
    assert {KUBELET, *targets} - mount_points(machine) == set()
    assert not machine.exists(f"{KUBELET}/pods")


def test_a_root_directory_that_holds_other_things_keeps_them(lab: Lab, machine: Machine) -> None:
    root = "/var/data"
    machine.sh(f"mkdir -p {root}/archive; mount -t tmpfs archive {root}/archive")
    theirs = [f"{root}/{name}" for name in ("archive", "checkpoints", "pki", "training_state")]
    for directory in theirs:
        fill(machine, directory)
    before = contents(machine, *theirs)
    joined = join(lab, machine, kubelet={"flags": [f"--root-dir={root}"]})
    pod = joined.run_pod()
    machine.run("ip", "route", "delete", "default")
    assert pod in diagnosis_of(refusal(machine, "uninstall"))

    uninstall(machine, SKIP_CHECKS, "--force")

    assert contents(machine, *theirs) == before
    assert mounts_under(machine, root) == {f"{root}/archive"}
    assert not machine.exists(f"{root}/pods")
