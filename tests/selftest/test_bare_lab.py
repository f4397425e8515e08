"""A bare lab starts with nothing of nodegraft's, and builds whatever a stack describes."""

import json
import subprocess
from collections.abc import Iterator
from typing import Any

import pytest

from fake_aws.network import Rule
from lab import addresses as at
from lab.assets.addons import COREDNS
from lab.host import CLUSTER_VERSION, ENVIRONMENT, TESTS, LabError, wait_for
from lab.machine import Machine
from lab.vpc import plan
from lab.vpc.bare import BareLab
from support.streams import on_lan

STACK = "selftest"
TIMEOUT = 120
IMAGE = "/aws/service/ami-amazon-linux-latest/al2023-ami-kernel-default-x86_64"
USER_DATA = """\
#cloud-config
write_files:
  - path: /root/serve
    content: |
      trap 'echo "got SIGTERM" | systemd-cat; exit' TERM
      nc -lk 443 & nc -lk 444 & wait
runcmd:
  - echo ran >>/root/runs
  - systemd-run --unit=serve sh /root/serve
"""
METADATA = f"""
root=http://{at.METADATA}/latest
token=$(curl -fsX PUT -H X-aws-ec2-metadata-token-ttl-seconds:60 $root/api/token)
curl -fs -H X-aws-ec2-metadata-token:$token $root/meta-data/iam/security-credentials/
"""


def aws(bare: BareLab, *words: str) -> Any:
    command = bare.aws_command("aws", "--output=json", *words)
    return json.loads(subprocess.check_output(command, env=ENVIRONMENT) or "null")


def resource(kind: str, **properties: object) -> dict[str, object]:
    return {"Type": f"AWS::{kind}", "Properties": properties}


def template(image: str | None) -> str:
    """With no image, it has no instance."""
    trust = {
        "Effect": "Allow",
        "Principal": {"Service": "ec2.amazonaws.com"},
        "Action": "sts:AssumeRole",
    }
    https = {"IpProtocol": "tcp", "FromPort": 443, "ToPort": 443, "CidrIp": "0.0.0.0/0"}
    resources = {
        "Role": resource(
            "IAM::Role", AssumeRolePolicyDocument={"Version": "2012-10-17", "Statement": [trust]}
        ),
        "Profile": resource("IAM::InstanceProfile", Roles=[{"Ref": "Role"}]),
        "Group": resource(
            "EC2::SecurityGroup",
            GroupDescription="web",
            VpcId=plan.ID,
            SecurityGroupIngress=[https],
        ),
        "Interface": resource(
            "EC2::NetworkInterface",
            SubnetId=plan.subnet_id(plan.PUBLIC_SUBNET),
            GroupSet=[{"Ref": "Group"}],
        ),
        "Address": resource("EC2::EIP", Domain="vpc"),
        "Association": resource(
            "EC2::EIPAssociation",
            AllocationId={"Fn::GetAtt": ["Address", "AllocationId"]},
            NetworkInterfaceId={"Ref": "Interface"},
        ),
    }
    if image:
        resources["Instance"] = resource(
            "EC2::Instance",
            ImageId=image,
            InstanceType="t3.small",
            IamInstanceProfile={"Ref": "Profile"},
            NetworkInterfaces=[{"DeviceIndex": "0", "NetworkInterfaceId": {"Ref": "Interface"}}],
            UserData={"Fn::Base64": USER_DATA},
        )
    outputs = {name: {"Value": {"Ref": name}} for name in ("Role", "Address")}
    return json.dumps({"Resources": resources, "Outputs": outputs})


def deploy(bare: BareLab, verb: str, image: str | None) -> dict[str, str]:
    """Create or update the stack, and return its outputs."""
    stack = f"--stack-name={STACK}"
    body = f"--template-body={template(image)}"
    aws(bare, "cloudformation", f"{verb}-stack", stack, body, "--capabilities=CAPABILITY_IAM")

    def settled() -> Any:
        (found,) = aws(bare, "cloudformation", "describe-stacks", stack)["Stacks"]
        return None if found["StackStatus"].endswith("IN_PROGRESS") else found

    found = wait_for("the stack", settled, TIMEOUT)
    assert found["StackStatus"] == f"{verb.upper()}_COMPLETE"
    return {each["OutputKey"]: each["OutputValue"] for each in found["Outputs"]}


def serving_instance(bare: BareLab) -> Machine:
    (hub,) = wait_for("an instance", bare.existing_hubs, TIMEOUT)
    listeners = "ss -Hltn sport = :443 or sport = :444 | wc -l"
    wait_for("its user data to run", lambda: hub.machine.sh(listeners) == "2", TIMEOUT)
    return hub.machine


@pytest.fixture
def outsider(bare: BareLab) -> Iterator[Machine]:
    yield bare.new_machine("outsider", nat="hard")
    bare.remove_machine("outsider")


def test_it_has_a_cluster_that_only_the_administrator_may_use(bare: BareLab) -> None:
    cluster = aws(bare, "eks", "describe-cluster", f"--name={at.CLUSTER}")["cluster"]
    assert not any(cluster.get("remoteNetworkConfig", {}).values())
    assert cluster["resourcesVpcConfig"]["clusterSecurityGroupId"] == plan.CLUSTER_GROUP
    entries = aws(bare, "eks", "list-access-entries", f"--cluster-name={at.CLUSTER}")
    assert entries["accessEntries"] == [aws(bare, "sts", "get-caller-identity")["Arn"]]
    assert not bare.cluster.find("crd", "overlaypeers.nodegraft.io")
    with pytest.raises(LabError, match="no hub yet"):
        bare.stop("hub")

    token = aws(bare, "eks", "get-token", f"--cluster-name={at.CLUSTER}")["status"]["token"]
    bare.cloud_node.sh(
        f"curl -fsS --cacert /root/ca.crt -H 'Authorization: Bearer {token}'"
        f" {at.API_ENDPOINT}/api/v1/secrets"
    )


def test_a_stacks_instance_boots_from_its_user_data_and_is_shut_down_cleanly(
    bare: BareLab, outsider: Machine
) -> None:
    image = aws(bare, "ssm", "get-parameter", f"--name={IMAGE}")["Parameter"]["Value"]
    deploy(bare, "create", None)
    outputs = deploy(bare, "update", image)
    first = serving_instance(bare)
    execute = [f"{TESTS}/bin/lab", "exec", "hub", "--", "hostname"]
    host_name = subprocess.check_output(execute, env=ENVIRONMENT | {"LAB": bare.name}, text=True)
    assert host_name == f"ip-{first.address.replace('.', '-')}\n"
    assert first.sh("command -v nodegraft || true") == ""
    assert first.sh(METADATA) == outputs["Role"]

    def answers(port: int) -> bool:
        return not outsider.run("nc", "-zw2", outputs["Address"], str(port), check=False).returncode

    assert (answers(443), answers(444)) == (True, False)
    assert not on_lan(first).dial(bare.control_plane_address, 443, 1)

    deploy(bare, "update", None)
    (journal,) = wait_for("the instance to go", bare.terminated, TIMEOUT).values()
    assert "got SIGTERM" in journal
    assert not answers(443)

    deploy(bare, "update", image)
    second = serving_instance(bare)
    assert answers(443)
    second.sh("cloud-init status --wait")
    second.reboot()
    second.sh("cloud-init status --wait")
    assert second.read("/root/runs") == "ran\n"


@pytest.mark.skipif(not COREDNS.exists(), reason="conda-forge has no CoreDNS for this processor")
def test_a_site_needs_a_remote_network_for_certificates_and_a_rule_for_dns(bare: BareLab) -> None:
    machine = bare.new_machine("routed", preinstalled=CLUSTER_VERSION)
    bare.config(machine, "token")
    with machine.spawn("nodegraft", "init", "-c", "/root/node.yaml") as joining:
        signer = "--field-selector=spec.signerName=kubernetes.io/kubelet-serving"
        (request,) = wait_for("a CSR", lambda: bare.cluster.find("csr", signer), TIMEOUT)["items"]
        aws(bare, "eks", "create-addon", f"--cluster-name={at.CLUSTER}", "--addon-name=coredns")
        dns = ("--namespace=kube-system", "deployment", "coredns")
        wait_for(
            "CoreDNS",
            lambda: (bare.cluster.find(*dns) or {}).get("status", {}).get("readyReplicas"),
            TIMEOUT,
        )
        assert not bare.cluster.find("csr", request["metadata"]["name"])["status"]

        networks = {
            "remoteNodeNetworks": [{"cidrs": [str(plan.SITES)]}],
            "remotePodNetworks": [{"cidrs": [str(plan.SITE_PODS)]}],
        }
        update = ("update-cluster-config", f"--name={at.CLUSTER}")
        aws(bare, "eks", *update, f"--remote-network-config={json.dumps(networks)}")
        bare.cluster.wait_until_serving(machine.name)
        _, log = joining.communicate(timeout=TIMEOUT)
        assert joining.returncode == 0, log

    pod = bare.cluster.run_pod(machine.name)
    query = ("nslookup", "-type=a", "-timeout=1", "kubernetes.default.svc.cluster.local.")

    def resolves() -> bool:
        answer = bare.kubectl("exec", pod, "--", *query, check=False).stdout
        return f"Address: {at.SERVICES[1]}" in answer.splitlines()

    with bare.admitting(plan.CLUSTER_GROUP, Rule("udp", 53, 53, str(plan.SITE_PODS))):
        wait_for("an answer from CoreDNS", resolves, TIMEOUT)
    assert not resolves()
