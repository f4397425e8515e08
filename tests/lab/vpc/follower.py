"""The socket at which the fake AWS tells the lab of each change to EC2 and to EKS's add-ons."""

import queue
import threading
import time
import traceback
from socketserver import StreamRequestHandler, UnixStreamServer

from fake_aws.network import Snapshot
from lab.host import LabError
from lab.vpc import coredns
from lab.vpc.instance import VpcLab
from lab.vpc.rules import routes_of, ruleset_of


class Follower(UnixStreamServer):
    """The router has changed when the fake's call returns. Instances and add-ons follow later."""

    def __init__(self, lab: VpcLab) -> None:
        super().__init__(str(lab.router_socket), Change)
        self.lab = lab
        self.routes: dict[str, str] = {}
        self.ruleset = ""
        self.has_dns = False
        self.pending: queue.SimpleQueue[Snapshot] = queue.SimpleQueue()
        threading.Thread(target=self._work_forever, daemon=True).start()

    def follow(self, snapshot: Snapshot) -> None:
        router = self.lab.subnet.router
        routes, ruleset = routes_of(snapshot), ruleset_of(snapshot)
        changes = [f"route delete {each}" for each in self.routes.keys() - routes.keys()]
        changes += [
            f"route replace {route} via {hop}" if hop else f"route replace blackhole {route}"
            for route, hop in routes.items() - self.routes.items()
        ]
        if changes:
            router.ip(*changes)
        self.routes = routes
        if ruleset != self.ruleset:
            router.nft(ruleset)
        self.ruleset = ruleset
        self.pending.put(snapshot)

    def _work_forever(self) -> None:
        """Take the snapshots in order. One that fails is tried again until there is a newer one."""
        snapshot = self.pending.get()
        while True:
            try:
                self._build(snapshot)
            except (LabError, OSError):
                traceback.print_exc()
                time.sleep(1)
                if self.pending.empty():
                    continue
            snapshot = self.pending.get()

    def _build(self, snapshot: Snapshot) -> None:
        self.lab.follow_instances(snapshot)
        wants_dns = coredns.ADDON in snapshot.addons
        if wants_dns != self.has_dns:
            (coredns.install if wants_dns else coredns.remove)(self.lab.cluster)
            self.has_dns = wants_dns


class Change(StreamRequestHandler):
    server: Follower

    def handle(self) -> None:
        self.server.follow(Snapshot.from_json(self.rfile.readline()))
        self.wfile.write(b"\n")
