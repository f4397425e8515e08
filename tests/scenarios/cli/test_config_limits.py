"""A configuration at or past the limits is checked in little memory and CPU time."""

from ipaddress import IPv4Address

import pytest

from support.limits import LAUGHS, LIMITS
from support.local import run_locally

NESTED_PARTS = "".join(
    f"Content-Type: multipart/mixed; boundary=b{n}x\n\n--b{n}x\n" for n in range(10_000)
)
NODE = """spec:
  cluster: {name: a, region: us-west-2}
  hybrid: {ssm: {activationId: 00000000-0000-0000-0000-000000000000, activationCodeFile: /a}}
"""
HUB = "apiVersion: nodegraft.io/v1alpha1\nkind: HubConfig\nspec:\n  podNetwork: external\n"
MULTIPART = "Content-Type: multipart/mixed; boundary=b\n\n"
ONE_SUBNET = "  subnets: [{cidr: 10.0.0.0/16, use: node}]\n"
POOL = "---\napiVersion: karpenter.sh/v1\nkind: NodePool\nmetadata: {name: a}\nspec:\n  template:\n"


def many(count: int, item: str) -> str:
    """In `item`, # stands for a number and @ for an address."""
    first = IPv4Address("10.0.0.0")
    return ",".join(item.replace("#", str(n)).replace("@", str(first + n)) for n in range(count))


def part(text: str) -> str:
    return f"--b\nContent-Type: application/node.eks.aws\n\n{text}\n"


LONG_LISTS = {
    "taints": NODE + f"  node: {{taints: [{many(55_000, 'a#:NoSchedule')}]}}",
    "pool-taints": NODE
    + f"  node: {{taints: [{many(28_000, 'a#:NoSchedule')}]}}\n"
    + POOL
    + f"    spec: {{taints: [{many(28_000, 'b#:NoSchedule')}]}}",
    "mirrors": NODE
    + f"  containerd: {{registries: {{a.io: {{mirrors: [{many(80_000, 'm#.io')}]}}}}}}",
    "merge-keys": NODE + f"  node: {{labels: {{<<: [{many(60_000, '{a#: b}')}]}}}}",
    "merged-parts": MULTIPART
    + part(NODE + f"  node: {{labels: {{{many(25_000, 'a#: b')}}}}}")
    + part(f"spec: {{node: {{labels: {{{many(25_000, 'b#: b')}}}}}}}")
    + "--b--\n",
    "subnets": HUB + f"  subnets: [{many(30_000, '{cidr: @/32,use: node}')}]",
    "pools": HUB + ONE_SUBNET + f"  pools: [{many(65_000, '{name: a#}')}]",
    "security-groups": HUB + ONE_SUBNET + f"  securityGroups: [{many(65_000, '{name: a#}')}]",
}
CONFIGS = {
    "aliases": (LAUGHS, "aliases expand too far"),
    "brackets": ("[" * 500_000, "64"),
    "indentation": ("".join(f"{' ' * n}a:\n" for n in range(1000)), "64"),
    "toml": (f"spec: {{containerd: {{config: 'a = {'[' * 500_000}'}}}}", "containerd.config"),
    "parts": (NESTED_PARTS, "MIME"),
    "repeated-keys": (
        MULTIPART
        + part(NODE + f"  node: {{labels: {{{many(25_000, 'a#: b')}}}}}")
        + part(f"spec: {{node: {{{many(40_000, 'labels: {a: b}')}}}}}")
        + "--b--\n",
        "is given twice",
    ),
    "aliases-in-each-part": (
        MULTIPART + part(f"spec: {{skip: [&a [{many(300, 'a')}], {many(300, '*a')}]}}") * 250,
        "aliases expand too far",
    ),
    "repeated-class-fields": (
        NODE
        + POOL
        + "    spec: {nodeClassRef: {name: b}}\n---\n"
        + "apiVersion: eks.amazonaws.com/v1\nkind: NodeClass\nmetadata: {name: b}\n"
        + f"spec: {{userData: a, advancedNetworking: {{{many(30_000, 'noProxy: a')}}},"
        + f"{many(20_000, 'advancedNetworking: a')}}}",
        "userData",
    ),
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


@pytest.mark.full
@pytest.mark.parametrize("kind", LONG_LISTS)
def test_a_list_that_fills_the_file(kind: str) -> None:
    result = run_locally("config", "check", "-c", "-", stdin=LONG_LISTS[kind], limits=LIMITS)
    assert result.returncode == 0, result.stderr[-2000:]


@pytest.mark.parametrize("start", [NODE, HUB + ONE_SUBNET], ids=["node", "hub"])
def test_only_the_first_of_many_mistakes_are_shown(start: str) -> None:
    lines = refusal_of("-", start + "".join(f"  k{n}: a\n" for n in range(75_000))).splitlines()
    assert "has over 50 mistakes" in lines[0]
    assert "spec.k0: unknown field" in lines[1]
    assert lines[51:] == ["  and more, which are not shown"]
