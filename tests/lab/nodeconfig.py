"""What an operator puts on a machine before joining it: node.yaml, a certificate and a CNI."""

import json
from dataclasses import dataclass
from typing import Literal

import yaml

from fake_aws.control import Activation, Certificate
from lab import addresses as at
from lab.account import Account
from lab.host import write
from lab.machine import Machine

Provider = Literal["ssm", "iam-ra", "token"]

CONFIG_PATH = "/root/node.yaml"
CERTIFICATE_PATH = "/etc/iam/pki/server.pem"
KEY_PATH = "/etc/iam/pki/server.key"
CNI_PATH = "/etc/cni/net.d/10-lab.conflist"
OPEN_HOST = "  firewall: {allow: [{from: 0.0.0.0/0}]}\n"


@dataclass(frozen=True)
class NodeConfig:
    text: str
    activation: Activation | None = None
    certificate: Certificate | None = None
    token: str | None = None
    path: str = CONFIG_PATH


def render(cluster: dict[str, str], hybrid: dict[str, object]) -> str:
    document = {
        "apiVersion": "node.eks.aws/v1alpha1",
        "kind": "NodeConfig",
        "spec": {"cluster": {"name": at.CLUSTER, "region": at.REGION, **cluster}, "hybrid": hybrid},
    }
    return yaml.safe_dump(document, sort_keys=False)


def for_ssm(activation: Activation) -> NodeConfig:
    ssm = {"activationId": activation.id, "activationCode": activation.code}
    return NodeConfig(render({}, {"ssm": ssm}), activation=activation)


def for_roles_anywhere(
    machine: Machine, account: Account, certificate: Certificate, role: str | None
) -> NodeConfig:
    """Also installs the certificate, and revokes the one that it replaces."""
    machine.write(CERTIFICATE_PATH, certificate.certificate_pem + certificate.chain_pem)
    machine.write(KEY_PATH, certificate.key_pem, 0o600)
    serial = machine.directory / "serial"
    if serial.exists() and int(serial.read_text()) != certificate.serial:
        account.control.revoke_certificate(int(serial.read_text()))
    write(serial, str(certificate.serial))
    arns = account.arns
    settings = {
        "nodeName": machine.name,
        "trustAnchorArn": arns.trust_anchor,
        "profileArn": account.control.create_profile([role]) if role else arns.profile,
        "roleArn": role or arns.role,
    }
    return NodeConfig(render({}, {"iamRolesAnywhere": settings}), certificate=certificate)


def for_token(machine: Machine, token: str, ca_hash: str) -> NodeConfig:
    settings = {"token": token, "caCertHashes": [ca_hash], "nodeName": machine.name}
    text = render({"apiServerEndpoint": at.API_ENDPOINT}, {"bootstrapToken": settings})
    return NodeConfig(text, token=token)


def overlay_block(hubs: list[str]) -> str:
    return f"  overlay:\n    hub: {json.dumps(hubs if len(hubs) > 1 else hubs[0])}\n"


def install_cni(machine: Machine) -> None:
    """A bridge with the machine's own pod range, which the lab's routers know."""
    bridge = {
        "type": "bridge",
        "bridge": "cni0",
        "isDefaultGateway": True,
        "hairpinMode": True,
        "ipam": {
            "type": "host-local",
            "dataDir": "/run/cni/networks",
            "ranges": [[{"subnet": str(machine.link.pod_network)}]],
        },
    }
    network = {"cniVersion": "1.0.0", "name": "lab", "plugins": [bridge]}
    machine.write(CNI_PATH, json.dumps(network, indent=2) + "\n")
