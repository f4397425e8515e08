"""The fake AWS, holding the account that an operator would have prepared for hybrid nodes."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

from fake_aws.control import Control
from fake_aws.names import HOSTS
from lab import addresses as at
from lab.host import CLUSTER_VERSION, ENVIRONMENT, PYTHON_ENVIRONMENT, TOOLS, LabError, write
from lab.pki import KeyPair
from lab.process import Daemon, Namespace

NODE_ROLE = "hybrid-node"


@dataclass(frozen=True)
class Arns:
    role: str
    trust_anchor: str
    profile: str


@dataclass(frozen=True)
class Account:
    directory: Path
    cloud: Namespace
    router: Path | None = None
    """The socket at which a VPC's router follows EC2."""

    @property
    def daemon(self) -> Daemon:
        return Daemon(self.directory / "fake_aws.pid")

    @property
    def control(self) -> Control:
        return Control(self.directory / "control")

    @property
    def arns(self) -> Arns:
        try:
            return Arns(**json.loads((self.directory / "arns.json").read_text()))
        except FileNotFoundError:
            raise LabError("a bare lab has no role, trust anchor or profile of its own") from None

    def start(self, identity: KeyPair) -> None:
        command = self.cloud.command(
            *(sys.executable, "-m", "fake_aws", f"--listen={at.AWS}:443"),
            f"--cert={identity.certificate}",
            f"--key={identity.key}",
            f"--state={self.directory}/state",
            f"--control={self.control.path}",
            f"--registry={at.ECR_STORAGE}",
            *([f"--router={self.router}"] if self.router else []),
        )
        self.daemon.start(*command, environment=PYTHON_ENVIRONMENT)
        self.daemon.wait_until("the fake AWS", self._answers)

    def _answers(self) -> bool:
        try:
            return self.control.wait_until_ready(timeout=0) > 0
        except (FileNotFoundError, ConnectionError):
            return False

    def command(self, internet_ca: Path, *command: str) -> list[str]:
        """The host's command line that runs `command` with the administrator's AWS CLI at hand."""
        lines = "".join(f"{at.AWS} {host}\n" for host in HOSTS if "*" not in host)
        hosts = write(self.directory / "hosts", lines)
        variables = self.control.admin_credentials().environment() | {
            "PATH": f"{TOOLS}:{ENVIRONMENT['PATH']}",
            "HOME": str(self.directory),
            "AWS_CA_BUNDLE": str(internet_ca),
            "AWS_REGION": at.REGION,
            "AWS_PAGER": "",
        }
        return self.cloud.command(
            *("unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', hosts),
            *("env", *map("=".join, variables.items()), *command),
        )

    def populate(self, cluster_ca: Path) -> None:
        arns = self.prepare_region(at.REGION, NODE_ROLE, cluster_ca)
        write(self.directory / "arns.json", json.dumps(vars(arns)))

    def put_cluster(self, region: str, cluster_ca: Path) -> None:
        """With no remote networks."""
        self.control.put_cluster(
            at.CLUSTER,
            region=region,
            endpoint=at.API_ENDPOINT,
            ca_pem=cluster_ca.read_text(),
            version=CLUSTER_VERSION.rpartition(".")[0],
            service_cidr=str(at.SERVICES),
        )

    def prepare_region(self, region: str, role_name: str, cluster_ca: Path) -> Arns:
        """Give a region the lab's cluster, and a role with which nodes can join it."""
        control = self.control
        role = control.put_role(role_name, region=region)
        self.put_cluster(region, cluster_ca)
        control.change_cluster(
            at.CLUSTER,
            region=region,
            remote_node_cidrs=[str(at.NODES)],
            remote_pod_cidrs=[str(at.PODS)],
        )
        control.add_access_entry(at.CLUSTER, role, region=region)
        anchor = control.create_trust_anchor(region=region)
        return Arns(role, anchor, control.create_profile([role], region=region))
