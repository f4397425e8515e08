//! The machine's TCP and UDP sockets, from the kernel's `sock_diag`.

use std::io;
use std::net::{IpAddr, SocketAddr};

use model::Result;
use model::firewall::allow::PortRange;
use netlink_packet_sock_diag::SockDiagMessage;
use netlink_packet_sock_diag::constants::{AF_INET, AF_INET6, IPPROTO_TCP, IPPROTO_UDP};
use netlink_packet_sock_diag::inet::{
    ExtensionFlags, InetRequest, InetResponseHeader, SocketId, StateFlags,
};
use rtnetlink::sys::protocols::NETLINK_SOCK_DIAG;

use super::transport;

fn list(protocol: u8, states: StateFlags) -> io::Result<Vec<InetResponseHeader>> {
    let mut sockets = Vec::new();
    for (family, socket_id) in [(AF_INET, SocketId::new_v4()), (AF_INET6, SocketId::new_v6())] {
        let extensions = ExtensionFlags::empty();
        let request =
            InetRequest { family, protocol, extensions, states: states.clone(), socket_id };
        for body in transport::dump(NETLINK_SOCK_DIAG, SockDiagMessage::InetRequest(request))? {
            sockets.push(body.decode()?);
        }
    }
    Ok(sockets)
}

pub struct Listener {
    pub address: IpAddr,
    pub port: PortRange,
    pub inode: u32,
}

/// The TCP sockets that listen, and the UDP sockets that are not connected.
pub fn listeners() -> Result<Vec<Listener>> {
    let of = |protocol, state, port: fn(u16) -> PortRange| -> Result<Vec<Listener>> {
        let sockets = list(protocol, state).map_err(|error| {
            transport::failure("cannot list this machine's listening sockets".into(), &error)
        })?;
        let listener = |socket: &InetResponseHeader| Listener {
            address: socket.socket_id.source_address.to_canonical(),
            port: port(socket.socket_id.source_port),
            inode: socket.inode,
        };
        Ok(sockets.iter().map(listener).collect())
    };
    let mut all = of(IPPROTO_TCP, StateFlags::LISTEN, PortRange::tcp)?;
    all.extend(of(IPPROTO_UDP, StateFlags::CLOSE, PortRange::udp)?);
    Ok(all)
}

/// The near end and the far address of each open one.
pub fn tcp_connections() -> Result<Vec<(SocketAddr, IpAddr)>> {
    let sockets = list(IPPROTO_TCP, StateFlags::ESTABLISHED).map_err(|error| {
        transport::failure("cannot list this machine's TCP connections".into(), &error)
    })?;
    let ends = |InetResponseHeader { socket_id: id, .. }: &InetResponseHeader| {
        (
            SocketAddr::new(id.source_address.to_canonical(), id.source_port),
            id.destination_address.to_canonical(),
        )
    };
    Ok(sockets.iter().map(ends).collect())
}

/// The far ends of TCP connections that are open or have just closed.
pub fn tcp_peers() -> Result<Vec<IpAddr>> {
    let peers = match list(IPPROTO_TCP, StateFlags::ESTABLISHED | StateFlags::TIME_WAIT) {
        Ok(sockets) => {
            Ok(sockets.iter().map(|socket| socket.socket_id.destination_address).collect())
        }
        // A hardened kernel may be unable to load `tcp_diag`.
        Err(error) if error.kind() == io::ErrorKind::NotFound => tcp_peers_in_proc(),
        Err(error) => Err(error),
    };
    let peers = peers.map_err(|error| {
        transport::failure("cannot list this machine's TCP connections".into(), &error)
    })?;
    Ok(peers.iter().map(IpAddr::to_canonical).collect())
}

fn tcp_peers_in_proc() -> io::Result<Vec<IpAddr>> {
    let mut table = std::fs::read_to_string("/proc/net/tcp")?;
    // It is missing where IPv6 is off.
    table += &std::fs::read_to_string("/proc/net/tcp6").unwrap_or_default();
    Ok(table.lines().filter_map(ipv4_peer).collect())
}

/// The states `01` and `06` are established and time-wait.
fn ipv4_peer(row: &str) -> Option<IpAddr> {
    let [_, _, remote, "01" | "06", ..] = row.split_whitespace().collect::<Vec<_>>()[..] else {
        return None;
    };
    let (address, _port) = remote.split_once(':')?;
    let address = address.strip_prefix("0000000000000000FFFF0000").unwrap_or(address);
    if address.len() != 8 {
        return None;
    }
    Some(u32::from_str_radix(address, 16).ok()?.to_ne_bytes().into())
}

/// The inodes of the sockets that are bound to a UDP port. It is `None` where the kernel cannot
/// tell, because it was built without the optional `udp_diag`.
pub fn udp_inodes(port: u16) -> Result<Option<Vec<u32>>> {
    match list(IPPROTO_UDP, StateFlags::all()) {
        Ok(sockets) => {
            let bound = sockets.iter().filter(|socket| socket.socket_id.source_port == port);
            Ok(Some(bound.map(|socket| socket.inode).collect()))
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => {
            Err(transport::failure("cannot list this machine's UDP sockets".into(), &error))
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_connection_is_found_without_the_kernels_module_too() {
        let listener = TcpListener::bind("127.0.3.7:0").unwrap();
        let _connection = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        assert!(tcp_peers_in_proc().unwrap().contains(&IpAddr::from([127, 0, 3, 7])));
    }
}
