"""One join, with the power cut at four moments of it."""

import secrets
from collections.abc import Iterator
from pathlib import Path

import pytest
from candidate import BINARY, Candidate, candidate, serve_binary
from vm import Vm

from lab.instance import Lab

FIRST_USE_OF_IDENTITY = "RequestManagedInstanceRoleToken"


@pytest.fixture
def node(lab: Lab, image: Path) -> Iterator[Candidate]:
    with candidate(lab, image) as made:
        yield made


def cut_power(vm: Vm, when: str = "true") -> bool:
    """Cut it once that shell condition holds, and boot. True if a last, unsynced write is lost."""
    word = secrets.token_hex(8)
    file = f"/root/{word}"
    assert vm.sh(f"until {when}; do sleep 0.2; done; echo {word} >{file}; cat {file}") == word
    vm.boot()
    return word not in vm.run("cat", file, check=False).stdout


def test_the_next_boot_finishes_the_join(lab: Lab, node: Candidate) -> None:
    vm = node.vm
    lost = {}
    download = vm.traffic.hold(BINARY, after=100, times=1)
    serve_binary(vm)
    fault = lab.aws.add_fault(FIRST_USE_OF_IDENTITY, "drop", client=vm.address, times=None)
    vm.boot()

    vm.wait_for("the download of nodegraft", download.hits)
    lost["while nodegraft downloads"] = cut_power(vm)
    download.remove()
    assert node.activation.code in vm.read("/etc/nodegraft/config.yaml")

    vm.wait_for("a login", lambda: lab.aws.calls(FIRST_USE_OF_IDENTITY, client=vm.address), 0.2)
    (identity,) = node.identities()
    lost["once it has registered with SSM"] = cut_power(vm)
    lab.aws.remove_fault(fault)

    lost["while the software is installed"] = cut_power(vm, "[ -e /usr/bin/kubelet ]")

    (first,) = vm.wait_for("the Node", node.nodes, 0.2)
    lost["once the Node exists"] = cut_power(vm)

    joined = node.wait_until_ready_again()["metadata"]
    assert (joined["name"], joined["uid"]) == (identity, first["metadata"]["uid"])
    assert node.identities() == [identity]
    assert node.output_of_pod("uname -r") == vm.sh("uname -r")
    node.wait_until_healthy()
    assert node.planned_changes() == []
    # A process that syncs the whole disk may happen to save one of them.
    print(f"an unsynced write was lost: {lost}")
    assert any(lost.values())
