"""The secrets that a node has, and the search for them in what others can read."""

import base64
import io
import json
import tarfile
from urllib.parse import quote

from lab.instance import Lab
from lab.machine import Machine
from lab.nodeconfig import NodeConfig
from support.credential_clients import IDENTITY_DIRECTORY

BEARER_PREFIX = "k8s-aws-v1."
FRAGMENT = 32
"""This much of a secret counts as a leak, so that a clipped or wrapped one is found too."""


def key_fragments(der: bytes) -> list[str]:
    """Base64 of a private key, in pieces that lie within the lines of a PEM file."""
    text = base64.b64encode(der).decode()
    # The first piece is the same in every key of a kind.
    return [text[i : i + FRAGMENT] for i in range(FRAGMENT, len(text) - FRAGMENT, FRAGMENT)]


def known_secrets(lab: Lab, machine: Machine, config: NodeConfig) -> dict[str, list[str]]:
    """By kind, in the spellings in which each travels."""
    known = {"bearer token": [BEARER_PREFIX]}
    for kind, values in lab.aws.issued_secrets(machine.source_address).items():
        spellings = [*values, *(quote(value, safe="") for value in values)]
        if kind == "ECR password":
            spellings += [base64.b64encode(f"AWS:{value}".encode()).decode() for value in values]
        known[kind] = [spelling[:FRAGMENT] for spelling in spellings]
    keys = []
    if config.activation:
        known["activation code"] = [config.activation.code]
        for instance in lab.aws.instances(config.activation.id):
            keys.append(
                json.loads(machine.read(f"{IDENTITY_DIRECTORY}/ssm-{instance.id}.json"))["key"]
            )
    if config.certificate:
        keys.append("".join(config.certificate.key_pem.splitlines()[1:-1]))
    known["private key"] = [piece for key in keys for piece in key_fragments(base64.b64decode(key))]
    return known


def leaks(locations: dict[str, str], known: dict[str, list[str]]) -> list[str]:
    return [
        f"{kind} in {location}"
        for location, text in locations.items()
        for kind, values in known.items()
        if any(value in text for value in values)
    ]


def unpack(machine: Machine, path: str) -> dict[str, str]:
    packed = io.BytesIO((machine.root / path.lstrip("/")).read_bytes())
    with tarfile.open(fileobj=packed, mode="r:gz") as archive:
        files = ((each.name, archive.extractfile(each)) for each in archive)
        return {name: file.read().decode(errors="replace") for name, file in files if file}
