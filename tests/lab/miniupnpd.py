"""A site's router that maps ports on request, with Debian's miniupnpd."""

import re
from dataclasses import dataclass
from ipaddress import IPv4Address
from typing import Literal

from lab import addresses as at
from lab import routers
from lab.host import CACHE, LabError, write
from lab.network import Site
from lab.process import Daemon

Protocol = Literal["PCP", "NAT-PMP", "UPnP"]

BINARY = CACHE / "env/miniupnpd/usr/sbin/miniupnpd"
# It refuses every reserved address, such as those of the lab's WAN. No packet leaves the lab.
ORDINARY = IPv4Address("11.0.0.0")

RULES = """
table inet miniupnpd
delete table inet miniupnpd
table inet miniupnpd {{
    chain admitted {{}}
    chain mappings {{}}
    chain sources {{}}
    chain prerouting {{ type nat hook prerouting priority dstnat; jump mappings; }}
    chain input {{ type filter hook input priority filter; {refusal} }}
}}
"""
# It answers both on one port, and PCP starts with the version 2.
NO_PCP = "udp dport 5351 @th,64,8 2 drop;"


@dataclass(frozen=True)
class MappingRouter:
    site: Site

    @property
    def daemon(self) -> Daemon:
        return Daemon(self.site.directory / "miniupnpd.pid")

    def give_ordinary_address(self) -> None:
        """Call it before any machine of the site joins."""
        site, address = self.site, str(ORDINARY + self.site.index + 1)
        site.cloud.ip(f"route replace {address} dev wan")
        site.router.ip(
            f"address delete {site.public_address}/{at.WAN.prefixlen} dev wan",
            f"address add {address}/32 dev wan",
            f"route replace default via {at.WAN_GATEWAY} dev wan onlink",
        )
        write(site.directory / "public-address", address)

    def start(self, protocol: Protocol, *settings: str) -> None:
        """As at the router's boot: it has no mapping, and knows no connection."""
        if not BINARY.exists():
            raise LabError("port mapping needs miniupnpd: run `tests/bin/setup --full`")
        self.daemon.kill()
        site = self.site
        site.router.nft(RULES.format(refusal=NO_PCP if protocol == "NAT-PMP" else ""))
        routers.forget_connections(site)
        lines = (
            "ext_ifname=wan",
            "listening_ip=lan",
            f"enable_upnp={'yes' if protocol == 'UPnP' else 'no'}",
            f"enable_natpmp={'no' if protocol == 'UPnP' else 'yes'}",
            "secure_mode=yes",
            "upnp_table_name=miniupnpd",
            "upnp_nat_table_name=miniupnpd",
            "upnp_forward_chain=admitted",
            "upnp_nat_chain=mappings",
            "upnp_nat_postrouting_chain=sources",
            "uuid=6e6f6465-6772-6166-7400-000000000000",
            *settings,
            f"allow 1024-65535 {site.lan} 1024-65535",
        )
        config = site.directory / "miniupnpd.conf"
        write(config, "\n".join(lines) + "\n")
        pid_file = site.directory / "miniupnpd.own-pid"
        pid_file.unlink(missing_ok=True)
        self.daemon.start(*site.router.command(BINARY, "-d", "-f", config, "-P", pid_file))
        port = ":1900" if protocol == "UPnP" else ":5351"
        self.daemon.wait_until("miniupnpd", lambda: port in site.router.run("ss", "-Hlun"))

    def mappings(self) -> dict[int, str]:
        """Each public port, with the `address:port` that it leads to."""
        rules = self.site.router.run("nft", "list", "chain", "inet", "miniupnpd", "mappings")
        found = re.findall(r"dport (\d+) .*dnat ip to (\S+)", rules)
        return {int(port): target for port, target in found}
