//! Where the machine's SSH server listens, and who is connected to it.

use std::collections::BTreeSet;
use std::net::IpAddr;

use model::firewall::SshSession;
use model::{Result, paths};

use crate::netlink::sockets;
use crate::{interfaces, processes};

const CONFIG: &str = "/etc/ssh/sshd_config";
const SERVERS: [&str; 2] = ["sshd", "dropbear"];

fn configured_ports(config: &str) -> BTreeSet<u16> {
    let port = |line: &str| {
        let mut words = line.split([' ', '\t', '=']).filter(|word| !word.is_empty());
        words.next().filter(|key| key.eq_ignore_ascii_case("port"))?;
        words.next()?.parse().ok()
    };
    let stated = BTreeSet::from_iter(config.lines().filter_map(port));
    if stated.is_empty() { [22].into() } else { stated }
}

/// The configuration counts too, since the server may be stopped, or started by a socket unit.
pub fn ports() -> BTreeSet<u16> {
    let mut ports = BTreeSet::new();
    if let Ok(mut config) = std::fs::read_to_string(CONFIG) {
        for path in glob::glob(&format!("{CONFIG}.d/*.conf")).into_iter().flatten().flatten() {
            config += &format!("\n{}", std::fs::read_to_string(path).unwrap_or_default());
        }
        ports = configured_ports(&config);
    }
    let servers = processes::each("cmdline").filter(|(_, line)| {
        // A session's process has other listeners, for the ports that its user forwards.
        let binary = line.split(['\0', ' ']).next().unwrap_or_default().rsplit('/').next();
        line.contains("[listener]") || binary.is_some_and(|name| SERVERS.contains(&name))
    });
    let held = BTreeSet::from_iter(servers.flat_map(|(id, _)| processes::sockets_of(id)));
    for listener in sockets::listeners().unwrap_or_default() {
        if held.contains(&listener.inode) && !listener.address.is_loopback() {
            ports.insert(listener.port.first);
        }
    }
    ports
}

/// Those that have come to an address of our interfaces.
pub fn overlay_sessions() -> Result<Vec<SshSession>> {
    let ports = ports();
    let mut own = interfaces::networks()?;
    own.retain(|(name, _)| [paths::INTERFACE, paths::POD_BRIDGE].contains(&name.as_str()));
    let mut sessions = Vec::new();
    for (server, client) in sockets::tcp_connections()? {
        if let IpAddr::V4(client) = client
            && ports.contains(&server.port())
            && own.iter().any(|(_, cidr)| cidr.addr() == server.ip())
        {
            sessions.push(SshSession { client, port: server.port() });
        }
    }
    Ok(sessions)
}

#[cfg(test)]
mod tests {
    use super::configured_ports;

    #[test]
    fn port_22_counts_only_where_no_other_is_stated() {
        assert_eq!(configured_ports("#Port 23\nGatewayPorts 1\n"), [22].into());
        assert_eq!(configured_ports("  port 2222\r\nPort=2223\n"), [2222, 2223].into());
    }
}
