"""A node in the care of its daemon, as an operator and the cluster see it."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from lab.host import CLUSTER_VERSION, LabError, wait_for
from lab.instance import Lab, Service
from lab.machine import Machine
from lab.nodeconfig import NodeConfig, Provider
from support.assertions import booted_machine
from support.driver import SAVED_CONFIG, init
from support.joined import spec

DAY = 86400
TIMEOUT = 180
NO_COREDNS = "the cluster has no CoreDNS"
METRICS = "127.0.0.1:9641"
KUBECTL = "/usr/local/bin/kubectl"
"""Nothing on the node runs it, so damage to it disturbs nothing else."""


def scrape(machine: Machine, address: str = METRICS) -> dict[str, float]:
    """Samples by name and labels, without the common prefix. Empty if nothing answers."""
    page = machine.run("curl", "-fs", "-m10", f"http://{address}/metrics", check=False).stdout
    samples = (line.rpartition(" ") for line in page.splitlines() if not line.startswith("#"))
    return {name.removeprefix("nodegraft_"): float(value) for name, _, value in samples if name}


def names(changes: list[Any]) -> set[str]:
    return {change["name"] for change in changes}


def words(problems: list[Any]) -> str:
    assert all(each["what"] and each["cause"] and each["fix"] for each in problems), problems
    return "\n".join(f"{each['what']}: {each['cause']}. {each['fix']}" for each in problems)


def beside_coredns(warnings: list[Any]) -> list[Any]:
    """The lab's cluster has none, of which every node warns."""
    return [each for each in warnings if NO_COREDNS not in str(each)]


def warnings_in(log: str) -> list[str]:
    return beside_coredns([line for line in log.splitlines() if "warning" in line])


def report_of(machine: Machine, verb: str) -> Any:
    result = machine.run("nodegraft", verb, "-o", "json", check=False)
    assert result.stdout, result.stderr
    report = json.loads(result.stdout)
    assert result.returncode == (0 if report["healthy"] else 1), report
    return report


@contextmanager
def outage(lab: Lab, *services: Service) -> Iterator[None]:
    try:
        for service in services:
            lab.stop(service)
        yield
    finally:
        for service in reversed(services):
            lab.start(service)


@dataclass(frozen=True)
class ManagedNode:
    lab: Lab
    machine: Machine
    name: str
    config: NodeConfig

    def status(self) -> Any:
        return report_of(self.machine, "status")

    def repair(self) -> Any:
        return report_of(self.machine, "repair")

    def metrics(self) -> dict[str, float]:
        return scrape(self.machine)

    def node(self) -> Any:
        return self.lab.cluster.find("node", self.name)

    def condition(self) -> Any:
        conditions = (self.node() or {}).get("status", {}).get("conditions", [])
        return next((each for each in conditions if each["type"] == "NodegraftHealthy"), {})

    def events(self, reason: str) -> list[str]:
        about = f"involvedObject.kind=Node,involvedObject.name={self.name},reason={reason}"
        found = self.lab.cluster.find("events", "--all-namespaces", f"--field-selector={about}")
        items = (found or {}).get("items", [])
        return [each["message"] for each in items for _ in range(each.get("count") or 1)]

    def edit(self, **blocks: object) -> None:
        """Rewrite the daemon's configuration with these blocks in place of any earlier ones."""
        self.machine.write(SAVED_CONFIG, self.config.text + spec(**blocks), 0o600)

    def wait[T](self, what: str, probe: Callable[[], T | None]) -> T:
        started = time.monotonic()
        try:
            value = wait_for(what, probe, TIMEOUT)
        except LabError as error:
            status = self.machine.run("nodegraft", "status", check=False)
            journal = self.machine.journal("nodegraft")[-6000:]
            raise LabError(f"{error}\n{status.stdout}{status.stderr}{journal}") from None
        print(f"{time.monotonic() - started:5.1f} s for {what}")
        return value

    def wait_until(self, script: str) -> None:
        command = ("bash", "-c", script)
        self.wait(f"`{script}`", lambda: not self.machine.run(*command, check=False).returncode)

    def wait_until_healthy(self) -> None:
        self.wait("a healthy status", lambda: self.status()["healthy"])

    def wait_for_condition(self, status: str, reason: str, mentions: str = "") -> str:
        def message() -> list[str]:
            found = self.condition()
            matches = (found.get("status"), found.get("reason")) == (status, reason)
            return [found["message"]] if matches and mentions in found["message"] else []

        return self.wait(f"the condition {reason} {mentions}", message)[0]

    def wait_for_events(self, reason: str, *subjects: str) -> None:
        def told() -> bool:
            messages = self.events(reason)
            return all(any(subject in each for each in messages) for subject in subjects)

        self.wait(f"{reason} Events about {', '.join(subjects)}", told)

    def wait_for_reconcile(self) -> dict[str, float]:
        """The metrics after a reconcile that began from now on, prompted by touching a file."""
        now = time.time()
        self.machine.run("touch", SAVED_CONFIG)

        def after_a_reconcile() -> dict[str, float] | None:
            seen = self.metrics()
            ended = seen.get("last_pass_timestamp_seconds", 0)
            return seen if ended - seen.get("last_pass_duration_seconds", 0) > now else None

        return self.wait("a reconcile", after_a_reconcile)

    @contextmanager
    def pod_undisturbed(self) -> Iterator[None]:
        """Start a pod, whose process must outlive the block and still be kubelet's."""
        pod = self.lab.cluster.run_pod(self.name, "echo $RANDOM$RANDOM > /tmp/run")
        self.lab.cluster.wait_until_serving(self.name)
        ask = ("exec", pod, "--", "cat", "/tmp/run")

        def run_id() -> str:
            return self.wait("the pod's answer", lambda: self.lab.kubectl(*ask, check=False).stdout)

        try:
            before = run_id()
            yield
            assert run_id() == before
        finally:
            self.lab.kubectl("delete", "pod", pod, "--wait=false", check=False)

    def restore(self) -> None:
        """Undo a test's edits and damage, and start the count of repairs over."""
        if self.machine.run("cat", SAVED_CONFIG, check=False).stdout != self.config.text:
            self.edit()
        self.machine.run("nodegraft", "repair", "--resume")
        self.wait("a repair to succeed", lambda: self.repair()["healthy"])


def join_managed(
    lab: Lab,
    machine: Machine,
    provider: Provider = "iam-ra",
    *,
    overlay: bool = False,
    extra: str = "",
) -> ManagedNode:
    """Join, with no certificate near its end, and wait for the daemon's first good report."""
    anchor = lab.account.arns.trust_anchor
    certificate = lab.aws.issue_certificate(anchor, machine.name, valid_until=365 * DAY)
    config = lab.config(machine, provider, overlay=overlay, extra=extra, certificate=certificate)
    node = ManagedNode(lab, machine, init(machine)["name"], config)
    node.wait_for_condition("True", "Healthy")
    return node


@contextmanager
def joined_for_module(lab: Lab, *, overlay: bool = False) -> Iterator[ManagedNode]:
    with booted_machine(lab, CLUSTER_VERSION) as machine:
        yield join_managed(lab, machine, overlay=overlay)


@contextmanager
def dropping(machine: Machine, match: str) -> Iterator[None]:
    """In a chain that no check of the rules reads."""
    rule = f"chain c {{ type filter hook postrouting priority 0; {match} drop; }}"
    machine.run("nft", "-f", "-", stdin=f"table ip fault {{ {rule}\n}}")
    try:
        yield
    finally:
        machine.sh("nft delete table ip fault")
