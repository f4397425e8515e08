"""User data from `nodegraft cloud-init`, as the real cloud-init checks and runs it."""

import base64
import gzip
import hashlib
import secrets
from typing import Any

import pytest
import yaml

from lab.fleet import Fleet
from lab.host import TESTS, wait_for
from lab.instance import Lab
from lab.machine import USER, Machine
from lab.nodeconfig import CERTIFICATE_PATH, CONFIG_PATH, KEY_PATH
from lab.product import product_binary
from support.cloud_init import FILE, SEED, URL, ready_node, seed
from support.driver import SAVED_CONFIG, refusal
from support.joined import slots_used

TRICKY = """  node:
    labels: {answer: no, version: 1.10}
  kubelet:
    flags: ["--kernel-memcg-notification=false"]  # it's "$(touch /pwned)" `id` {{ x }} \\n
"""
LIMIT = 16 * 1024


def user_data(machine: Machine, config: str, *flags: str) -> tuple[str, str]:
    """What an ordinary user is given, and told."""
    command = ("nodegraft", "cloud-init", "-c", "-", "--url", URL, *flags)
    result = machine.run(*command, stdin=config, user=USER)
    return result.stdout, result.stderr


def files(text: str) -> dict[str, Any]:
    return {each["path"]: each for each in yaml.safe_load(text)["write_files"]}


def content(entry: Any) -> bytes:
    if "encoding" in entry:
        return gzip.decompress(base64.b64decode(entry["content"]))
    return str(entry["content"]).encode()


@pytest.mark.parametrize(
    "ending",
    [
        TRICKY,
        "# no newline",
        "\n\n",
        "# tab\t\r\n",
        "# é \u2028 \x85\n",
        "   \n#  \n#\n",
        "#" * 40_000,
    ],
    ids=["tricky", "unended", "blank", "crlf", "unicode", "spaces", "large"],
)
def test_the_configuration_arrives_byte_for_byte(lab: Lab, unjoined: Machine, ending: str) -> None:
    config = lab.config(unjoined, "ssm").text + ending
    text, log = user_data(unjoined, config)
    assert content(files(text)[SAVED_CONFIG]) == config.encode()
    assert text.isascii()
    assert len(text) < LIMIT
    assert "holds a secret" in log


def test_user_data_past_the_limit_says_why(lab: Lab, unjoined: Machine) -> None:
    text, log = user_data(
        unjoined, f"{lab.config(unjoined, 'ssm').text}# {secrets.token_hex(LIMIT)}\n"
    )
    assert f"has {len(text)} bytes, and EC2 takes {LIMIT}" in log


def test_the_hash_is_this_programs_unless_given(lab: Lab, unjoined: Machine) -> None:
    config, given = lab.config(unjoined, "ssm").text, "AB" * 32
    assert (
        hashlib.sha256(product_binary().read_bytes()).hexdigest() in user_data(unjoined, config)[0]
    )
    assert given.lower() in user_data(unjoined, config, "--sha256", given)[0]
    command = ("cloud-init", "-c", CONFIG_PATH, "--url")
    assert "64 hex digits" in refusal(unjoined, *command, URL, "--sha256", "abc")
    assert "https://" in refusal(unjoined, *command, "nodegraft")


@pytest.mark.parametrize("tool", ["curl", pytest.param("python", marks=pytest.mark.full)])
def test_a_machine_joins_at_boot_and_never_runs_a_wrong_download(
    lab: Lab, new_machine: Fleet, tool: str
) -> None:
    machine = new_machine()
    config = lab.config(machine, "ssm", extra=TRICKY)
    seed(machine, user_data(machine, config.text, "--zone", "no")[0])
    if tool == "python":
        machine.run("rm", "/usr/bin/curl")
    machine.reboot()
    wait_for("a refusal", lambda: "does not have the SHA-256" in machine.journal("nodegraft"), 120)
    assert not machine.exists("/usr/bin/nodegraft")

    with machine.traffic.replace(FILE, product_binary().read_bytes()):
        machine.reboot()
        labels = ready_node(lab, machine)["metadata"]["labels"]
    assert (labels["answer"], labels["version"]) == ("no", "1.10")
    assert labels["topology.kubernetes.io/zone"] == "no"
    assert machine.sh("cd /etc/nodegraft; stat -c '%a %n' *") == "600 config.yaml"
    assert slots_used(lab, config) == 1
    assert config.activation
    logs = machine.journal() + machine.sh("cat /var/log/cloud-init*.log")
    assert config.activation.code not in logs
    assert "signature" not in machine.journal("nodegraft")
    assert machine.traffic.metadata_packets() == 0
    wait_for("health", lambda: not machine.run("nodegraft", "status", check=False).returncode)


@pytest.mark.full
def test_the_examples_add_to_the_user_data(lab: Lab, machine: Machine) -> None:
    machine.write("/root/0.yaml", user_data(machine, lab.config(machine, "iam-ra").text)[0])
    files = {"CERTIFICATE": CERTIFICATE_PATH, "PRIVATEKEY": KEY_PATH}
    for number, example in enumerate((TESTS.parent / "cloud-init/examples").iterdir(), 1):
        text = example.read_text()
        for word, path in files.items():
            text = text.replace(word, machine.sh(f"base64 -w0 {path}"))
        machine.write(f"/root/{number}.yaml", text)
    machine.run("rm", *files.values())
    seed(machine, machine.read("/root/0.yaml"))
    parts = " ".join(f"-a {number}.yaml:cloud-config" for number in range(3))
    machine.sh(f"cloud-init devel make-mime {parts} > {SEED}/user-data")

    with machine.traffic.replace(FILE, product_binary().read_bytes()):
        machine.reboot()
        ready_node(lab, machine)
    assert "max_concurrent_downloads = 7" in machine.read("/etc/containerd/config.toml")
    assert machine.exists("/srv/volumes")
