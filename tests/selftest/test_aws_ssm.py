"""The fake's hybrid activations: registering, role tokens, key rotation and heartbeats."""

import time
import uuid
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial

import pytest
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding

from fake_aws.control import Activation, Credentials, Delays
from fake_aws.names import DEFAULT_REGION
from fake_aws.testing.clients import client, refusal
from fake_aws.testing.loopback import Answer, Loopback, running
from fake_aws.testing.sample import document
from fake_aws.testing.signers import Draft, InstanceKey, identity, review, ssm, token_of

DENIED = (400, "AccessDeniedException")


@dataclass
class Agent:
    fake: Loopback
    key: InstanceKey = field(default_factory=InstanceKey)
    fingerprint: str = field(default_factory=lambda: str(uuid.uuid4()))
    id: str = ""

    def register(self, activation: Activation, region: str = DEFAULT_REGION) -> Answer:
        body = {
            "ActivationId": activation.id,
            "ActivationCode": activation.code,
            "Fingerprint": self.fingerprint,
            "PublicKey": self.key.public,
            "PublicKeyType": "Rsa",
        }
        answer = ssm("RegisterManagedInstance", body, region).send(self.fake)
        self.id = answer.json().get("InstanceId", self.id)
        return answer

    def token_request(self) -> Draft:
        return ssm("RequestManagedInstanceRoleToken", {"Fingerprint": self.fingerprint})

    def token(self, client: str = "127.0.0.1") -> Answer:
        signed = self.token_request().sign_with(self.key.sign, self.id, "ssm")
        return signed.send(self.fake, client)

    def keys(self, client: str = "127.0.0.1") -> Credentials:
        token = self.token(client).json()
        return Credentials(token["AccessKeyId"], token["SecretAccessKey"], token["SessionToken"])

    def upload(self, key: InstanceKey) -> Answer:
        body = {"NewPublicKey": key.public, "NewPublicKeyType": "Rsa"}
        draft = ssm("UpdateManagedInstancePublicKey", body)
        return draft.sign_with(self.key.sign, self.id, "ssm").send(self.fake)

    def call(self, operation: str, **body: object) -> Answer:
        return ssm(operation, body).sign(self.keys(), "ssm").send(self.fake)


@pytest.fixture(scope="module")
def fake() -> Iterator[Loopback]:
    with running() as fake:
        fake.control.put_role("node")
        yield fake


@pytest.fixture
def agent(fake: Loopback) -> Agent:
    agent = Agent(fake)
    assert agent.register(fake.control.create_activation("node")).status == 200
    return agent


def test_a_registered_instance_gets_a_session_in_its_name(fake: Loopback, agent: Agent) -> None:
    assert fake.control.instance(agent.id).public_key == agent.key.public
    caller = identity().sign(agent.keys(), "sts").send(fake)
    assert f"assumed-role/node/{agent.id}<".encode() in caller.body


def test_an_activation_needs_its_code_region_and_time(fake: Loopback) -> None:
    agent = Agent(fake)
    good = fake.control.create_activation("node")
    invalid = (400, "InvalidActivation")
    assert agent.register(replace(good, code="x" * 20)).refusal == invalid
    assert agent.register(replace(good, id=str(uuid.uuid4()))).refusal == invalid
    assert agent.register(good, "us-east-1").refusal == invalid
    assert agent.register(replace(good, code="short")).refusal == (400, "ValidationException")
    expired = fake.control.create_activation("node", expires_in=-1)
    assert agent.register(expired).refusal == (400, "ActivationExpired")
    assert Agent(fake, InstanceKey(3072)).register(good).refusal == (400, "InvalidPublicKey")
    assert fake.control.activation(good.id).registrations == 0


def test_each_registration_uses_a_slot_for_good(fake: Loopback) -> None:
    agent = Agent(fake)
    activation = fake.control.create_activation("node", limit=2)
    ids = [agent.register(activation).json()["InstanceId"] for _ in range(2)]
    assert [each.id for each in fake.control.instances(activation.id)] == ids
    fake.control.deregister_instance(agent.id)
    assert agent.register(activation).refusal == (400, "RegistrationLimitExceeded")


def test_a_token_needs_the_key_and_the_fingerprint(agent: Agent) -> None:
    assert replace(agent, key=InstanceKey()).token().refusal == DENIED
    mismatch = replace(agent, fingerprint=str(uuid.uuid4())).token()
    assert mismatch.refusal == (400, "MachineFingerprintDoesNotMatch")


@pytest.mark.parametrize(
    "scheme", [padding.PKCS1v15(), padding.PSS(padding.MGF1(hashes.SHA256()), 64)]
)
def test_only_pss_with_a_32_byte_salt_signs(
    fake: Loopback, agent: Agent, scheme: padding.AsymmetricPadding
) -> None:
    signed = agent.token_request().sign_with(
        partial(agent.key.sign, scheme=scheme), agent.id, "ssm"
    )
    assert signed.send(fake).refusal == DENIED


def test_a_request_may_be_chunked_like_the_official_agents(fake: Loopback, agent: Agent) -> None:
    signed = agent.token_request().sign_with(agent.key.sign, agent.id, "ssm")
    with closing(fake.connect("ssm.us-west-2.amazonaws.com")) as connection:
        for _ in range(2):
            connection.request("POST", "/", [signed.body[:5], signed.body[5:]], signed.headers)
            assert b"AccessKeyId" in connection.getresponse().read()


def test_a_session_ends_when_the_token_says(fake: Loopback) -> None:
    agent = Agent(fake)
    agent.register(fake.control.create_activation("node", session_seconds=0))
    assert agent.token().json()["TokenExpirationDate"] == pytest.approx(time.time(), abs=30)
    assert identity().sign(agent.keys(), "sts").send(fake).refusal == (403, "ExpiredToken")


def test_rotation_is_asked_for_until_the_key_changes(fake: Loopback, agent: Agent) -> None:
    assert agent.token().json()["UpdateKeyPair"] is False
    fake.control.request_key_rotation(agent.id)
    assert agent.upload(agent.key).refusal == (400, "PublicKeyAlreadyRegistered")
    assert agent.token().json()["UpdateKeyPair"] is True

    successor = replace(agent, key=InstanceKey())
    assert successor.upload(successor.key).refusal == DENIED
    assert agent.upload(successor.key).status == 200
    assert agent.token().refusal == DENIED
    assert successor.token().json()["UpdateKeyPair"] is False
    assert fake.control.instance(agent.id).key_rotations == 1


def test_a_heartbeat_brings_the_instance_online(fake: Loopback, agent: Agent) -> None:
    def status() -> list[str]:
        filters = [{"Key": "InstanceIds", "Values": [agent.id]}]
        listing = agent.call("DescribeInstanceInformation", Filters=filters).json()
        return [each["PingStatus"] for each in listing["InstanceInformationList"]]

    beat = partial(agent.call, "UpdateInstanceInformation", InstanceId=agent.id)
    for version in ("1.0", "1.0.0-rc.1"):
        assert beat(AgentVersion=version).refusal == (400, "ValidationException")
    assert status() == ["ConnectionLost"]
    assert beat(AgentVersion="1.0.0", PlatformType="Linux").status == 200
    assert status() == ["Online"]
    assert fake.control.instance(agent.id).information["AgentVersion"] == "1.0.0"


def test_a_new_instance_is_unknown_for_a_while(fake: Loopback, agent: Agent) -> None:
    fake.control.set_delays(Delays(registration=600))
    early = agent.token()
    fake.control.set_delays(Delays())
    assert (early.refusal, agent.token().status) == ((400, "InvalidInstanceId"), 200)


def test_a_deleted_activation_keeps_its_instances_and_takes_no_more(fake: Loopback) -> None:
    fake.control.put_role("rack")
    api, agent = client(fake, "ssm"), Agent(fake)
    activation = fake.control.create_activation("rack")
    agent.register(activation)
    of_role = [{"FilterKey": "IamRole", "FilterValues": ["rack"]}]
    [listed] = api.describe_activations(Filters=of_role)["ActivationList"]
    assert (listed["ActivationId"], listed["RegistrationsCount"]) == (activation.id, 1)

    api.delete_activation(ActivationId=activation.id)
    assert api.describe_activations(Filters=of_role)["ActivationList"] == []
    assert refusal(api.delete_activation, ActivationId=activation.id).startswith(
        "InvalidActivation"
    )
    assert Agent(fake).register(activation).refusal == (400, "InvalidActivation")
    found = api.describe_instance_information(Filters=[{"Key": "IamRole", "Values": ["rack"]}])
    assert [each["InstanceId"] for each in found["InstanceInformationList"]] == [agent.id]
    assert agent.token().status == 200


def test_an_instance_has_its_activations_tags(fake: Loopback) -> None:
    condition = {"StringEquals": {"ssm:resourceTag/Cluster": "edge"}}
    policy = document({"Action": "ssm:Deregister*", "Resource": "*", "Condition": condition})
    fake.control.put_role("tagged", policies=[policy])
    for cluster, status in (("core", 400), ("edge", 200)):
        agent = Agent(fake)
        agent.register(fake.control.create_activation("tagged", tags={"Cluster": cluster}))
        assert agent.call("DeregisterManagedInstance", InstanceId=agent.id).status == status


def test_a_parameter_names_the_newest_image(fake: Loopback) -> None:
    get = client(fake, "ssm").get_parameter
    name = "/aws/service/ami-amazon-linux-latest/al2023-ami-kernel-default-arm64"
    first = get(Name=name)["Parameter"]["Value"]
    fake.control.publish_image("x86_64")
    assert get(Name=name)["Parameter"]["Value"] == first
    assert fake.control.publish_image("arm64") == get(Name=name)["Parameter"]["Value"] != first
    assert refusal(get, Name=name.replace("arm64", "amd64")).startswith("ParameterNotFound")


def test_an_instance_reports_only_on_itself(fake: Loopback, agent: Agent) -> None:
    other = Agent(fake)
    other.register(fake.control.create_activation("node"))
    assert other.call("UpdateInstanceInformation", InstanceId=agent.id).refusal == DENIED


def test_a_deregistered_instance_gets_no_token(agent: Agent) -> None:
    assert agent.call("DeregisterManagedInstance", InstanceId=agent.id).status == 200
    assert agent.token().refusal == (400, "InvalidInstanceId")


def test_the_webhook_judges_a_token_by_the_nodes_clock(fake: Loopback, agent: Agent) -> None:
    fake.control.put_cluster("edge", endpoint="https://x", ca_pem="", version="1.34")
    fake.control.add_access_entry("edge", "node")
    draft = replace(identity(), headers={"x-k8s-aws-id": "edge"})
    token = token_of(draft.presign(agent.keys("127.0.0.3")).url)
    assert review(fake, "edge", token).status == 200
    fake.control.set_clock_skew("127.0.0.3", 16 * 60)
    assert review(fake, "edge", token).status == 403


def test_a_lost_reply_can_leave_the_key_changed(fake: Loopback, agent: Agent) -> None:
    successor = InstanceKey()
    fake.control.add_fault("UpdateManagedInstancePublicKey", "drop")
    fake.control.add_fault("UpdateManagedInstancePublicKey", "apply-then-drop")
    for expected in (agent.key, successor):
        with pytest.raises(ConnectionError):
            agent.upload(successor)
        assert fake.control.instance(agent.id).public_key == expected.public


def test_everything_outlives_a_kill_in_mid_write(fake: Loopback, agent: Agent) -> None:
    keys = agent.keys()
    calls = fake.control.calls()
    for _ in range(2):
        fake.stop()
        with (fake.state / "calls.jsonl").open("a") as journal:
            journal.write('["half a li')
        fake.start()
        assert fake.control.calls() == calls
        assert agent.token().status == 200
        assert identity().sign(keys, "sts").send(fake).status == 200
        calls = fake.control.calls()
