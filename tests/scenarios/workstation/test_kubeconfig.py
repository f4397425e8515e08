"""A kubeconfig's `proxy-url` and `tls-server-name`, against a real Squid and API server."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import pytest
import yaml

from lab import addresses as at
from lab import hub
from lab.fleet import Fleet
from lab.host import wait_for
from lab.instance import Lab
from lab.machine import Machine
from support.driver import refusal
from support.proxy import Squid

pytestmark = pytest.mark.full

KUBECONFIG = "/root/kubeconfig"
COMMANDS = {
    ("remove", "--node=unknown"): "no such Node",
    ("upgrade", "1.34", "--selector=no=node"): "no Node has those labels",
}


@pytest.fixture(scope="module")
def site(lab: Lab) -> Iterator[tuple[Squid, Machine]]:
    """A workstation that reaches nothing but the proxy."""
    with ExitStack() as cleanup:
        fleet = Fleet(lab, cleanup)
        squid = Squid(fleet())
        workstation = fleet()
        squid.set_up()
        squid.enclose(workstation)
        yield squid, workstation


def with_settings(kubeconfig: str, settings: dict[str, str]) -> str:
    document: Any = yaml.safe_load(kubeconfig)
    document["clusters"][0]["cluster"] |= settings
    return yaml.safe_dump(document)


def test_workstation_commands_use_the_kubeconfigs_proxy(
    lab: Lab, site: tuple[Squid, Machine]
) -> None:
    squid, workstation = site
    admin = lab.cluster.kubeconfig_for("operator", "system:masters")
    proxy = {"proxy-url": squid.url}
    name = {"tls-server-name": "kubernetes.default.svc"}
    for settings, env in (
        (proxy, {"NO_PROXY": "*"}),
        (proxy | name, {"HTTPS_PROXY": "http://127.0.0.1:1"}),
        (name, {"HTTPS_PROXY": squid.url}),
    ):
        workstation.write(KUBECONFIG, with_settings(admin, settings).encode("utf-16"), 0o600)
        for command, answer in COMMANDS.items():
            assert answer in refusal(workstation, *command, f"--kubeconfig={KUBECONFIG}", env=env)
    assert at.API_HOST in squid.visited(workstation)

    wrong = with_settings(admin, proxy | {"tls-server-name": "other.test"})
    workstation.write(KUBECONFIG, wrong, 0o600)
    listed = {"KUBECONFIG": f"/root/absent:{KUBECONFIG}"}
    message = refusal(workstation, "remove", "--node=unknown", env=listed)
    assert 'not valid for name "other.test"' in message


def test_a_hub_and_its_pass_through_use_it_too(
    lab: Lab, site: tuple[Squid, Machine], machine: Machine
) -> None:
    squid = site[0]
    host = lab.hub.machine
    original = host.read(hub.KUBECONFIG_PATH)
    settings = {"proxy-url": squid.url, "tls-server-name": "kubernetes.default.svc"}
    config = host.read(hub.CONFIG_PATH)
    with_pass_through = yaml.safe_load(config)
    with_pass_through["spec"]["gateway"]["enrolmentPassthrough"] = True
    api_address = host.sh(f"getent ahostsv4 {at.API_HOST}").split()[0]

    def reconfigure(kubeconfig: str, hub_config: str, route: str) -> None:
        lab.hub.stop()
        host.write(hub.KUBECONFIG_PATH, kubeconfig, 0o600)
        host.write(hub.CONFIG_PATH, hub_config)
        host.sh(f"ip rule {route} priority 1 to {api_address} prohibit")
        lab.hub.start()

    try:
        reconfigure(with_settings(original, settings), yaml.safe_dump(with_pass_through), "add")
        assert lab.hub.peers()[lab.hub.name]["state"] == "enrolled"
        through_hub = f"--connect-to {at.API_HOST}:443:{host.address}:443"
        assert "gitVersion" in machine.sh(f"curl -sSk {through_hub} {at.API_ENDPOINT}/version")
        wait_for("the proxy's log", lambda: at.API_HOST in squid.visited(host))
    finally:
        reconfigure(original, config, "del")
