"""Uses a node's credentials as kubelet, an AWS SDK and the Pod Identity agent would."""

import json
import time
from datetime import datetime
from typing import Any

from fake_aws.control import Call, Credentials
from lab import addresses as at
from lab.host import wait_for
from lab.instance import Lab
from lab.machine import Machine
from lab.nodeconfig import Provider

AWS_PROVIDERS: tuple[Provider, ...] = ("ssm", "iam-ra")
ISSUING_CALL: dict[Provider, str] = {
    "ssm": "RequestManagedInstanceRoleToken",
    "iam-ra": "CreateSession",
}
IDENTITY_DIRECTORY = "/var/lib/nodegraft/identity"
CREDENTIALS_FILE = "/eks-hybrid/.aws/credentials"
CREDENTIALS_FILE_ON = "    enableCredentialsFile: true\n"
"""To append to a configuration of the lab's, which ends inside `spec.hybrid`."""
IMAGE_PROVIDER = "/etc/eks/image-credential-provider/ecr-credential-provider"


def epoch(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()


def wait_past(moment: float) -> None:
    """Timestamps are printed in whole seconds, so this waits out the second that they name."""
    wait_for("credentials to expire", lambda: time.time() > moment + 1)


def process_output(machine: Machine) -> Any:
    return json.loads(machine.run("nodegraft", "credentials").stdout)


def keys_of(output: Any) -> Credentials:
    return Credentials(output["AccessKeyId"], output["SecretAccessKey"], output["SessionToken"])


def expiry(machine: Machine) -> float:
    return epoch(process_output(machine)["Expiration"])


def exec_credential(machine: Machine) -> Any:
    return json.loads(machine.run("nodegraft", "token").stdout)


def image_request(image: str) -> str:
    version = "credentialprovider.kubelet.k8s.io/v1"
    return json.dumps({"apiVersion": version, "kind": "CredentialProviderRequest", "image": image})


def curl(machine: Machine, url: str, *options: tuple[str, str]) -> Any:
    """The JSON of a successful answer. Options go by standard input, since they hold secrets."""
    settings = "".join(f"{name} = {json.dumps(value)}\n" for name, value in options)
    command = ("curl", "--silent", "--show-error", "--fail-with-body", "--config", "-", url)
    return json.loads(machine.run(*command, stdin=settings).stdout)


def call_aws(machine: Machine, keys: Credentials, service: str, body: str, *headers: str) -> Any:
    return curl(
        machine,
        f"https://{service}.{at.REGION}.amazonaws.com/",
        ("aws-sigv4", f"aws:amz:{at.REGION}:{service}"),
        ("user", f"{keys.access_key_id}:{keys.secret_access_key}"),
        ("header", f"X-Amz-Security-Token: {keys.session_token}"),
        *(("header", header) for header in headers),
        ("data", body),
    )


def caller_arn(machine: Machine, keys: Credentials) -> str:
    """Whom STS takes these keys for."""
    body = "Action=GetCallerIdentity&Version=2011-06-15"
    answer = call_aws(machine, keys, "sts", body, "Accept: application/json")
    return str(answer["GetCallerIdentityResponse"]["GetCallerIdentityResult"]["Arn"])


def api_user(machine: Machine, token: str | None = None) -> str:
    """Whom the API server takes a token for; by default, one that the node gives now."""
    token = token or exec_credential(machine)["status"]["token"]
    review = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
    answer = curl(
        machine,
        f"{at.API_ENDPOINT}/apis/authentication.k8s.io/v1/selfsubjectreviews",
        ("cacert", "/etc/kubernetes/pki/ca.crt"),
        ("header", f"Authorization: Bearer {token}"),
        ("header", "Content-Type: application/json"),
        ("data", json.dumps(review)),
    )
    return str(answer["status"]["userInfo"]["username"])


def grants(lab: Lab, machine: Machine, provider: Provider, since: float = 0) -> list[Call]:
    """The calls in which AWS gave the machine credentials."""
    calls = lab.aws.calls(ISSUING_CALL[provider], client=machine.source_address, since=since)
    return [call for call in calls if 200 <= call.status < 300]


def wait_for_lease_renewal(lab: Lab, node: str) -> None:
    """Wait until kubelet, from now on, has written to the API server under the node's name."""
    now = time.time()

    def renewed() -> bool:
        lease = lab.cluster.find("--namespace=kube-node-lease", "lease", node)
        return bool(lease) and epoch(lease["spec"]["renewTime"]) > now

    wait_for(f"{node} to renew its Lease", renewed, 90)
