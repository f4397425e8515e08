"""User data from `nodegraft cloud-init`, as the real cloud-init checks and runs it."""

import pytest

from lab.cloudinit import SEED
from lab.fleet import Fleet
from lab.host import TESTS, wait_for
from lab.instance import Lab
from lab.machine import USER, Machine
from lab.nodeconfig import CERTIFICATE_PATH, KEY_PATH
from lab.product import product_binary
from support.cloud_init import FILE, TRICKY, URL, ready_node, seed
from support.joined import slots_used


def user_data(machine: Machine, config: str, *flags: str) -> tuple[str, str]:
    """What an ordinary user is given, and told."""
    command = ("nodegraft", "cloud-init", "-c", "-", "--url", URL, *flags)
    result = machine.run(*command, stdin=config, user=USER)
    return result.stdout, result.stderr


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
