"""An administrator's laptop: AWS keys, a kubeconfig, and root SSH to the machines of its site."""

from fake_aws.control import Credentials
from lab import addresses as at
from lab.host import locked
from lab.machine import Machine, install

HOST_KEY = "/etc/ssh/ssh_host_ed25519_key.pub"
KEY = "/root/.ssh/id_ed25519"
KUBECONFIG = "/root/.kube/config"
AWS_CREDENTIALS = "/root/.aws/credentials"
AWS_CONFIG = "/root/.aws/config"


def generate_key(machine: Machine, path: str, user: str = "root") -> None:
    """Also installs the ssh client."""
    install(machine, "openssh-client")
    machine.run("mkdir", "-p", "-m", "700", ".ssh", user=user)
    machine.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path, user=user)


def start_sshd(server: Machine) -> None:
    if not server.exists("/usr/sbin/sshd"):
        install(server, "openssh-server")
    server.run("systemctl", "start", "ssh")


def use_aws_keys(machine: Machine, keys: Credentials) -> None:
    """Make these the default profile's."""
    lines = [f"{name.lower()} = {value}\n" for name, value in keys.environment().items()]
    machine.write(AWS_CREDENTIALS, "".join(["[default]\n", *lines]), 0o600)


def equip(machine: Machine, keys: Credentials, kubeconfig: str) -> None:
    use_aws_keys(machine, keys)
    machine.write(AWS_CONFIG, f"[default]\nregion = {at.REGION}\n", 0o600)
    machine.write(KUBECONFIG, kubeconfig, 0o600)
    generate_key(machine, KEY)


def introduce(workstation: Machine, server: Machine) -> None:
    """Let `ssh NAME` and `ssh ADDRESS` log in there as root, with no question."""
    with locked(server.directory / "ssh.lock"):
        start_sshd(server)
        key = workstation.read(f"{KEY}.pub").strip()
        _set_line(server, "/root/.ssh/authorized_keys", f"root@{workstation.name}", key)
    with locked(workstation.directory / "ssh.lock"):
        name, address = server.name, server.address
        _set_line(workstation, "/etc/hosts", name, f"{address} {name}")
        host_key = " ".join(server.read(HOST_KEY).split()[:2])
        known = f"{name},{address} {host_key} {name}"
        _set_line(workstation, "/root/.ssh/known_hosts", name, known)


def _set_line(machine: Machine, path: str, last_word: str, line: str) -> None:
    """The line takes the place of any that an earlier machine of the same name has left."""
    lines = machine.read(path).splitlines() if machine.exists(path) else []
    others = [each for each in lines if each.split()[-1:] != [last_word]]
    machine.write(path, "\n".join([*others, line, ""]))
