"""A site whose only way out is a real Squid, which wants a password and opens most TLS."""

from dataclasses import dataclass
from urllib.parse import quote

from lab import addresses as at
from lab.machine import Machine, install
from lab.pki import KeyPair

PORT = 3128
USERNAME, PASSWORD = "node", "p@ss$word/#1"
CA_FILE = "/etc/corp/ca.pem"
# The API server and the hubs are checked against CAs of their own.
SQUID = f"""
http_port {PORT} ssl-bump tls-cert=/etc/squid/ca.pem generate-host-certificates=on
sslcrtd_program /usr/lib/squid/security_file_certgen -s /var/lib/squid-certificates -M 4MB
sslcrtd_children 1
auth_param basic program /usr/lib/squid/basic_ncsa_auth /etc/squid/users
acl known proxy_auth REQUIRED
acl pinned dstdomain {at.API_HOST} {" ".join(at.HUB_HOSTS)}
acl forbidden dstdomain {at.DOCKER_HOST}
ssl_bump none pinned
ssl_bump server-first all
http_access deny forbidden
http_access allow known
cache deny all
access_log stdio:/var/log/squid/access.log
shutdown_lifetime 0 seconds
"""
START = f"""
/usr/lib/squid/security_file_certgen -c -s /var/lib/squid-certificates -M 4MB
chown -R proxy /var/lib/squid-certificates
echo "{USERNAME}:$(openssl passwd -apr1 '{PASSWORD}')" > /etc/squid/users
systemctl restart squid
"""


@dataclass(frozen=True)
class Squid:
    machine: Machine

    @property
    def ca(self) -> KeyPair:
        return KeyPair(self.machine.directory / "inspector")

    @property
    def address(self) -> str:
        return f"{self.machine.address}:{PORT}"

    @property
    def url(self) -> str:
        return f"http://{USERNAME}:{quote(PASSWORD, safe='')}@{self.address}"

    def set_up(self) -> None:
        self.machine.sh("systemctl mask squid")
        install(self.machine, "squid-openssl")
        self.ca.create("CN=Inspector")
        self.machine.write(
            "/etc/squid/ca.pem", self.ca.certificate.read_text() + self.ca.key.read_text()
        )
        self.machine.write("/etc/squid/squid.conf", SQUID)
        self.machine.sh(f"systemctl unmask squid; {START}")

    def enclose(self, machine: Machine) -> None:
        """Leaves it no DNS and no route but to the proxy, and gives it the proxy's CA."""
        machine.write(CA_FILE, self.ca.certificate.read_text())
        table = f"closed_{machine.name.replace('-', '_')}"
        machine.link.site.router.nft(
            f"table ip {table} {{ chain out {{ type filter hook forward priority -10;"
            f" ip saddr {machine.address} ip daddr != {self.machine.address} reject; }}; }}\n"
        )

    def visited(self, machine: Machine) -> str:
        """The URLs that it has served the machine."""
        lines = (
            each.split() for each in self.machine.read("/var/log/squid/access.log").splitlines()
        )
        return "\n".join(
            each[6] for each in lines if each[2] == machine.address and "DENIED" not in each[3]
        )
