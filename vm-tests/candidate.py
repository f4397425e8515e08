"""A VM that is to join from nodegraft's user data alone, as the cluster and AWS see it."""

import json
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, cast

from seed import Seed
from vm import Shell, Vm

from fake_aws.control import Activation
from lab import addresses as at
from lab import nodeconfig
from lab.instance import Lab, erase
from lab.machine import Machine
from lab.product import product_binary
from lab.traffic import Traffic
from support.enrolment import call_api

# Any file of the lab's server will do, since the binary is served in its place.
BINARY = "key.asc"
PODS = "/api/v1/namespaces/default/pods"


def is_ready(resource: Any) -> bool:
    conditions = resource["status"].get("conditions", [])
    return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)


@dataclass(frozen=True)
class Candidate:
    lab: Lab
    vm: Vm
    activation: Activation

    def nodes(self) -> list[Any]:
        """Every Node that this hardware has registered."""
        nodes = call_api(self.lab, "/api/v1/nodes")["items"]
        own = self.vm.serial_number
        return [each for each in nodes if each["status"]["nodeInfo"]["systemUUID"] == own]

    def identities(self) -> list[str]:
        return [each.id for each in self.lab.aws.instances(self.activation.id)]

    def wait_until_ready(self, boot: str | None = None) -> Any:
        """Its only Node. With `boot`, what kubelet said in any other boot does not count."""

        def ready(node: Any) -> bool:
            return is_ready(node) and boot in (None, node["status"]["nodeInfo"]["bootID"])

        self.vm.wait_for("a Ready Node", lambda: any(map(ready, self.nodes())))
        (node,) = self.nodes()
        return node

    def wait_until_ready_again(self) -> Any:
        return self.wait_until_ready(self.vm.read("/proc/sys/kernel/random/boot_id").strip())

    def wait_until_healthy(self) -> None:
        def healthy() -> bool:
            return self.vm.run("nodegraft", "status", check=False).returncode == 0

        self.vm.wait_for("`nodegraft status` to pass", healthy, pause=10)

    @contextmanager
    def pod(self, script: str) -> Iterator[Any]:
        """A pod of at most 64 MiB, once its script has run."""
        (node,) = self.nodes()
        container = {
            "name": "main",
            "image": at.BUSYBOX_IMAGE,
            "command": ["sh", "-ec", f"{script}\necho finished\nexec sleep infinity"],
            "resources": {"limits": {"memory": "64Mi"}},
        }
        spec = {
            "nodeSelector": {"kubernetes.io/hostname": node["metadata"]["name"]},
            "containers": [container],
            "terminationGracePeriodSeconds": 0,
        }
        made = call_api(self.lab, PODS, {"metadata": {"generateName": "pod-"}, "spec": spec})
        name = made["metadata"]["name"]
        try:
            self.vm.wait_for("a Ready pod", lambda: is_ready(call_api(self.lab, f"{PODS}/{name}")))
            self.vm.wait_for("the pod's log", lambda: self._log(name).endswith("finished\n"))
            yield call_api(self.lab, f"{PODS}/{name}")
        finally:
            self.lab.kubectl("delete", "pod", name, "--force", "--wait=false")

    def _log(self, pod: str) -> str:
        return self.lab.kubectl("logs", pod, check=False).stdout

    def output_of_pod(self, script: str) -> str:
        with self.pod(script) as pod:
            return self._log(pod["metadata"]["name"]).removesuffix("finished\n").strip()

    def planned_changes(self) -> Any:
        return json.loads(self.vm.sh("nodegraft init --dry-run -o json"))["changes"]


def user_data(lab: Lab, config: str) -> str:
    url = f"http://{at.APT_HOST}/{BINARY}"
    return lab.cloud.run(product_binary(), "cloud-init", "-c", "-", "--url", url, stdin=config)


@contextmanager
def candidate(
    lab: Lab,
    image: Path,
    *,
    overlay: bool = False,
    swap: bool = False,
    clock_error: timedelta = timedelta(),
    files: Mapping[str, str | bytes] | None = None,
    extra: str = "",
) -> Iterator[Candidate]:
    """It has not been switched on. With `overlay` it is behind a NAT. `extra` goes under `spec`."""
    name = f"vm-{secrets.token_hex(4)}"
    link = lab.new_link(name, "easy" if overlay else "none")
    traffic = Traffic(lab.mailbox(link.source_address), link)
    vm = Vm(name, lab.name, lab.directory / "machines" / name, link, traffic, Shell(), clock_error)
    activation = lab.aws.create_activation(lab.account.arns.role)
    config = nodeconfig.for_ssm(activation).text + extra
    seed = Seed(link)
    if overlay:
        config += nodeconfig.overlay_block([lab.hub.endpoint])
    else:
        # Of a machine it needs only `link` and `write`.
        nodeconfig.install_cni(cast(Machine, seed))
    for path, text in (files or {}).items():
        seed.write(path, text)
    if swap:
        seed.add_swap()
    made = Candidate(lab, vm, activation)
    try:
        vm.create_disks(image)
        seed.burn(vm, user_data(lab, config), lab.key_pair("internet-ca").certificate)
        yield made
    finally:
        vm.power_off()
        if names := made.identities():
            lab.kubectl("delete", "node", *names, "--ignore-not-found")
            if overlay:
                lab.hub.forget(*names)
        erase(vm.directory)


def serve_binary(vm: Vm) -> None:
    vm.traffic.replace(BINARY, product_binary().read_bytes())
