"""`debug --bundle` packs what someone else needs, and no secret."""

import json
import secrets

import pytest

from lab import addresses as at
from lab.instance import Lab
from lab.machine import Machine
from lab.nodeconfig import Provider
from support.credential_clients import CREDENTIALS_FILE, CREDENTIALS_FILE_ON
from support.driver import SAVED_CONFIG, refusal
from support.joined import spec
from support.leaks import known_secrets, leaks, unpack
from support.node import join_managed

BUNDLE = "/root/bundle.tar.gz"
ENROLMENT = "/var/lib/nodegraft/overlay.json"
PROXY_DROP_IN = "/etc/systemd/system/kubelet.service.d/proxy.conf"


@pytest.mark.parametrize("provider", ["ssm", pytest.param("iam-ra", marks=pytest.mark.full)])
@pytest.mark.preinstalled
def test_a_bundle_has_logs_and_state_but_no_secret(
    lab: Lab, machine: Machine, provider: Provider
) -> None:
    theirs = {kind: secrets.token_hex(12) for kind in ("registry", "fragment", "proxy", "cni")}
    registry = 'version = 2\n[plugins."io.containerd.grpc.v1.cri".registry.configs."{}".auth]\n'
    credentials = (
        registry.format("one.test") + f'username = "me"\npassword = "{theirs["registry"]}"\n'
    )
    token = registry.format("two.test") + f"identitytoken = '{theirs['fragment']}'\n"
    proxy = f"HTTPS_PROXY=http://me:{theirs['proxy']}@127.0.0.1:3128"
    machine.write("/etc/containerd/config.d/50-mine.toml", token, 0o600)
    machine.write("/etc/cni/net.d/mine.key", theirs["cni"], 0o600)
    machine.write(PROXY_DROP_IN, f'[Service]\nEnvironment="{proxy}" NO_PROXY=*\n')
    managed_node = join_managed(
        lab, machine, provider, overlay=True, extra=spec(containerd={"config": credentials})
    )
    edited = managed_node.config.text.replace("  overlay:\n", CREDENTIALS_FILE_ON + "  overlay:\n")
    machine.write(SAVED_CONFIG, edited, 0o600)
    managed_node.wait_until(f"test -s {CREDENTIALS_FILE}")
    lab.cluster.run_pod(managed_node.name, image=at.PRIVATE_IMAGE)

    machine.run("nodegraft", "debug", "--bundle", BUNDLE)

    files = unpack(machine, BUNDLE)
    everything = "\n".join(files.values())
    wanted = ["Successfully registered node", "connected to the hub", "access-entry", "restarts"]
    wanted += ["clusterDNS", "one.test", "NODEGRAFT-POSTROUTING", "lookup 41641", managed_node.name]
    assert [each for each in wanted if each not in everything] == []
    assert machine.sh(f"stat -c %a {BUNDLE}") == "600"

    known = known_secrets(lab, machine, managed_node.config)
    known |= {f"the {kind} password": [value] for kind, value in theirs.items()}
    keys = json.loads(machine.read(ENROLMENT))["keys"]
    known["overlay key"] = [keys["wireguard"], keys["tls"].splitlines()[2]]
    assert all(known.values())
    assert leaks(files, known) == []


def test_a_bundle_is_made_on_any_machine_and_overwrites_nothing(
    lab: Lab, unjoined: Machine
) -> None:
    activation = lab.config(unjoined, "ssm").activation
    assert activation
    unjoined.write(
        SAVED_CONFIG, f"spec: {{hybrid: {{ssm: {{activationCode: {activation.code}", 0o600
    )

    said = unjoined.run("nodegraft", "debug", "--bundle")

    path = unjoined.sh("ls /root/nodegraft-debug-*.tar.gz")
    assert path.removeprefix("/root/") in said.stdout + said.stderr
    files = unpack(unjoined, path)
    assert files
    assert leaks(files, {"activation code": [activation.code]}) == []

    unjoined.write(BUNDLE, "mine")
    assert BUNDLE in refusal(unjoined, "debug", "--bundle", BUNDLE)
    assert unjoined.read(BUNDLE) == "mine"
