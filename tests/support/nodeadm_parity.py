"""Two machines that differ only in which binary is called nodeadm, and what each shows."""

import json
import tomllib
from collections.abc import Iterator, Mapping
from typing import Any

from lab.fleet import Fleet
from lab.host import CLUSTER_VERSION
from lab.machine import Machine
from lab.nodeconfig import Provider
from support import nodeadm
from support.joined import JoinedNode
from support.preexisting import DOCKERS_CONTAINERD

type Facts = dict[str, object]

ABSENT = "(absent)"
MERGED_FLAGS = ("--node-labels", "--feature-gates")
"""kubelet adds these up when they are repeated. Of any other, the last counts."""
PER_MACHINE = ("bootID", "machineID", "systemUUID")


def machine_pair(fleet: Fleet) -> tuple[Machine, Machine]:
    """The first has AWS's nodeadm, and the second a link of that name to nodegraft."""
    theirs, ours = fleet(), fleet()
    nodeadm.install_binary(theirs)
    ours.run("ln", "-s", "nodegraft", "/usr/local/bin/nodeadm")
    return theirs, ours


def joined_pair(fleet: Fleet, provider: Provider, extra: str) -> tuple[JoinedNode, JoinedNode]:
    theirs, ours = machine_pair(fleet)
    for machine in (theirs, ours):
        machine.sh(DOCKERS_CONTAINERD)
        nodeadm.prepare(machine, provider)
    nodeadm.install(theirs, provider)
    line = CLUSTER_VERSION.rpartition(".")[0]
    nodeadm.run(ours, "install", line, "--credential-provider", provider)
    lab = fleet.lab
    return (
        nodeadm.init(lab, theirs, lab.config(theirs, provider, extra=extra)),
        nodeadm.init(lab, ours, lab.config(ours, provider, extra=extra)),
    )


def leaves(value: object, path: str = "") -> Iterator[tuple[str, object]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from leaves(inner, f"{path}.{key}" if path else key)
    else:
        yield path, value


def facts(node: JoinedNode, document: object) -> Facts:
    """By dotted path, with placeholders for the node's name and address."""
    text = json.dumps(document).replace(node.name, "NAME")
    return dict(leaves(json.loads(text.replace(node.machine.address, "ADDRESS"))))


def kubelet_flags(node: JoinedNode) -> dict[str, Any]:
    flags: dict[str, Any] = {}
    words = node.kubelet_arguments()
    while words:
        name, joined, value = words.pop(0).partition("=")
        if not joined:
            value = words.pop(0) if words and not words[0].startswith("-") else "true"
        if name in MERGED_FLAGS:
            flags.setdefault(name, {}).update(pair.split("=") for pair in value.split(","))
        else:
            flags[name] = value
    return flags


def containerd_settings(node: JoinedNode) -> dict[str, Any]:
    return tomllib.loads(node.machine.sh("containerd config dump"))


def node_object(node: JoinedNode) -> dict[str, Any]:
    """Without times, the machine's own IDs, and what kubelet and the daemon report late."""
    found = node.node()
    status = found["status"]
    status.pop("images", None)
    status["conditions"] = {each["type"]: each["status"] for each in status["conditions"]}
    status["runtimeHandlers"] = {each["name"]: each for each in status["runtimeHandlers"]}
    for key in PER_MACHINE:
        del status["nodeInfo"][key]
    metadata = {key: found["metadata"][key] for key in ("name", "labels", "annotations")}
    for key in ("state", "report"):
        metadata["annotations"].pop(f"nodegraft.io/{key}", None)
    return {"metadata": metadata, "spec": found["spec"], "status": status}


def differences(
    theirs: Mapping[str, object], ours: Mapping[str, object]
) -> dict[str, tuple[object, object]]:
    pairs = {key: (theirs.get(key, ABSENT), ours.get(key, ABSENT)) for key in {*theirs, *ours}}
    return {key: pair for key, pair in sorted(pairs.items()) if pair[0] != pair[1]}
