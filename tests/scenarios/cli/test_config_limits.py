"""A configuration past the limits is refused in little memory and CPU time."""

import pytest

from support.limits import LAUGHS, LIMITS
from support.local import run_locally

NESTED_PARTS = "".join(
    f"Content-Type: multipart/mixed; boundary=b{n}x\n\n--b{n}x\n" for n in range(10_000)
)
CONFIGS = {
    "aliases": (LAUGHS, "aliases expand too far"),
    "brackets": ("[" * 500_000, "64"),
    "indentation": ("".join(f"{' ' * n}a:\n" for n in range(1000)), "64"),
    "toml": (f"spec: {{containerd: {{config: 'a = {'[' * 500_000}'}}}}", "containerd.config"),
    "parts": (NESTED_PARTS, "MIME"),
}


def refusal_of(source: str, stdin: str = "") -> str:
    result = run_locally("config", "check", "-c", source, stdin=stdin, limits=LIMITS)
    assert (result.returncode, result.stdout) == (1, ""), result.stderr[-2000:]
    return result.stderr


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_configuration_that_would_explode(kind: str) -> None:
    text, words = CONFIGS[kind]
    assert words in refusal_of("-", text)


def test_an_endless_file() -> None:
    assert "1 MiB" in refusal_of("/dev/zero")
