"""The AWS CLI's botocore as a client in the test's own process, which is much faster."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

from fake_aws.control import Credentials
from fake_aws.names import DEFAULT_REGION
from fake_aws.testing.loopback import LOOPBACK, Loopback

# The CLI carries its own botocore, without type hints, and makes it importable when it loads.
import_module("awscli")
Config: Any = import_module("botocore.config").Config
ClientError: Any = import_module("botocore.exceptions").ClientError


@cache
def _session() -> Any:
    session = import_module("botocore.session").Session()
    for name in ("config_file", "credentials_file"):
        session.set_config_variable(name, "/dev/null")
    return session


def client(fake: Loopback, service: str, keys: Credentials | None = None) -> Any:
    """It reaches nothing but the fake, and leaves every check of a request to that."""
    proxies = {"https": f"http://{LOOPBACK}:{fake.proxy_port}"}
    return _client(service, keys or fake.control.admin_credentials(), proxies, verify=str(fake.ca))


def client_at(port: int, service: str) -> Any:
    """For another emulator, on loopback."""
    keys = Credentials("AKIAEMULATOR", "secret", None)
    return _client(service, keys, {}, endpoint_url=f"http://{LOOPBACK}:{port}")


def _client(service: str, keys: Credentials, proxies: dict[str, str], **where: str) -> Any:
    config = Config(proxies=proxies, retries={"max_attempts": 1}, parameter_validation=False)
    return _session().create_client(
        service,
        region_name=DEFAULT_REGION,
        aws_access_key_id=keys.access_key_id,
        aws_secret_access_key=keys.secret_access_key,
        aws_session_token=keys.session_token,
        config=config,
        **where,
    )


def refusal(call: Callable[..., object], **members: object) -> str:
    """`CODE: MESSAGE`, or nothing if the call succeeds."""
    try:
        call(**members)
    except ClientError as refused:
        error = refused.response["Error"]
        return f"{error['Code']}: {error['Message']}"
    return ""
