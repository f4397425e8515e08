"""The fake's faults, its call log and its connections."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import pytest

from fake_aws.control import ControlError, FaultMode
from fake_aws.testing.loopback import Loopback, running
from fake_aws.testing.signers import Draft, identity

OPERATION = "GetCallerIdentity"


@pytest.fixture(scope="module")
def fake() -> Iterator[Loopback]:
    with running() as fake:
        yield fake


@pytest.fixture
def call(fake: Loopback) -> Draft:
    return identity().sign(fake.control.admin_credentials(), "sts")


@pytest.mark.parametrize(
    ("mode", "refusal"), [("fail", (500, "InternalFailure")), ("throttle", (400, "Throttling"))]
)
def test_a_fault_strikes_as_often_as_asked(
    fake: Loopback, call: Draft, mode: FaultMode, refusal: tuple[int, str]
) -> None:
    start = time.time()
    fake.control.add_fault(OPERATION, mode, times=2)
    assert [call.send(fake).refusal for _ in range(3)] == [refusal, refusal, (200, None)]
    logged = fake.control.calls(OPERATION, since=start)
    assert [(each.status, each.error) for each in logged] == [refusal, refusal, (200, "")]
    assert logged[-1].principal.endswith(":user/admin")


def test_a_fault_spares_other_clients_and_operations(fake: Loopback, call: Draft) -> None:
    fake.control.add_fault("DescribeCluster", "fail")
    fault = fake.control.add_fault("*", "fail", client="127.0.0.2", times=None)
    assert call.send(fake).status == 200
    assert [call.send(fake, "127.0.0.2").status for _ in range(2)] == [500, 500]
    fake.control.remove_fault(fault)
    assert call.send(fake, "127.0.0.2").status == 200
    assert len(fake.control.calls(client="127.0.0.2")) == 3


@pytest.mark.parametrize(("mode", "applied"), [("hold", 0), ("apply-then-hold", 1)])
def test_a_held_call_waits_alone_until_released(
    fake: Loopback, call: Draft, mode: FaultMode, applied: int
) -> None:
    start = time.time()
    fault = fake.control.add_fault(OPERATION, mode)
    with ThreadPoolExecutor() as pool:
        held = pool.submit(call.send, fake)
        fake.control.wait_for_fault(fault)
        assert len(fake.control.calls(since=start)) == applied
        assert call.send(fake).status == 200
        assert not held.done()
        fake.control.remove_fault(fault)
        assert held.result().status == 200
    assert len(fake.control.calls(since=start)) == 2


def test_control_mistakes_are_reported(fake: Loopback) -> None:
    with pytest.raises(ControlError, match="struck 0 times"):
        fake.control.wait_for_fault(fake.control.add_fault("Nothing", "drop"), timeout=0)
    with pytest.raises(ControlError, match="'nobody' does not exist"):
        fake.control.create_activation("nobody")


def test_a_connection_outlives_a_refusal(fake: Loopback, call: Draft) -> None:
    host = "sts.us-west-2.amazonaws.com"
    connection = fake.connect(host)
    for headers, status in (({}, 403), (call.headers, 200), ({"Host": "example.test"}, 421)):
        connection.request("GET", call.url.removeprefix(f"https://{host}"), headers=headers)
        with connection.getresponse() as response:
            response.read()
            assert (response.status, "Date" in response.headers) == (status, True)
    connection.close()
