"""Two teams' pods on two nodes behind NAT, which the scenarios of one file share."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from support.overlay_cluster import OverlayCluster, OverlayNode
from support.policies import Flow, Namespace, Pod, flow, labelled, namespace, wait_until_only

HOST_PORT = 7200
DB_PORTS = [
    {"name": "sql", "containerPort": 5432},
    {"name": "web", "containerPort": 80, "hostPort": HOST_PORT},
]


@dataclass(frozen=True)
class Shop:
    near: OverlayNode
    far: OverlayNode
    own: Namespace
    guests: Namespace
    db: Pod
    """In `own`, on `near`."""
    web: Pod
    """In `own`, on `far`."""
    neighbour: Pod
    """In `guests`, on `near`. Its label `app` is `web` too, as is the stranger's."""
    stranger: Pod
    """In `guests`, on `far`."""

    def only_web_to_db(self) -> AbstractContextManager[str]:
        return self.own.policy("db", "db", ingress=[{"from": [{"podSelector": labelled("web")}]}])

    @property
    def allowed(self) -> list[Flow]:
        """Under `only_web_to_db`."""
        return [flow(self.web, self.db), flow(self.stranger, self.neighbour)]

    @property
    def denied(self) -> list[Flow]:
        return [flow(self.neighbour, self.db), flow(self.stranger, self.db)]


@contextmanager
def open_shop(mesh: OverlayCluster) -> Iterator[Shop]:
    near, far = mesh("easy", "easy/2")
    with namespace(mesh.lab, "shop") as own, namespace(mesh.lab, "guests") as guests:
        own.schedule("db", near, ports=DB_PORTS)
        own.schedule("web", far, ports=[{"name": "sql", "containerPort": 5433}])
        guests.schedule("neighbour", near, app="web")
        guests.schedule("stranger", far, app="web")
        shop = Shop(
            near,
            far,
            own,
            guests,
            db=own.running("db", near),
            web=own.running("web", far),
            neighbour=guests.running("neighbour", near),
            stranger=guests.running("stranger", far),
        )
        wait_until_only([*shop.allowed, *shop.denied], [])
        yield shop
