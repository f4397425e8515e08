"""What `nodegraft cloud-init` prints."""

import base64
import gzip
import hashlib
import secrets
from typing import Any

import pytest
import yaml

from lab.nodeconfig import render
from lab.product import product_binary
from support.cloud_init import TRICKY, URL
from support.driver import SAVED_CONFIG, error_of
from support.local import run_locally

LIMIT = 16 * 1024
ACTIVATION = {"activationId": "0b9b3c1e-6d5a-4f0e-9c57-3a2f8e1d7b44", "activationCode": "Qx7" * 7}
CONFIG = render({}, {"ssm": ACTIVATION})


def user_data(config: str, *flags: str) -> tuple[str, str]:
    """What the command prints, and what it logs."""
    result = run_locally("cloud-init", "-c", "-", "--url", URL, *flags, stdin=config)
    assert result.returncode == 0, result.stderr
    return result.stdout, result.stderr


def files(text: str) -> dict[str, Any]:
    return {each["path"]: each for each in yaml.safe_load(text)["write_files"]}


def content(entry: Any) -> bytes:
    if "encoding" in entry:
        return gzip.decompress(base64.b64decode(entry["content"]))
    return str(entry["content"]).encode()


@pytest.mark.parametrize(
    "ending",
    [
        TRICKY,
        "# no newline",
        "\n\n",
        "# tab\t\r\n",
        "# é \u2028 \x85\n",
        "   \n#  \n#\n",
        "#" * 40_000,
    ],
    ids=["tricky", "unended", "blank", "crlf", "unicode", "spaces", "large"],
)
def test_the_configuration_arrives_byte_for_byte(ending: str) -> None:
    config = CONFIG + ending
    text, log = user_data(config)
    assert content(files(text)[SAVED_CONFIG]) == config.encode()
    assert text.isascii()
    assert len(text) < LIMIT
    assert "holds a secret" in log


def test_user_data_past_the_limit_says_why() -> None:
    text, log = user_data(f"{CONFIG}# {secrets.token_hex(LIMIT)}\n")
    assert f"has {len(text)} bytes, and EC2 takes {LIMIT}" in log


def test_the_hash_is_of_this_binary_unless_given() -> None:
    given = "AB" * 32
    assert hashlib.sha256(product_binary().read_bytes()).hexdigest() in user_data(CONFIG)[0]
    assert given.lower() in user_data(CONFIG, "--sha256", given)[0]
    command = ("cloud-init", "-c", "-", "--url")
    assert "64 hex digits" in error_of(run_locally(*command, URL, "--sha256", "abc", stdin=CONFIG))
    assert "https://" in error_of(run_locally(*command, "nodegraft", stdin=CONFIG))
