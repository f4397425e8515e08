"""What the tests of bad input share: a machine to reuse, and proof that it was left alone."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from lab import addresses as at
from lab.fleet import Fleet
from lab.instance import Lab
from lab.machine import Machine
from lab.nodeconfig import CONFIG_PATH
from support.driver import differences, fingerprint, invocations, refusal


@contextmanager
def booted_machine(lab: Lab, preinstalled: str | None = None) -> Iterator[Machine]:
    """For a fixture that outlives one test."""
    with ExitStack() as cleanup:
        yield Fleet(lab, cleanup, preinstalled)()


@contextmanager
def assert_unchanged(machine: Machine) -> Iterator[None]:
    """No file outside nodegraft's own directory changes, and no unit starts or stops."""
    files = fingerprint(machine)
    units = invocations(machine)
    yield
    assert differences(files, fingerprint(machine)) == set()
    assert invocations(machine) == units


def harmless_refusal(machine: Machine, *flags: str, source: str = CONFIG_PATH) -> str:
    """The message of an `init` that must fail before it changes the machine."""
    with assert_unchanged(machine):
        return refusal(machine, "init", "-c", source, *flags)


def fix_of(message: str) -> str:
    return message.partition("fix:")[2]


def diagnosis_of(message: str) -> str:
    """What failed and why, without the fix, which may mention other possible causes."""
    return message.partition("fix:")[0]


def edit_config(machine: Machine, old: str, new: str) -> None:
    text = machine.read(CONFIG_PATH)
    assert text.count(old) == 1, text
    machine.write(CONFIG_PATH, text.replace(old, new), 0o600)


@contextmanager
def remote_node_network(lab: Lab, network: str) -> Iterator[None]:
    lab.aws.change_cluster(at.CLUSTER, remote_node_cidrs=[network])
    try:
        yield
    finally:
        lab.aws.change_cluster(at.CLUSTER, remote_node_cidrs=[str(at.NODES)])
