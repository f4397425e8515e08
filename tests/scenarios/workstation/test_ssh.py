"""`add`, `upgrade --host` and `remove --host`, against a real sshd."""

import hashlib
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import pytest

from lab import addresses as at
from lab.fleet import Fleet
from lab.host import wait_for
from lab.instance import Lab
from lab.machine import USER, Machine
from lab.product import previous_binary, product_binary
from support.driver import error_of, refusal
from support.joined import slots_used
from support.upgrade import NEW, NEW_LINE, OLD, OLD_LINE, kubelet_of
from support.workstation import (
    BINARY,
    CONFIG,
    KEY,
    KNOWN_HOSTS,
    SUDOER,
    Workstation,
    fingerprint,
    hosts,
)

ADD = ("add", "-c", CONFIG)
SSH_CONFIG = f"/home/{USER}/.ssh/config"
QUESTION = "[yes/no/fingerprint] "
OLD_SSH = """#!/bin/sh
[ "$1" != -V ] || exec echo OpenSSH_8.0p1 >&2
exec env -u SSH_ASKPASS_REQUIRE /usr/bin/ssh "$@"
"""
RESIDUE = "/usr/bin/nodegraft /etc/nodegraft /var/lib/nodegraft"
LEAVE = "--skip=node-validation,pod-validation"


@pytest.fixture(scope="module")
def office(lab: Lab) -> Iterator[tuple[Workstation, Machine, Machine]]:
    with ExitStack() as cleanup, ThreadPoolExecutor() as pool:
        fleet = Fleet(lab, cleanup)
        workstation = Workstation(lab, fleet())
        workstation.set_up()
        one, other = pool.map(workstation.admit, [fleet(), fleet()])
        yield workstation, one, other


@pytest.fixture
def workstation(office: tuple[Workstation, Machine, Machine]) -> Iterator[Workstation]:
    workstation, *servers = office
    workstation.config()
    workstation.trust(*servers)
    yield workstation
    workstation.machine.run("sh", "-c", "rm -f .ssh/*", user=USER)
    workstation.trust(*servers)
    if used := [server for server in servers if server.sh(f"ls -d {RESIDUE} 2>/dev/null || true")]:
        workstation.run("remove", LEAVE, *hosts(*used))


@pytest.fixture
def one(office: tuple[Workstation, Machine, Machine]) -> Machine:
    return office[1]


@pytest.fixture
def other(office: tuple[Workstation, Machine, Machine]) -> Machine:
    return office[2]


def results(rows: list[Any]) -> list[str]:
    return [row["result"] for row in rows]


def leftovers(server: Machine) -> str:
    return server.sh("find /run /usr/bin -maxdepth 1 -name '*nodegraft-job-*'")


def test_many_hosts_join_and_leave_and_one_failure_stops_no_other(
    lab: Lab, workstation: Workstation, one: Machine, other: Machine
) -> None:
    config = workstation.config()
    listed = f"# rack a\r\nnowhere.lab.test\r\n\r\n{SUDOER}@{other.address}:22  # by sudo\r\n"
    workstation.machine.write(f"/home/{USER}/hosts", listed.encode("utf-16"))
    placement = ("--zone=no", "--label=version=1.10", "--taint=db=yes:PreferNoSchedule")
    rows, log = workstation.run(
        *ADD, *hosts(one, one), "--hosts-file=hosts", *placement, "--verbose"
    )
    assert results(rows) == ["Ready", "failed", "Ready"]
    assert "does not resolve" in rows[1]["error"]["cause"]
    assert slots_used(lab, config) == 2
    assert config.activation
    for row, server in ((rows[0], one), (rows[2], other)):
        node = lab.cluster.find("node", row["name"])
        assert node["status"]["nodeInfo"]["machineID"] == server.identifier
        assert node["metadata"]["labels"]["version"] == "1.10"
        assert row["report"]["zone"] == "no"
        assert "db" in [each["key"] for each in node["spec"]["taints"]]
        assert f"{row['host']}: [" in log
        assert config.activation.code not in log + server.journal()
        assert leftovers(server) == ""

    [again], _ = workstation.run(*ADD, *hosts(one), "--label=version-")
    labels = lab.cluster.find("node", again["name"])["metadata"]["labels"]
    assert (again["report"]["zone"], labels.get("version")) == ("no", None)

    pod = lab.cluster.run_pod(again["name"])
    [refused], _ = workstation.run("remove", "--drain", *hosts(one))
    assert pod in refused["error"]["cause"]
    assert "--delete-unmanaged-pods" in refused["error"]["source"]["fix"]
    removed, _ = workstation.run("remove", "--drain", "--delete-unmanaged-pods", *hosts(one, other))
    assert results(removed) == ["removed", "removed"]
    assert f"kubectl delete node {rows[0]['name']}" in removed[0]["message"]
    assert not one.exists("/usr/bin/kubelet")
    assert results(workstation.run("remove", *hosts(one))[0]) == ["unchanged"]


@pytest.mark.full
def test_a_change_that_breaks_one_node_reaches_no_other(
    workstation: Workstation, one: Machine, other: Machine
) -> None:
    assert results(workstation.run(*ADD, *hosts(one, other))[0]) == ["Ready", "Ready"]
    workstation.config("  kubelet: {config: {imageGCHighThresholdPercent: 150}}\n")
    assert sorted(results(workstation.run(*ADD, *hosts(one, other))[0])) == ["failed", "skipped"]
    workstation.config("  kubelet: {config: {maxPods: 42}}\n")
    assert results(workstation.run(*ADD, *hosts(one, other))[0]) == ["Ready", "Ready"]


def test_a_dropped_connection_does_not_stop_the_join(
    lab: Lab, workstation: Workstation, one: Machine
) -> None:
    config = workstation.config()
    assert config.activation
    with one.traffic.hold("kubelet.gz") as held:
        command = workstation.start(*ADD, *hosts(one))
        held.wait()
        for machine in (one, workstation.machine):
            assert config.activation.code not in machine.sh("ps -eww -o args")
        # SELinux would confine a unit that starts with a shell.
        job = ("systemctl", "show", "--property=ExecStart", "nodegraft-job-*")
        assert "path=/usr/bin/env " in one.run(*job).stdout
        one.sh("pkill -KILL -f '^sshd: root'")
        assert command.stderr
        assert any("connection was lost" in line for line in command.stderr)
    assert results(workstation.outcome(command)[0]) == ["Ready"]
    assert slots_used(lab, config) == 1


@pytest.mark.full
def test_the_join_outlives_the_workstations_command(
    lab: Lab, workstation: Workstation, one: Machine
) -> None:
    with one.traffic.hold("kubelet.gz") as held, workstation.start(*ADD, *hosts(one)) as command:
        held.wait()
        workstation.machine.run("pkill", "-KILL", "-u", USER)
        command.wait()
    status = ("nodegraft", "status")
    wait_for("a healthy node", lambda: not one.run(*status, check=False).returncode, 120)
    one.sh("rm -r /run/nodegraft-job-*")


@pytest.mark.full
def test_sshs_own_config_and_its_jump_host_apply(
    workstation: Workstation, one: Machine, other: Machine
) -> None:
    workstation.forget_host_keys()
    workstation.write(
        SSH_CONFIG,
        f"Host rack\n HostName {one.address}\n User {SUDOER}\n ProxyJump {USER}@{other.address}\n"
        f"Host *\n IdentityFile {KEY}\n StrictHostKeyChecking accept-new\n",
    )
    (row,), _ = workstation.run(*ADD, "--host=rack", "--dry-run")
    assert (row["result"], row["report"]["changes"][0]["action"]) == ("planned", "register")
    assert f"Accepted publickey for {SUDOER} from {other.address}" in one.journal("ssh")
    assert not one.exists("/usr/bin/nodegraft")


@pytest.mark.full
def test_the_agents_key_is_used(workstation: Workstation, one: Machine) -> None:
    script = f"ssh-add -q {KEY}; nodegraft add -c {CONFIG} --host {one.address} --dry-run"
    table = workstation.machine.run("ssh-agent", "sh", "-ec", script, user=USER).stdout.splitlines()
    assert [line.split()[:3] for line in table] == [
        ["HOST", "NODE", "RESULT"],
        [one.address, "-", "planned"],
    ]


def test_each_cause_is_named(workstation: Workstation, one: Machine) -> None:
    def error_message(*flags: str) -> str:
        (row,), log = workstation.run(*ADD, f"--ssh-key={KEY}", *flags)
        assert row["error"]["cause"] in log
        return " ".join(row["error"].values())

    there = f"--host={one.address}"
    assert "nothing is listening" in error_message(there, "--ssh-port=2222")
    assert "it is unreachable" in error_message(f"--host={at.UNREACHABLE}")
    refused = error_message(there, "--ssh-username=nobody")
    assert f"refused for the user nobody with the key {KEY}" in refused
    assert "sudo wants a password" in error_message(there, f"--ssh-username={USER}")

    public = workstation.machine.read(f"{KEY}.pub")
    forced = 'command="echo Please login as the user admin; exit 142"'
    one.write(f"/home/{USER}/.ssh/authorized_keys", f"{forced} {public}")
    assert "as the user admin" in error_message(there, f"--ssh-username={USER}")

    workstation.write(KNOWN_HOSTS, f"{one.address} {public}")
    changed = error_message(there, "--accept-new-host-keys")
    assert "host key has changed" in changed
    workstation.machine.run("sh", "-c", changed.split("`")[1], user=USER)
    workstation.write(SSH_CONFIG, "Match final all\n StrictHostKeyChecking yes\n")
    assert "is set to refuse new ones" in error_message(there, "--accept-new-host-keys")


def logins(server: Machine) -> int:
    return server.journal("ssh").count("Accepted publickey")


def test_without_a_terminal_an_unknown_host_key_stops_every_command(
    workstation: Workstation, one: Machine
) -> None:
    workstation.forget_host_keys()
    before = logins(one)
    for command in (ADD, ("upgrade", NEW_LINE), ("remove",)):
        (row,), _ = workstation.run(*command, *hosts(one))
        assert f"{one.address} (ED25519 {fingerprint(one)}) is not known" in row["error"]["cause"]
        assert "--accept-new-host-keys" in row["error"]["fix"]
    captured = workstation.on_terminal(f"nodegraft remove {' '.join(hosts(one))} 2>&1 | cat")
    assert "--accept-new-host-keys" in captured.finish()[1]
    assert logins(one) == before
    assert not workstation.knows(one)

    rows, log = workstation.run("remove", "--accept-new-host-keys", *hosts(one))
    assert results(rows) == ["unchanged"]
    assert fingerprint(one) in log
    assert workstation.knows(one)


def test_on_a_terminal_parallel_hosts_ask_one_after_the_other(
    workstation: Workstation, one: Machine, other: Machine
) -> None:
    workstation.forget_host_keys()
    before = logins(other)
    flags = " ".join(hosts(one, other))
    terminal = workstation.on_terminal(f"nodegraft add -c - --dry-run {flags} <{CONFIG}")
    for _ in range(2):
        terminal.read_until("The host key of ")
        question = terminal.read_until(QUESTION)
        (asked,) = (each for each in (one, other) if fingerprint(each) in question)
        terminal.type("perhaps")
        assert terminal.read_until("that you expect: ").startswith("perhaps\r\nType yes, no")
        terminal.type(fingerprint(one) if asked == one else "no")
    code, screen = terminal.finish()
    assert code == 1
    assert re.search(rf"^{one.address} +- +planned", screen, re.MULTILINE), screen
    assert f"you did not accept the host key of {other.address}" in screen
    assert workstation.knows(one)
    assert not workstation.knows(other)
    assert logins(other) == before


def test_a_jump_hosts_key_is_treated_alike_and_asked_about_once(
    workstation: Workstation, one: Machine, other: Machine
) -> None:
    workstation.write(
        SSH_CONFIG,
        f"Host rack-*\n HostName {one.address}\n ProxyJump {USER}@{other.address}\n"
        f"Host *\n IdentityFile {KEY}\n",
    )
    workstation.forget_host_keys()
    (row,), _ = workstation.run("remove", "--host=rack-1")
    assert f"{other.address} (ED25519 {fingerprint(other)}) is not known" in row["error"]["cause"]

    terminal = workstation.on_terminal("nodegraft remove --host=rack-1 --host=rack-2")
    for server in (other, one):
        assert fingerprint(server) in terminal.read_until(QUESTION)
        terminal.type("yes")
    code, screen = terminal.finish()
    assert code == 0, screen
    assert QUESTION not in screen
    assert workstation.knows(one)
    assert workstation.knows(other)

    # Where nothing can be recorded, a key that is accepted holds for the whole run.
    workstation.write(
        SSH_CONFIG, workstation.machine.read(SSH_CONFIG) + " UserKnownHostsFile /dev/null\n"
    )
    rows, log = workstation.run("remove", "--host=rack-1", "--accept-new-host-keys")
    assert results(rows) == ["unchanged"]
    assert [log.count(fingerprint(each)) for each in (one, other)] == [1, 1]


def test_an_openssh_before_8_4_asks_in_the_same_way(workstation: Workstation, one: Machine) -> None:
    workstation.forget_host_keys()
    workstation.machine.write("/opt/old/ssh", OLD_SSH, 0o755)
    terminal = workstation.on_terminal(
        f"PATH=/opt/old:$PATH nodegraft remove {' '.join(hosts(one))}"
    )
    assert fingerprint(one) in terminal.read_until(QUESTION)
    terminal.type("yes")
    assert terminal.finish()[0] == 0
    assert workstation.knows(one)


def test_no_password_is_tried(workstation: Workstation, one: Machine) -> None:
    (row,), _ = workstation.run("remove", f"--host={SUDOER}@{one.address}")
    assert "password" in row["error"]["cause"]
    assert "login is refused" in row["error"]["cause"]
    assert not re.search("Failed (none|password)", one.journal("ssh"))


def test_the_hosts_own_error_comes_back(workstation: Workstation, one: Machine) -> None:
    workstation.write(
        CONFIG, workstation.config().text.replace(f"name: {at.CLUSTER}", "name: other")
    )
    (row,), _ = workstation.run(*ADD, *hosts(one))
    assert "cannot find the cluster other" in row["error"]["what"]
    assert "list-clusters" in row["error"]["fix"]
    assert leftovers(one) == ""
    assert results(workstation.run("remove", *hosts(one))[0]) == ["removed"]
    assert not one.exists("/var/lib/nodegraft")


@pytest.mark.full
def test_only_a_static_build_for_the_hosts_architecture_is_sent(
    workstation: Workstation, one: Machine
) -> None:
    dynamic = refusal(workstation.machine, *ADD, *hosts(one), "--binary=/bin/sh", user=USER)
    assert "not a static" in dynamic
    foreign = "x86_64" if one.sh("uname -m") == "aarch64" else "aarch64"
    one.write("/usr/local/bin/uname", f"#!/bin/sh\necho {foreign}\n", 0o755)
    try:
        (row,), _ = workstation.run(*ADD, *hosts(one))
    finally:
        one.sh("rm /usr/local/bin/uname")
    assert "--binary" in row["error"]["fix"]


@pytest.mark.full
def test_an_upgrade_goes_host_by_host_and_stops_at_a_failure(
    lab: Lab, workstation: Workstation, one: Machine, other: Machine
) -> None:
    binary = (workstation.machine.root / "usr/local/bin/nodegraft").read_bytes()
    for server in (one, other):
        server.write("/root/nodegraft", binary, 0o755)
        server.run("/root/nodegraft", "install", OLD_LINE)
    names = [row["name"] for row in workstation.run(*ADD, *hosts(one, other))[0]]
    order = (*hosts(one), "--host=nowhere.lab.test", f"--host={other.address}")
    pod = lab.cluster.run_pod(names[1])
    rows, _ = workstation.run("upgrade", NEW_LINE, "--dry-run", *order)
    assert results(rows) == ["planned", "failed", "failed"]
    assert pod in rows[2]["error"]["cause"]
    rows, _ = workstation.run("upgrade", NEW_LINE, *order)
    assert results(rows) == ["upgraded", "failed", "skipped"]
    assert [kubelet_of(lab, name) for name in names] == [NEW, OLD]


@pytest.mark.full
def test_the_agent_is_replaced_host_by_host_from_a_file_or_a_url(
    workstation: Workstation, one: Machine, other: Machine
) -> None:
    workstation.run(*ADD, *hosts(one, other))
    original = product_binary().read_bytes()
    path = f"/home/{USER}/next/nodegraft"
    workstation.machine.write(path, original + b"next")
    command = ("upgrade", f"--agent={path}")

    def installed() -> list[bytes]:
        binaries = ((server.root / "usr/bin/nodegraft").read_bytes() for server in (one, other))
        return [binary[len(original) :] for binary in binaries]

    wrong = ("nodegraft", *command, f"--sha256={'0' * 64}", *hosts(one))
    assert "fails its checksum" in error_of(workstation.machine.run(*wrong, user=USER, check=False))
    order = (*hosts(one), "--host=nowhere.lab.test", f"--host={other.address}")
    assert results(workstation.run(*command, *order)[0]) == ["upgraded", "failed", "skipped"]
    assert installed() == [b"next", b""]
    assert leftovers(one) == ""

    digest = hashlib.sha256(original + b"next").hexdigest()
    fetch = ("upgrade", f"--agent=https://{at.APT_HOST}/key.asc", f"--sha256={digest}")
    with ExitStack() as served:
        for server in (one, other):
            served.enter_context(server.traffic.replace("key.asc", original + b"next"))
        assert results(workstation.run(*fetch, *hosts(one, other))[0]) == ["unchanged", "upgraded"]
    assert installed() == [b"next", b"next"]
    assert workstation.machine.traffic.requests("key.asc") == []


@pytest.mark.full
def test_the_last_release_takes_its_successor_over_ssh(
    lab: Lab, workstation: Workstation, one: Machine
) -> None:
    one.write("/root/previous", previous_binary().read_bytes(), 0o755)
    one.run("/root/previous", "init", "-c", lab.config(one, "ssm", cni=False).path)
    [row], _ = workstation.run("upgrade", f"--agent={BINARY}", *hosts(one))
    assert row["result"] == "upgraded"
    assert (one.root / "usr/bin/nodegraft").read_bytes() == product_binary().read_bytes()


@pytest.mark.full
def test_a_host_whose_nodegraft_would_delete_unasked_is_not_drained(
    workstation: Workstation, one: Machine
) -> None:
    one.write("/usr/bin/nodegraft", previous_binary().read_bytes(), 0o755)
    try:
        for command in (("upgrade", NEW_LINE), ("remove", "--drain")):
            [row], _ = workstation.run(*command, *hosts(one))
            assert "too old" in row["error"]["cause"]
    finally:
        one.run("rm", "/usr/bin/nodegraft")


def test_a_host_that_prints_without_end_fails(workstation: Workstation, one: Machine) -> None:
    one.sh("sed -i '1i yes $(printf %0999d 0); exit 1' /root/.bashrc")
    try:
        command = ("prlimit", f"--data={128 << 20}", "nodegraft", *ADD, "-o", "json", *hosts(one))
        rows, _ = workstation.outcome(workstation.machine.spawn(*command, user=USER))
    finally:
        one.sh("sed -i 1d /root/.bashrc")
    assert results(rows) == ["failed"]
