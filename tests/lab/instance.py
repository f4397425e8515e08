"""One lab. All its state is in one directory, so any process can pick it up by name."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Literal

from awsdouble.control import Activation, Certificate, Control
from lab import addresses as at
from lab import network, nodeconfig
from lab.account import Account
from lab.assets import Assets, build_assets
from lab.cluster import Cluster
from lab.host import CACHE, PYTHON_ENVIRONMENT, LabError, locked, run, write
from lab.machine import Machine, power_off
from lab.network import Link, Nat, Site
from lab.nodeconfig import NodeConfig, Provider
from lab.pki import KeyPair
from lab.process import Daemon, Namespace
from lab.product import product_binary
from lab.registry import start_registries
from lab.traffic import Mailbox, Traffic

Service = Literal["aws", "api"]

LABS = CACHE / "labs"


def checked_name(kind: str, name: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,38}[a-z0-9])?", name):
        raise LabError(f"a {kind}'s name is up to 40 of a-z, 0-9 and inner dashes, not {name!r}")
    return name


def erase(directory: Path) -> None:
    """End the processes recorded in a directory, and delete it."""
    for record in directory.glob("*.pid"):
        Daemon(record).kill()
    run("rm", "-rf", "--one-file-system", directory)


class Lab:
    def __init__(self, name: str) -> None:
        self.name = checked_name("lab", name)
        self.directory = LABS / name
        self.cloud = Namespace(Daemon(self.directory / "cloud.pid"))
        """The network namespace of the servers and the control plane."""
        self.cluster = Cluster(self.directory / "cluster", self.cloud)
        self.account = Account(self.directory / "aws", self.cloud)
        self.kubectl = self.cluster.kubectl

    @property
    def aws(self) -> Control:
        return self.account.control

    @property
    def assets(self) -> Assets:
        return build_assets()

    def key_pair(self, name: str) -> KeyPair:
        return KeyPair(self.directory / "pki" / name)

    def mailbox(self, client: str) -> Mailbox:
        return Mailbox(self.directory / "clients" / client)

    def _lock(self) -> AbstractContextManager[None]:
        return locked(LABS / f".{self.name}.lock")

    def is_up(self) -> bool:
        return (self.directory / "ready").exists() and self.cloud.holder.find() is not None

    def require_up(self) -> None:
        if not self.is_up():
            raise LabError(f"the lab {self.name!r} is not up: run `lab up` first")

    def up(self) -> None:
        """Start the lab, unless it is up. What is left of an earlier one is removed first."""
        with self._lock():
            if self.is_up():
                return
            self._remove()
            try:
                self._create()
            except BaseException:
                self._remove()
                raise

    def down(self) -> None:
        with self._lock():
            self._remove()

    def _remove(self) -> None:
        (self.directory / "ready").unlink(missing_ok=True)
        for machine in self.directory.glob("machines/*"):
            power_off(machine)
            erase(machine)
        for part in (*self.directory.glob("sites/*"), *self.directory.glob("*/"), self.directory):
            erase(part)

    def _create(self) -> None:
        assets = self.assets
        self.directory.mkdir(mode=0o700)
        hosts = [*at.HOSTS, at.AWS]
        for name in ("internet", "untrusted"):
            authority = self.key_pair(f"{name}-ca")
            authority.create(f"CN=Lab {name} CA")
            self.key_pair(name).create(f"CN={name}", authority, hosts)
        network.create_cloud(self.cloud)
        self.cluster.create(self.key_pair("internet-ca").certificate)
        with ThreadPoolExecutor() as pool:
            control_plane = pool.submit(self.cluster.start)
            servers = Daemon(self.directory / "servers.pid")
            command = self.cloud.command(sys.executable, "-m", "lab.servers", self.name)
            servers.start(*command, environment=PYTHON_ENVIRONMENT)
            identity = self.key_pair("internet")
            start_registries(self.directory / "registries", self.cloud, assets, identity)
            self.account.start(identity)
            self.account.populate(self.cluster.ca.certificate)
            self.cloud.wait_for_listener(servers, f"{at.METADATA}:80")
            control_plane.result()
        self.cluster.populate()
        write(self.directory / "ready", "")

    def stop(self, service: Service) -> None:
        """Begin an outage. Connections break and new ones are refused; no state is lost."""
        self.require_up()
        {"aws": self.account.daemon, "api": self.cluster.api_server}[service].kill()

    def start(self, service: Service) -> None:
        self.require_up()
        if service == "aws":
            self.account.start(self.key_pair("internet"))
        else:
            self.cluster.start()

    def _next(self, kind: str, limit: int) -> int:
        counter = self.directory / f"{kind}.count"
        index = int(counter.read_text()) if counter.exists() else 0
        if index >= limit:
            raise LabError(f"a lab has addresses for {limit} {kind} in its lifetime")
        write(counter, str(index + 1))
        return index

    def _site(self, name: str) -> Site:
        directory = self.directory / "sites" / name
        return Site(directory, self.cloud, **json.loads((directory / "site.json").read_text()))

    def _ensure_site(self, name: str, nat: Nat | None) -> None:
        directory = self.directory / "sites" / checked_name("site", name)
        if not (directory / "site.json").exists():
            site = Site(
                directory, self.cloud, self._next("sites", network.MAX_SITES), nat or "none"
            )
            site.create()
            write(directory / "site.json", json.dumps({"index": site.index, "nat": site.nat}))
        elif nat and nat != (existing := self._site(name).nat):
            raise LabError(f"site {name} already has --nat {existing}: choose another --site")

    def machine(self, name: str) -> Machine:
        """A machine that exists already."""
        self.require_up()
        directory = self.directory / "machines" / checked_name("machine", name)
        try:
            saved = json.loads((directory / "machine.json").read_text())
        except FileNotFoundError:
            raise LabError(f"the lab {self.name!r} has no machine named {name}") from None
        link = Link(self._site(saved["site"]), saved["index"])
        traffic = Traffic(self.mailbox(link.source_address), link)
        return Machine(name, self.name, directory, link, traffic)

    def new_machine(
        self, name: str, *, site: str | None = None, nat: Nat | None = None, systemd: bool = True
    ) -> Machine:
        """Boot a fresh machine, in place of any other of that name.

        Without `site`, a routed machine joins the site `default`, and one behind a NAT gets a
        site of its own. With `systemd=False` it runs commands, but boots only on `boot()`.
        """
        self.require_up()
        product = product_binary()
        directory = self.directory / "machines" / checked_name("machine", name)
        site = site or ("default" if nat in (None, "none") else f"{name[:33]}-{nat}")
        with self._lock():
            self._ensure_site(site, nat)
            index = self._next("machines", network.MAX_MACHINES)
        if (directory / "machine.json").exists():
            self.remove_machine(name)
        write(directory / "machine.json", json.dumps({"site": site, "index": index}))
        machine = self.machine(name)
        ca = self.key_pair("internet-ca").certificate
        machine.disk.create(self.assets, name, machine.address, ca, product)
        if systemd:
            machine.boot()
        else:
            machine.start_without_systemd()
        return machine

    def remove_machine(self, name: str) -> None:
        """Destroy a machine, and delete any Node that it registered."""
        machine = self.machine(name)
        machine.power_off()
        erase(machine.directory)
        if self.cluster.api_server.find():
            self.cluster.delete_nodes_at(machine.address)

    def config(
        self,
        machine: Machine,
        provider: Provider,
        *,
        session: float | None = None,
        cni: bool = True,
        extra: str = "",
        role: str | None = None,
        activation: Activation | None = None,
        certificate: Certificate | None = None,
    ) -> NodeConfig:
        """Write /root/node.yaml, with `extra` appended to it.

        `role` (an ARN), `activation` and `certificate` replace the good ones of the lab.
        """
        if provider == "token":
            if session is not None:
                raise LabError("a bootstrap token has no AWS credentials to shorten")
            token = self.cluster.create_bootstrap_token()
            config = nodeconfig.for_token(machine, token, self.cluster.ca.public_key_hash())
        elif not self.account.daemon.find():
            raise LabError("AWS is stopped: run `lab start aws` first")
        elif provider == "ssm":
            activation = activation or self.aws.create_activation(
                role or self.account.arns.role, limit=10, session_seconds=session or 3600
            )
            config = nodeconfig.for_ssm(activation)
        else:
            certificate = certificate or self.aws.issue_certificate(
                self.account.arns.trust_anchor, machine.name, session_seconds=session
            )
            config = nodeconfig.for_roles_anywhere(machine, self.account, certificate, role)
        config = replace(config, text=config.text + extra)
        machine.write(config.path, config.text, 0o600)
        if cni:
            nodeconfig.install_cni(machine)
        return config
