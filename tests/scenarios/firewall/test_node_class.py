"""What a NodeClass's fields do to a node."""

from collections.abc import Iterator
from contextlib import ExitStack

import pytest
import yaml

from lab import addresses as at
from lab.fleet import Fleet
from lab.host import CLUSTER_VERSION, wait_for
from lab.hub import HubSettings
from lab.instance import Lab
from lab.nodeconfig import CONFIG_PATH
from support.assertions import harmless_refusal
from support.driver import init, refusal
from support.host_firewall import closed_config, join_closed, neighbour_of
from support.overlay_cluster import OverlayCluster, private_lab
from support.policies import UNIT, Flow, assert_only, flow, namespace, wait_until_only
from support.streams import control_plane, seen_as

pytestmark = pytest.mark.full

RESTRICTED = "node-restriction.kubernetes.io/nodepool"
GROUPS = [
    {"name": "admins", "allow": [{"ports": "8022/tcp", "from": [str(at.VPC)]}]},
    {
        "id": "sg-1",
        "tags": {"tier": "db"},
        "allow": [{"ports": ["5432/tcp", "5433/tcp"]}],
        "egress": [{"ports": "7001/tcp"}],
    },
]


@pytest.fixture(scope="module")
def lab() -> Iterator[Lab]:
    pools = [{"name": "closed", "allow": ["arn:aws:iam::111122223333:role/hybrid-node"]}]
    with private_lab("class", HubSettings(pools=pools, security_groups=GROUPS)) as made:
        yield made


@pytest.fixture
def own_mesh(lab: Lab) -> Iterator[OverlayCluster]:
    with ExitStack() as cleanup:
        yield OverlayCluster(Fleet(lab, cleanup, CLUSTER_VERSION))


def documents(pool: str, **fields: object) -> str:
    template = {"spec": {"nodeClassRef": {"name": "own"}}}
    kinds = [
        ("karpenter.sh/v1", "NodePool", pool, {"template": template}),
        ("eks.amazonaws.com/v1", "NodeClass", "own", fields),
    ]
    return "".join(
        "---\n"
        + yaml.safe_dump(
            {"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec}
        )
        for version, kind, name, spec in kinds
    )


def test_default_deny_and_security_groups_hold_together(lab: Lab, own_mesh: OverlayCluster) -> None:
    stated = documents(
        "closed",
        networkPolicy="DefaultDeny",
        networkPolicyEventLogs="Enabled",
        securityGroupSelectorTerms=[{"name": "admins"}],
        podSecurityGroupSelectorTerms=[{"tags": {"tier": "db"}}],
    )
    node, vpc = join_closed(own_mesh, own_mesh.fleet(nat="easy"), stated), control_plane(lab)
    with namespace(lab, "shop") as own:
        db, other = own.run("db", node), own.run("other", node)
        inward = [Flow(vpc, db.endpoint, port) for port in (5432, 5433, 80)]
        outward = [Flow(db.endpoint, vpc, port) for port in (7001, 7002)]
        always = [Flow(vpc, node.host, 8022), Flow(node.host, db.endpoint)]
        never = [Flow(vpc, node.host, 8023), Flow(vpc, other.endpoint, 5432), flow(other, db)]
        assert_only(always, [*inward, *outward, *never])
        denial = f"denied ingress of {db.name}: {vpc.address} to {db.address}:5432/tcp"
        wait_for("a line in the journal", lambda: denial in node.machine.journal(UNIT))

        with own.policy("db", "db", ingress=[{"ports": [{"port": 5432}, {"port": 80}]}]):
            closed = [*inward[1:], outward[1], *never]
            wait_until_only([*always, inward[0], outward[0]], closed)
            node.machine.write("/root/admin", lab.cluster.kubeconfig_for("a", "system:masters"))
            explain = ("nodegraft", "policy", "explain", "--kubeconfig=/root/admin")
            answer = node.machine.run(*explain, other.name, f"{db.name}:5432", check=False)
            assert "DefaultDeny" in answer.stdout, answer.stdout + answer.stderr

    labels = lab.cluster.find("node", node.name)["metadata"]["labels"]
    assert labels[RESTRICTED] == "closed"
    as_itself = ("kubectl", "--kubeconfig=/var/lib/kubelet/kubeconfig", "label", "--overwrite")
    attempt = node.machine.run(*as_itself, "node", node.name, f"{RESTRICTED}=gpu", check=False)
    assert "forbidden" in attempt.stderr


def test_what_cannot_be_honoured_is_refused_and_snat_follows_the_class(
    lab: Lab, own_mesh: OverlayCluster
) -> None:
    machine = own_mesh.fleet(nat="easy")
    closed_config(lab, machine, documents("open", ephemeralStorage={"size": "900Ti"}))
    assert "smaller than its class asks for" in harmless_refusal(machine)
    fips = {"advancedSecurity": {"fips": True}}
    closed_config(lab, machine, documents("open", **fips))
    assert "add advancedSecurity.fips to spec.ignoreFields" in harmless_refusal(machine)
    closed_config(lab, machine, documents("open", securityGroupSelectorTerms=[{"name": "typo"}]))
    assert "matches no security group" in refusal(machine, "init", "-c", CONFIG_PATH)

    stated = documents("open", snatPolicy="Disabled", ephemeralStorage={"size": "1Mi"}, **fips)
    node = join_closed(own_mesh, machine, f"  ignoreFields: [advancedSecurity]\n{stated}")
    assert RESTRICTED not in lab.cluster.find("node", node.name)["metadata"]["labels"]
    neighbour = neighbour_of(own_mesh, machine, str(at.OVERLAY_PODS))
    assert seen_as(node.pod, neighbour) == node.pod.address
    assert seen_as(neighbour, node.pod) == neighbour.address

    machine.write(CONFIG_PATH, machine.read(CONFIG_PATH).replace("Disabled", "Random"), 0o600)
    init(machine)
    assert seen_as(node.pod, neighbour) == machine.address
    assert "MASQUERADE --random-fully" in machine.sh("iptables -t nat -S")
    assert_only([], [Flow(neighbour, node.pod)])
