"""The time to Ready, from a bare machine and from power-on, and the cost of a token."""

import json
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import yaml

from bench.harness import Run, have, machines, milliseconds, turns
from lab import addresses as at
from lab.host import ARCH, CLUSTER_VERSION, LabError
from lab.instance import Lab
from lab.machine import Machine
from lab.nodeconfig import CONFIG_PATH
from support import nodeadm
from support.aws_tools import AUTHENTICATOR, NO_METADATA, NODEADM, SIGNING_HELPER, copy_binaries

MEGABITS = 200
ESSENTIAL = ("kubelet.gz", "cni-plugins.tgz", "containerd-*.tar.gz", f"runc.{ARCH}")
KUBECONFIG = "/var/lib/kubelet/kubeconfig"
TOKENS = 21


def seconds_to_ready(lab: Lab, name: str, action: Callable[[], object]) -> float:
    """By a watch on the API server, whatever the tool itself waits for."""
    with lab.cluster.api.connect() as connection, ThreadPoolExecutor(1) as pool:
        own = f"/api/v1/nodes?fieldSelector=metadata.name={name}"
        connection.request("GET", own)
        since = json.load(connection.getresponse())["metadata"]["resourceVersion"]
        connection.request("GET", f"{own}&watch=1&resourceVersion={since}")
        events = connection.getresponse()
        began, work = time.monotonic(), pool.submit(action)
        try:
            for line in events:
                conditions = json.loads(line)["object"]["status"].get("conditions", [])
                if any((each["type"], each["status"]) == ("Ready", "True") for each in conditions):
                    return time.monotonic() - began
        finally:
            work.result()
    raise LabError(f"the watch ended before {name} was Ready")


def configure(lab: Lab, machine: Machine) -> None:
    lab.config(machine, "iam-ra")
    shape = ("tbf", "rate", f"{MEGABITS}mbit", "burst", "256k", "latency", "50ms")
    machine.link.site.router.run("tc", "qdisc", "add", "dev", machine.link.port, "root", *shape)


def seconds_from_power_on(lab: Lab, machine: Machine) -> float:
    machine.power_off()
    # As the controller marks a node that has been off for a minute.
    lost = json.dumps({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}})
    lab.kubectl("patch", "node", machine.name, "--subresource=status", f"--patch={lost}")
    return seconds_to_ready(lab, machine.name, machine.boot)


def leave_kubelet_alone(machine: Machine) -> None:
    kubeconfig = yaml.safe_load(machine.read(KUBECONFIG))
    token = json.loads(machine.sh("nodegraft token"))["status"]["token"]
    kubeconfig["users"][0]["user"] = {"token": token}
    machine.sh("systemctl disable --now nodegraft")
    machine.write(KUBECONFIG, json.dumps(kubeconfig), 0o600)


def time_tokens(run: Run, machine: Machine) -> None:
    run.add(
        "token_ms.nodegraft", statistics.median(milliseconds(machine, "nodegraft token", TOKENS))
    )
    if not have(AUTHENTICATOR):
        return
    copy_binaries(machine, AUTHENTICATOR)
    run.identify(machine, AUTHENTICATOR, "version")
    # Its fastest setup: credentials that lie ready in a file.
    keys = json.loads(machine.sh("nodegraft credentials"))
    machine.write(
        "/root/.aws/credentials",
        f"[default]\naws_access_key_id={keys['AccessKeyId']}\n"
        f"aws_secret_access_key={keys['SecretAccessKey']}\n"
        f"aws_session_token={keys['SessionToken']}\n",
        0o600,
    )
    variables = " ".join(f"{name}={value}" for name, value in NO_METADATA.items())
    command = f"{variables} {AUTHENTICATOR} token --cluster-id {at.CLUSTER} --region {at.REGION}"
    run.add("token_ms.authenticator", statistics.median(milliseconds(machine, command, TOKENS)))


def ours(run: Run, lab: Lab, machine: Machine) -> None:
    """The floors are taken on the same machine, with nodegraft out of the way."""
    configure(lab, machine)

    def init() -> None:
        began = time.monotonic()
        machine.run("nodegraft", "init", "-c", CONFIG_PATH)
        run.add("join_verified_s", time.monotonic() - began)

    run.add("join_s.nodegraft", seconds_to_ready(lab, machine.name, init))
    size = sum(each.length for name in ESSENTIAL for each in machine.traffic.requests(name))
    run.add("essential_mb", size / 1e6)
    time_tokens(run, machine)
    run.add("reboot_s.nodegraft", seconds_from_power_on(lab, machine))

    leave_kubelet_alone(machine)
    run.add("reboot_s.floor", seconds_from_power_on(lab, machine))
    machine.sh("systemctl stop kubelet containerd")
    lab.kubectl("delete", "node", machine.name)
    start = seconds_to_ready(lab, machine.name, lambda: machine.sh("systemctl start kubelet"))
    run.add("join_s.floor", size * 8 / 1e6 / MEGABITS + start)


def theirs(run: Run, lab: Lab, machine: Machine) -> None:
    nodeadm.prepare(machine, "iam-ra")
    nodeadm.install_binary(machine)
    run.identify(machine, NODEADM, "--version")
    # nodeadm counts on package lists, and is not charged for them.
    machine.sh("apt-get update")
    configure(lab, machine)
    line = CLUSTER_VERSION.rpartition(".")[0]
    script = f"nodeadm install {line} -p iam-ra && nodeadm init -c {nodeadm.SOURCE}"
    took = seconds_to_ready(
        lab, machine.name, lambda: machine.run("sh", "-c", script, env=NO_METADATA)
    )
    run.add("join_s.nodeadm", took)


def measure(run: Run, lab: Lab) -> None:
    for contender in turns(
        [ours, theirs] if have(NODEADM, AUTHENTICATOR, SIGNING_HELPER) else [ours]
    ):
        with machines(lab) as fleet:
            contender(run, lab, fleet())
