"""The Kubernetes control plane, and the administrator's view of it."""

import base64
import json
import secrets
import subprocess
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Any

from fake_aws.names import webhook_url
from lab import addresses as at
from lab.api import COLLECTIONS, ApiClient, path_of
from lab.host import ENVIRONMENT, LabError, kubernetes, wait_for, write
from lab.pki import KeyPair
from lab.process import Daemon, Namespace
from lab.tuning import GO_RUNTIME


def kubeconfig(server: str, ca: Path, user: KeyPair | None = None) -> str:
    credentials = {"client-certificate": user.certificate, "client-key": user.key} if user else {}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "lab", "cluster": {"server": server, "certificate-authority": ca}}],
        "users": [{"name": "lab", "user": credentials}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        "current-context": "lab",
    }
    return json.dumps(config, default=str)


@dataclass(frozen=True)
class Cluster:
    directory: Path
    cloud: Namespace
    name: str = at.CLUSTER
    port_offset: int = 0
    """Added to every port, so that a second cluster can run beside the lab's."""
    flags: tuple[str, ...] = ()
    """More for the API server."""
    address: str = at.API
    host: str = at.API_HOST
    """As nodes dial it."""
    reachable_by_address: bool = True
    """If machines cannot reach `address`, the administrator's kubeconfig has `host`."""
    verifies_kubelets: bool = True
    """As EKS does, and kubeadm does not."""
    dns: str = str(at.SERVICES[10])
    domain: str = "cluster.local"
    tuned: bool = True
    """Each program keeps to one core, which does not suit a benchmark."""

    def url(self, host: str | None = None) -> str:
        return f"https://{host or self.host}:{443 + self.port_offset}".removesuffix(":443")

    @property
    def ca(self) -> KeyPair:
        return KeyPair(self.directory / "ca")

    @property
    def trusted(self) -> Path:
        """The certificate of `ca`, and during a rotation its successor's."""
        return self.directory / "trusted.crt"

    @property
    def admin(self) -> KeyPair:
        return KeyPair(self.directory / "admin")

    @property
    def kubeconfig(self) -> Path:
        return self.directory / "admin.kubeconfig"

    @property
    def api_server(self) -> Daemon:
        return Daemon(self.directory / "kube-apiserver.pid")

    @property
    def api(self) -> ApiClient:
        """As the administrator."""
        port = 443 + self.port_offset
        return ApiClient(self.cloud, self.address, port, self.ca.certificate, self.admin)

    def _start(self, binary: str, *flags: str) -> None:
        command = self.cloud.command(kubernetes() / "bin" / binary, *flags)
        environment = ENVIRONMENT | GO_RUNTIME if self.tuned else ENVIRONMENT
        Daemon(self.directory / f"{binary}.pid").start(*command, environment=environment)

    def issue_certificates(self) -> None:
        self.admin.create("CN=admin,O=system:masters", self.ca)
        hosts = (
            at.API_HOST,
            self.address,
            str(at.SERVICES[1]),
            "kubernetes",
            "kubernetes.default.svc",
        )
        KeyPair(self.directory / "serving").create("CN=kube-apiserver", self.ca, hosts)

    def create(self, internet_ca: Path) -> None:
        self.ca.create("CN=kubernetes")
        write(self.trusted, self.ca.certificate.read_text())
        self.issue_certificates()
        KeyPair(self.directory / "accounts").create("CN=service-accounts")
        server = self.url(self.address if self.reachable_by_address else self.host)
        write(self.kubeconfig, kubeconfig(server, self.ca.certificate, self.admin))
        webhook = kubeconfig(webhook_url(self.name, host=at.AWS), internet_ca)
        write(self.directory / "webhook.kubeconfig", webhook)

    def start(self) -> None:
        """Start whatever is not running, and wait until the API server is ready."""
        files = self.directory
        etcd = f"http://127.0.0.1:{2379 + self.port_offset}"
        self._start(
            "etcd",
            f"--data-dir={files}/etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls=http://127.0.0.1:{2380 + self.port_offset}",
            # Its timers are most of what an idle etcd does. It elects itself within the second
            # that the API server takes to load.
            "--heartbeat-interval=100",
            "--election-timeout=500",
            "--unsafe-no-fsync",
        )
        self._start(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            f"--bind-address={self.address}",
            f"--advertise-address={self.address}",
            f"--secure-port={443 + self.port_offset}",
            f"--tls-cert-file={files}/serving.crt",
            f"--tls-private-key-file={files}/serving.key",
            f"--client-ca-file={self.trusted}",
            "--authorization-mode=Node,RBAC",
            "--enable-admission-plugins=NodeRestriction",
            "--enable-bootstrap-token-auth",
            f"--authentication-token-webhook-config-file={files}/webhook.kubeconfig",
            "--authentication-token-webhook-version=v1",
            # Short, so that a node whose credentials have lapsed is found out soon.
            "--authentication-token-webhook-cache-ttl=2s",
            f"--kubelet-certificate-authority={self.trusted if self.verifies_kubelets else ''}",
            f"--kubelet-client-certificate={self.admin.certificate}",
            f"--kubelet-client-key={self.admin.key}",
            "--kubelet-preferred-address-types=InternalIP",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={files}/accounts.crt",
            f"--service-account-signing-key-file={files}/accounts.key",
            f"--service-cluster-ip-range={at.SERVICES}",
            "--allow-privileged",
            *self.flags,
        )
        self.api_server.wait_until("the API server", self._ready)
        common = (
            f"--kubeconfig={self.kubeconfig}",
            f"--master={self.url(self.address)}",
            "--leader-elect=false",
            "--secure-port=0",
        )
        self._start("kube-scheduler", *common)
        self._start(
            "kube-controller-manager",
            *common,
            "--controllers=*,bootstrapsigner,tokencleaner",
            f"--cluster-signing-cert-file={self.ca.certificate}",
            f"--cluster-signing-key-file={self.ca.key}",
            f"--root-ca-file={self.trusted}",
            f"--service-account-private-key-file={files}/accounts.key",
            f"--flex-volume-plugin-dir={files}/volume-plugins",
            "--kube-api-qps=200",
            "--kube-api-burst=400",
        )

    def restart(self) -> None:
        """All but etcd, so that they read their certificates again."""
        for binary in ("kube-controller-manager", "kube-scheduler", "kube-apiserver"):
            Daemon(self.directory / f"{binary}.pid").kill()
        self.start()

    def resume(self) -> None:
        """End an outage of the API server, for the scheduler and the controllers too.

        Left running, they would back off for a minute or more. Meanwhile no pod would be
        scheduled and no kubelet would get its serving certificate, in whichever test came next.
        """
        if not self.api_server.find():
            for binary in ("kube-controller-manager", "kube-scheduler"):
                Daemon(self.directory / f"{binary}.pid").kill()
        self.start()

    def _ready(self) -> bool:
        return self.api.request("GET", "/readyz").status == 200

    def kill(self) -> None:
        for binary in ("kube-controller-manager", "kube-scheduler", "kube-apiserver", "etcd"):
            Daemon(self.directory / f"{binary}.pid").kill()

    def kubeconfig_for(self, user: str, group: str) -> str:
        """A kubeconfig that needs no other file, for use on a machine."""
        pair = KeyPair(self.directory / "users" / user)
        pair.create(f"CN={user},O={group}", self.ca)
        config = json.loads(kubeconfig(self.url(), self.ca.certificate, pair))
        cluster, credentials = config["clusters"][0]["cluster"], config["users"][0]["user"]
        for block, key in [
            (cluster, "certificate-authority"),
            *((credentials, each) for each in credentials),
        ]:
            block[f"{key}-data"] = base64.b64encode(Path(block.pop(key)).read_bytes()).decode()
        return json.dumps(config)

    def populate(self) -> None:
        """Add kube-proxy and the bootstrap roles, and wait until the controllers are at work."""
        objects = Template(Path(__file__).with_suffix(".yaml").read_text()).substitute(
            registry=at.REGISTRY_HOST,
            api_host=self.host,
            port=443 + self.port_offset,
            dns=self.dns,
            domain=self.domain,
            verifies=json.dumps(self.verifies_kubelets),
            services=at.SERVICES,
            pods=at.PODS,
            ca=base64.b64encode(self.ca.certificate.read_bytes()).decode(),
        )
        self.kubectl("apply", "--server-side", "--validate=false", "-f", "-", stdin=objects)
        Daemon(self.directory / "kube-controller-manager.pid").wait_until(
            "the controllers", lambda: self.find("configmap", "kube-root-ca.crt")
        )

    def kubectl_command(self, *arguments: str) -> list[str]:
        variables = (f"KUBECONFIG={self.kubeconfig}", f"KUBECACHEDIR={self.directory}/cache")
        server = () if self.reachable_by_address else (f"--server={self.url(self.address)}",)
        kubectl = kubernetes() / "bin/kubectl"
        return self.cloud.command("env", *variables, kubectl, *server, *arguments)

    def kubectl(
        self, *arguments: str, stdin: str = "", check: bool = True
    ) -> subprocess.CompletedProcess[str]:
        command = self.kubectl_command(*arguments)
        environment = ENVIRONMENT | GO_RUNTIME
        result = subprocess.run(
            command, input=stdin, env=environment, capture_output=True, text=True, timeout=600
        )
        if check and result.returncode != 0:
            raise LabError(f"`kubectl {' '.join(arguments)}` failed:\n{result.stderr}")
        return result

    def apply(self, *objects: object) -> None:
        listing = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        self.kubectl("apply", "--server-side", "--validate=false", "-f", "-", stdin=listing)

    def find(self, *what: str) -> Any:
        """`kubectl get`, parsed. None if there is no such thing."""
        if path := path_of(what):
            found = self.api.call("GET", path)
            return None if found and found.get("items") == [] else found
        output = self.kubectl("get", *what, "--ignore-not-found", "--output=json").stdout
        return json.loads(output) if output else None

    def wait_until_ready(self, kind: str, name: str, timeout: float = 120) -> None:
        """Wait for a node, or a pod in the default namespace, to exist and be Ready."""

        def ready() -> bool:
            conditions = (self.find(kind, name) or {}).get("status", {}).get("conditions", [])
            return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)

        try:
            wait_for(f"{kind} {name} to be Ready", ready, timeout)
        except LabError as error:
            error.add_note(self.kubectl("describe", kind, name, check=False).stdout)
            raise

    def wait_until_serving(self, node: str) -> None:
        """Wait for the kubelet's certificate, which `kubectl logs` and `exec` need."""
        path = f"/api/v1/nodes/{node}/proxy/healthz"
        try:
            wait_for(f"{node} to serve", lambda: self.api.request("GET", path).status == 200)
        except LabError as error:
            error.add_note(f"the API server says: {self.api.request('GET', path).text}")
            requests = self.kubectl("get", "csr", check=False).stdout.splitlines()
            error.add_note(f"its CSRs: {[line for line in requests if node in line]}")
            signer = Daemon(self.directory / "kube-controller-manager.pid")
            error.add_note(f"the signer, process {signer.find()}: {signer.last_output()}")
            raise

    def run_pod(self, node: str, script: str = "", *, image: str = at.BUSYBOX_IMAGE) -> str:
        """Run a script on a node in a pod that then idles. Returns its name once it is Ready."""
        name = f"pod-{secrets.token_hex(4)}"
        command = ["sh", "-ec", f"{script}\nexec sleep infinity"]
        spec = {
            "containers": [{"name": name, "image": image, "command": command}],
            "nodeSelector": {"kubernetes.io/hostname": node},
            "tolerations": [{"operator": "Exists"}],
            "terminationGracePeriodSeconds": 0,
        }
        pod = {"metadata": {"name": name, "labels": {"run": name}}, "spec": spec}
        self.api.call("POST", "/api/v1/namespaces/default/pods", pod)
        self.wait_until_ready("pod", name)
        return name

    def create_bootstrap_token(self) -> str:
        """Returns once `cluster-info` carries its signature."""
        identifier = secrets.token_hex(3)
        secret = secrets.token_hex(8)
        fields = {
            "token-id": identifier,
            "token-secret": secret,
            "usage-bootstrap-authentication": "true",
            "usage-bootstrap-signing": "true",
            "auth-extra-groups": "system:bootstrappers:lab",
        }
        manifest = {
            "apiVersion": "v1",
            "kind": "Secret",
            "type": "bootstrap.kubernetes.io/token",
            "metadata": {"name": f"bootstrap-token-{identifier}", "namespace": "kube-system"},
            "stringData": fields,
        }
        self.kubectl("create", "--validate=false", "-f", "-", stdin=json.dumps(manifest))
        information = ("--namespace=kube-public", "configmap", "cluster-info")
        signature = f"jws-kubeconfig-{identifier}"
        wait_for("a signed cluster-info", lambda: signature in self.find(*information)["data"])
        return f"{identifier}.{secret}"

    def delete_nodes_of(self, address: str, machine_id: str) -> list[str]:
        """Delete the Nodes that one machine registered and their pods, and return their names."""
        names = [
            node["metadata"]["name"]
            for node in (self.find("nodes") or {}).get("items", [])
            if any(each["address"] == address for each in node["status"].get("addresses", []))
            or (machine_id and node["status"]["nodeInfo"]["machineID"] == machine_id)
        ]
        for name in names:
            self.api.call("DELETE", f"{COLLECTIONS['node']}/{name}")
            # The garbage collector would take a minute, in which other tests could see them.
            pods = self.find("pods", "--all-namespaces", f"--field-selector=spec.nodeName={name}")
            for pod in (pods or {}).get("items", []):
                path = "/api/v1/namespaces/{namespace}/pods/{name}".format(**pod["metadata"])
                self.api.call("DELETE", f"{path}?gracePeriodSeconds=0")
        return names
