"""`python -m lab.servers NAME`: serve that lab, from inside its cloud namespace."""

import sys
import threading
from socketserver import BaseServer

from lab import addresses as at
from lab.kinds import open_lab
from lab.servers.approver import approve_forever
from lab.servers.dns import DnsServer
from lab.servers.http import HttpServer
from lab.servers.metadata import MetadataHandler
from lab.servers.web import WebHandler
from lab.vpc.follower import Follower
from lab.vpc.instance import VpcLab


def main() -> None:
    lab = open_lab(sys.argv[1])
    servers: list[BaseServer] = []
    if isinstance(lab, VpcLab):
        servers.append(Follower(lab))
    servers += (
        DnsServer(lab),
        HttpServer(lab, (at.WEB, 80), WebHandler),
        HttpServer(lab, (at.WEB, 443), WebHandler, lab.key_pair("internet")),
        HttpServer(lab, (at.UNTRUSTED, 443), WebHandler, lab.key_pair("untrusted")),
        HttpServer(lab, (at.METADATA, 80), MetadataHandler),
    )
    for server in servers:
        threading.Thread(target=server.serve_forever, daemon=True).start()
    approve_forever(lab)


if __name__ == "__main__":
    main()
