"""Input past the limits is refused in little memory and CPU time, and odd text stays text."""

import gzip
import json
import random
import tarfile

import pytest

from lab import addresses as at
from lab.instance import Lab
from lab.machine import Machine
from support.driver import error_of, init
from support.joined import spec
from support.limits import LAUGHS, LIMITS

CAPPED = ("prlimit", *LIMITS, "nodegraft")
GIBIBYTE_OF_ZEROS = gzip.compress(bytes(1 << 24)) * 64


def capped_refusal(machine: Machine, *arguments: str, stdin: str = "") -> str:
    result = machine.run(*CAPPED, *arguments, stdin=stdin, check=False)
    assert (result.returncode, result.stdout) == (1, ""), result.stderr[-2000:]
    return result.stderr


def test_endless_files(lab: Lab, unjoined: Machine) -> None:
    assert "16 MiB" in capped_refusal(unjoined, "install", "1.34", "-m", "/dev/zero")
    config = lab.config(unjoined, "ssm")
    assert config.activation
    text = config.text.replace(f"Code: {config.activation.code}", "CodeFile: /dev/zero")
    assert "activation code" in capped_refusal(unjoined, "init", "-c", "-", stdin=text)


def test_oversized_files_of_a_workstation(unjoined: Machine) -> None:
    assert "1 MiB" in capped_refusal(unjoined, "add", "--hosts-file=/dev/zero")
    assert "16 MiB" in capped_refusal(unjoined, "nodes", "--kubeconfig=/dev/zero")
    names = ",".join(f"name{number}" for number in range(30_000))
    unjoined.write("/root/hosts", f"a: &a [{names}]\nb: [{','.join(['*a'] * 30_000)}]\n")
    assert "line 1" in capped_refusal(unjoined, "add", "--hosts-file=/root/hosts")

    upgrade = ("upgrade", "--host=never-dialled.invalid", "--agent")
    unjoined.sh("mkdir -p big; truncate -s 2G big/binary; echo > big/small")
    assert "1024 MiB" in capped_refusal(unjoined, *upgrade, "big/binary")
    unjoined.sh("ln -sf /dev/zero big/SHA256SUMS")
    refusal = capped_refusal(unjoined, *upgrade, "big/small")
    assert "1 MiB" in refusal
    assert "the right file" in refusal


def test_oversized_files_that_a_configuration_names(lab: Lab, unjoined: Machine) -> None:
    proxy = {"https": "http://127.0.0.1:9", "caFile": "/dev/zero"}
    text = lab.config(unjoined, "ssm", extra=spec(proxy=proxy)).text
    assert "1 MiB" in capped_refusal(unjoined, "init", "-c", "-", stdin=text)
    text = lab.config(unjoined, "iam-ra").text
    unjoined.sh("ln -sf /dev/zero /etc/iam/pki/server.key")
    assert "1 MiB" in capped_refusal(unjoined, "init", "-c", "-", stdin=text)


def test_an_endless_input_of_the_cni_plugin(unjoined: Machine) -> None:
    plugin = f"CNI_COMMAND=ADD prlimit {' '.join(LIMITS)} ./nodegraft-cni"
    script = f"ln -sf $(command -v nodegraft) nodegraft-cni; {plugin} </dev/zero || true"
    assert json.loads(unjoined.sh(script))["code"]


def test_user_data_that_unpacks_past_the_limit(machine: Machine) -> None:
    machine.traffic.serve_user_data(GIBIBYTE_OF_ZEROS[: len(GIBIBYTE_OF_ZEROS) // 4])
    assert "1 MiB" in capped_refusal(machine, "config", "check", "-c", "imds://user-data")


def test_a_bundle_with_a_name_of_a_gibibyte(unjoined: Machine) -> None:
    entry = tarfile.TarInfo("././@LongLink")
    entry.type = tarfile.GNUTYPE_LONGNAME
    entry.size = 1 << 30
    unjoined.write(
        "/root/bundle", gzip.compress(entry.tobuf(tarfile.GNU_FORMAT)) + GIBIBYTE_OF_ZEROS
    )
    assert "bundle.json" in capped_refusal(unjoined, "install", "1.34", "--bundle", "/root/bundle")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        pytest.param("manifest.yaml", b"#" * (17 << 20), id="manifest"),
        pytest.param("manifest.yaml", LAUGHS.encode(), id="aliases"),
        pytest.param("kubelet.sha256", b"0" * (2 << 20), id="checksums"),
    ],
)
def test_a_mirror_that_serves_too_much(unjoined: Machine, name: str, content: bytes) -> None:
    with unjoined.traffic.replace(name, content):
        assert name in error_of(unjoined.run(*CAPPED, "install", "1.34", check=False))
    assert not unjoined.exists("/usr/bin/kubelet")


@pytest.mark.full
def test_a_download_that_unpacks_without_end(unjoined: Machine) -> None:
    with unjoined.traffic.replace("kubelet.gz", GIBIBYTE_OF_ZEROS * 64):
        command = ("prlimit", f"--data={128 << 20}", f"--fsize={1 << 30}", "nodegraft")
        assert "kubelet" in error_of(unjoined.run(*command, "install", "1.34", check=False))


def test_a_reply_of_aws_past_the_limit(lab: Lab, unjoined: Machine) -> None:
    config = lab.config(unjoined, "iam-ra")
    ca_pem = lab.cluster.ca.certificate.read_text()
    lab.aws.change_cluster(at.CLUSTER, ca_pem=ca_pem + "\n" * (4 << 20))
    try:
        assert "larger than" in error_of(
            unjoined.run(*CAPPED, "init", "-c", config.path, check=False)
        )
    finally:
        lab.aws.change_cluster(at.CLUSTER, ca_pem=ca_pem)


@pytest.mark.preinstalled
def test_any_text_in_a_flag_passes_through_systemd(lab: Lab, machine: Machine) -> None:
    pieces = [*" '\"\\$%#;&|*?~!=:,[]{}<>`é🦀", "${HOME}", "$(id)", "%n", "\\n", "\\x41", "a"]
    seeded = random.Random(1)
    values = ["".join(seeded.choices(pieces, k=seeded.randint(0, 10))) for _ in range(300)]
    # Spaces and quotes at the ends of a value mean something in nodeadm's flags.
    flags = [f"--odd=a{value}z" for value in values]
    lab.config(machine, "iam-ra", extra=spec(kubelet={"flags": flags}))
    init(machine, "--skip=run")
    machine.write(
        "/etc/systemd/system/echo.service",
        "[Service]\nType=oneshot\nEnvironmentFile=/etc/eks/kubelet/environment\n"
        "StandardOutput=file:/root/said\n"
        'ExecStart=/usr/bin/printf "%%s\\n" $NODEADM_KUBELET_ARGS\n',
    )
    machine.sh("systemctl start echo")
    assert machine.read("/root/said").splitlines()[-len(flags) :] == flags
