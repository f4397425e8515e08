"""One lab. All its state is in one directory, so any process can pick it up by name."""

import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from ipaddress import IPv4Network
from pathlib import Path
from typing import ClassVar, Literal

from fake_aws.control import Activation, Certificate, Control
from lab import addresses as at
from lab import network, nodeconfig
from lab.account import Account
from lab.assets import Assets, build_assets
from lab.cluster import Cluster
from lab.disk import Image
from lab.host import CACHE, PYTHON_ENVIRONMENT, LabError, locked, run, write
from lab.hub import Hub, HubSettings
from lab.machine import Machine, power_off
from lab.network import Link, Nat, Site, Vpc
from lab.nodeconfig import NodeConfig, Provider
from lab.pki import KeyPair
from lab.process import Daemon, Namespace
from lab.product import product_binary
from lab.registry import start_registries
from lab.traffic import Mailbox, Traffic
from lab.workstation import equip, introduce

Service = Literal["aws", "api", "hub"]

LABS = CACHE / "labs"

# Every node runs kube-proxy, whose image takes longer to unpack than a join takes.
PREPULL = f"""
containerd >/dev/null 2>&1 &
until [ -S /run/containerd/containerd.sock ]; do kill -0 $!; sleep 0.05; done
ctr --namespace k8s.io images pull {at.REGISTRY_HOST}/kube-proxy:latest >/dev/null
kill $!; wait
"""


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
    hub_settings = HubSettings()
    """What `up` gives a hub, unless it is told otherwise."""
    shared_images: ClassVar[Path | None] = None
    """Where all the labs of one run keep their disk images. Whoever sets it deletes them."""

    def __init__(self, name: str, product: Path | None = None, *, volatile: bool = False) -> None:
        """A `volatile` lab ignores fsync and has `tuning`, which suits all but a benchmark."""
        self._product = product
        self._volatile = volatile
        self.name = checked_name("lab", name)
        self.directory = LABS / name
        self.cloud = Namespace(Daemon(self.directory / "cloud.pid"))
        """The network namespace of the servers and the control plane."""
        self.cluster = Cluster(self.directory / "cluster", self.cloud, tuned=volatile)
        self.account = Account(self.directory / "aws", self.cloud)
        self.servers = Daemon(self.directory / "servers.pid")
        self.published = self.directory / "published"
        """What a test puts here is served beside the files of the apt host."""
        self.kubectl = self.cluster.kubectl

    @property
    def product(self) -> Path:
        """The nodegraft that new machines get."""
        return self._product or product_binary()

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

    def resolve(self, client: str, host: str) -> list[str]:
        address = self.mailbox(client).resolve(host)
        return [address] if address else []

    @property
    def control_plane_address(self) -> str:
        """From which the API server calls a node of the overlay."""
        return at.CONTROL_PLANE

    @property
    def node_networks(self) -> list[IPv4Network]:
        """Where a node's address must lie for its serving certificate to be approved."""
        return [at.NODES]

    @property
    def node_role(self) -> str:
        return self.account.arns.role

    @property
    def reserved_names(self) -> dict[str, str]:
        return dict.fromkeys(at.HUB_NAMES, "a hub")

    def aws_command(self, *command: str) -> list[str]:
        return self.account.command(self.key_pair("internet-ca").certificate, *command)

    def _lock(self) -> AbstractContextManager[None]:
        return locked(LABS / f".{self.name}.lock")

    def is_up(self) -> bool:
        return (self.directory / "ready").exists() and self.cloud.holder.find() is not None

    def require_up(self) -> None:
        if not self.is_up():
            raise LabError(f"the lab {self.name!r} is not up: run `lab up` first")

    def up(self, hub: HubSettings | None = None) -> None:
        """Start the lab, unless it is up. What is left of an earlier one is removed first."""
        with self._lock():
            if self.is_up():
                return
            self._remove()
            try:
                self._create(hub or self.hub_settings)
            except BaseException:
                self._remove()
                raise

    def down(self) -> None:
        with self._lock():
            self._remove()

    def _remove(self) -> None:
        (self.directory / "ready").unlink(missing_ok=True)
        for machine in (*self.directory.glob("machines/*"), *self.directory.glob("hubs/*")):
            power_off(machine)
            erase(machine)
        for part in (*self.directory.glob("sites/*"), *self.directory.glob("*/"), self.directory):
            erase(part)

    def _wire(self) -> None:
        network.create_cloud(self.cloud)

    def _create(self, settings: HubSettings) -> None:
        assets = self.assets
        product = self.product
        self.directory.mkdir(mode=0o700)
        hosts = [*at.HOSTS, at.AWS]
        for name in ("internet", "untrusted"):
            issuer = self.key_pair(f"{name}-ca")
            issuer.create(f"CN=Lab {name} CA")
            self.key_pair(name).create(f"CN={name}", issuer, hosts)
        self._wire()
        self.cluster.create(self.key_pair("internet-ca").certificate)
        with ThreadPoolExecutor() as pool:
            control_plane = pool.submit(self.cluster.start)
            machines = pool.submit(self._boot_machines, product, settings)
            command = self.cloud.command(sys.executable, "-m", "lab.servers", self.name)
            peers = {"PEERS": os.path.abspath(os.environ["PEERS"])} if os.getenv("PEERS") else {}
            self.servers.start(*command, environment=PYTHON_ENVIRONMENT | peers)
            identity = self.key_pair("internet")
            start_registries(self.directory / "registries", self.cloud, assets, identity)
            self.account.start(identity)
            self._populate_account()
            self.cloud.wait_for_listener(self.servers, f"{at.METADATA}:80")
            control_plane.result()
            machines.result()
            installed = pool.submit(self._set_up_machines)
            self.cluster.populate()
            installed.result()
        write(self.directory / "ready", "")

    def _populate_account(self) -> None:
        self.account.populate(self.cluster.ca.certificate)

    def _boot_machines(self, product: Path, settings: HubSettings) -> None:
        """Those that the lab comes with. No server is up yet."""
        self._boot_hub(at.HUB_NAMES[0], product, settings)

    def _set_up_machines(self) -> None:
        hub = self.hub
        if hub.apply_manifest():
            hub.install_service()
            hub.take_routes()
        else:
            self.remove_hub(hub)

    def stop(self, service: Service) -> None:
        """Begin an outage. Connections break and new ones are refused; no state is lost."""
        self.require_up()
        if service == "hub":
            for hub in self.hubs:
                hub.stop()
        else:
            {"aws": self.account.daemon, "api": self.cluster.api_server}[service].kill()

    def start(self, service: Service) -> None:
        self.require_up()
        if service == "aws":
            self.account.start(self.key_pair("internet"))
        elif service == "api":
            self.cluster.resume()
        else:
            for hub in self.hubs:
                hub.start()

    def _assemble(self, directory: Path, link: Link, host_name: str | None = None) -> Machine:
        traffic = Traffic(self.mailbox(link.source_address), link)
        return Machine(host_name or directory.name, self.name, directory, link, traffic)

    def _image_directory(self, product: Path, kind: str) -> Path:
        """A lab outlives builds, and each command may name another binary."""
        status = product.stat()
        build = f"{status.st_ino}-{status.st_size}-{status.st_ctime_ns}"
        images = self.shared_images or self.directory / "images"
        return images / f"{build}-{kind.replace('.', '-')}"

    def _bare_image(self, product: Path) -> Image:
        directory = self._image_directory(product, "bare")
        with locked(directory.with_suffix(".lock")):
            return Image.with_binary(self.assets, product, directory)

    def _preinstalled_image(self, version: str) -> Image:
        """What `nodegraft install` leaves, made on first use."""
        directory = self._image_directory(self.product, version)
        with locked(directory.with_suffix(".lock")):
            if not directory.exists():
                builder = self.new_machine(f"image-{version.replace('.', '-')}", systemd=False)
                try:
                    builder.run("nodegraft", "install", version)
                    builder.sh(PREPULL)
                    builder.power_off()
                    builder.disk.snapshot(directory)
                finally:
                    self.remove_machine(builder.name)
        return self._bare_image(self.product).with_snapshot(directory)

    def _install_disk(
        self, machine: Machine, product: Path, preinstalled: str | None = None
    ) -> None:
        image = (
            self._preinstalled_image(preinstalled) if preinstalled else self._bare_image(product)
        )
        ca = self.key_pair("internet-ca").certificate
        machine.disk.create(
            self.assets, image, machine.name, machine.address, ca, volatile=self._volatile
        )

    def _hub(self, name: str) -> Hub:
        link = Link(Vpc(self.directory / "vpc", self.cloud), at.HUB_NAMES.index(name))
        return Hub(self._assemble(self.directory / "hubs" / name, link), self.cluster)

    def _boot_hub(self, name: str, product: Path, settings: HubSettings) -> Hub:
        hub = self._hub(name)
        self._install_disk(hub.machine, product)
        hub.machine.boot()
        hub.configure(settings)
        return hub

    def existing_hubs(self) -> list[Hub]:
        return [hub for hub in map(self._hub, at.HUB_NAMES) if hub.machine.directory.exists()]

    @property
    def hubs(self) -> list[Hub]:
        """Every replica, running or stopped."""
        hubs = self.existing_hubs()
        if not hubs:
            raise LabError("this lab has no hub, since its nodegraft printed no `hub manifest`")
        return hubs

    @property
    def hub(self) -> Hub:
        return self.hubs[0]

    def add_hub(self) -> Hub:
        """Start a second replica with the settings of the first, which keeps the routes."""
        if len(self.hubs) == len(at.HUB_NAMES):
            raise LabError("this lab already has its second hub")
        hub = self._boot_hub(at.HUB_NAMES[1], self.product, self.hub.settings)
        hub.install_service()
        return hub

    def remove_hub(self, hub: Hub) -> None:
        hub.machine.power_off()
        erase(hub.machine.directory)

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

    def _ensure_site(self, name: str, nat: Nat | None, lan: str | None = None) -> None:
        directory = self.directory / "sites" / checked_name("site", name)
        if not (directory / "site.json").exists():
            index = self._next("sites", network.MAX_SITES)
            site = Site(directory, self.cloud, index, nat or "none", lan)
            site.create()
            saved = {"index": index, "nat": site.nat, "network": lan}
            write(directory / "site.json", json.dumps(saved))
        elif nat and nat != (existing := self._site(name).nat):
            raise LabError(f"site {name} already has --nat {existing}: choose another --site")

    def site(self, name: str, nat: Nat | None = None, lan: str | None = None) -> Site:
        """A site, made now if it is new."""
        with self._lock():
            self._ensure_site(name, nat, lan)
        return self._site(name)

    def existing_site(self, name: str) -> Site:
        self.require_up()
        try:
            return self._site(checked_name("site", name))
        except FileNotFoundError:
            raise LabError(f"the lab {self.name!r} has no site named {name}") from None

    def new_link(self, site: str, nat: Nat | None = None) -> Link:
        """An address on a site's LAN that no machine has had."""
        with self._lock():
            self._ensure_site(site, nat)
            return Link(self._site(site), self._next("machines", network.MAX_MACHINES))

    def spare_public_address(self) -> str:
        """One that no router has had, or will be given."""
        with self._lock():
            return str(at.WAN[self._next("sites", network.MAX_SITES) + 1])

    def machine(self, name: str) -> Machine:
        """A machine that exists already. A hub's can be had by its name too."""
        self.require_up()
        if (self.directory / "hubs" / checked_name("machine", name)).exists():
            return self._hub(name).machine
        directory = self.directory / "machines" / name
        try:
            saved = json.loads((directory / "machine.json").read_text())
        except FileNotFoundError:
            raise LabError(f"the lab {self.name!r} has no machine named {name}") from None
        return self._assemble(directory, Link(self._site(saved["site"]), saved["index"]))

    def new_machine(
        self,
        name: str,
        *,
        site: str | None = None,
        nat: Nat | None = None,
        systemd: bool = True,
        preinstalled: str | None = None,
        workstation: bool = False,
    ) -> Machine:
        """Boot a fresh machine, in place of any other of that name.

        Without `site`, a routed machine joins the site `default`, and one behind a NAT gets a
        site of its own. With `systemd=False` it runs commands, but boots only on `boot()`.
        `preinstalled` is a Kubernetes version, for which `nodegraft install` has been run.
        A `workstation` is the administrator's, and can log in to the machines of its site.
        """
        self.require_up()
        if workstation:
            self._require_aws()
        if name in self.reserved_names:
            raise LabError(f"the name {name} is kept for {self.reserved_names[name]}")
        product = self.product
        directory = self.directory / "machines" / checked_name("machine", name)
        site = site or ("default" if nat in (None, "none") else f"{name[:33]}-{nat}")
        index = self.new_link(site, nat).index
        if (directory / "machine.json").exists():
            self.remove_machine(name)
        write(directory / "machine.json", json.dumps({"site": site, "index": index}))
        machine = self.machine(name)
        self._install_disk(machine, product, preinstalled)
        if not systemd:
            machine.start_without_systemd()
            return machine
        machine.boot()
        if workstation:
            kubeconfig = self.cluster.kubeconfig_for(f"admin-{name}", "system:masters")
            equip(machine, self.aws.admin_credentials(), kubeconfig)
        self._introduce(machine, site, workstation=workstation)
        return machine

    def _introduce(self, machine: Machine, site: str, *, workstation: bool) -> None:
        """Give the site's workstations SSH to a new machine, and a new one SSH to the others.

        A machine leaves its mark before it looks for others, so two that boot together meet.
        """
        mark = "workstation" if workstation else "server"
        write(machine.directory / f"{mark}.{site}", "")

        def others(kind: str) -> list[Machine]:
            marks = self.directory.glob(f"machines/*/{kind}.{site}")
            found = [self.machine(each.parent.name) for each in marks]
            return [each for each in found if each.name != machine.name and each.is_on]

        if workstation:
            with ThreadPoolExecutor() as pool:
                list(pool.map(partial(introduce, machine), others("server")))
        else:
            for each in others("workstation"):
                introduce(each, machine)

    def _require_aws(self) -> None:
        if not self.account.daemon.find():
            raise LabError("AWS is stopped: run `lab start aws` first")

    def remove_machine(self, name: str) -> None:
        """Destroy a machine, and delete any Node that it registered and its overlay records."""
        machine = self.machine(name)
        machine.power_off()
        if self.cluster.api_server.find():
            nodes = self.cluster.delete_nodes_of(machine.address, machine.identifier)
            if (machine.directory / "overlay").exists() and self.existing_hubs():
                self.hub.forget(*{name, *nodes})
        erase(machine.directory)

    def config(
        self,
        machine: Machine,
        provider: Provider,
        *,
        session: float | None = None,
        cni: bool = True,
        overlay: bool = False,
        open_host: bool = True,
        extra: str = "",
        role: str | None = None,
        activation: Activation | None = None,
        certificate: Certificate | None = None,
    ) -> NodeConfig:
        """Write /root/node.yaml, with `extra` appended to it.

        `role` (an ARN), `activation` and `certificate` replace the good ones of the lab.
        With `overlay` the file names every hub, and the lab supplies no CNI. `open_host` then lets
        the overlay reach every port of the machine, unless the lab has another build.
        """
        if provider != "token":
            self._require_aws()
        if provider == "token":
            if session is not None:
                raise LabError("a bootstrap token has no AWS credentials to shorten")
            token = self.cluster.create_bootstrap_token()
            config = nodeconfig.for_token(machine, token, self.cluster.ca.public_key_hash())
        elif provider == "ssm":
            activation = activation or self.aws.create_activation(
                role or self.node_role, limit=10, session_seconds=session or 3600
            )
            config = nodeconfig.for_ssm(activation)
        else:
            certificate = certificate or self.aws.issue_certificate(
                self.account.arns.trust_anchor, machine.name, session_seconds=session
            )
            config = nodeconfig.for_roles_anywhere(machine, self.account, certificate, role)
        if overlay:
            firewall = nodeconfig.OPEN_HOST if open_host and self._product is None else ""
            extra = nodeconfig.overlay_block([hub.endpoint for hub in self.hubs]) + firewall + extra
            write(machine.directory / "overlay", "")
        config = replace(config, text=config.text + extra)
        machine.write(config.path, config.text, 0o600)
        if cni and not overlay:
            nodeconfig.install_cni(machine)
        return config
