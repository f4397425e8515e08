//! The machine's TCP and UDP sockets, from the kernel's `sock_diag`.

use std::io;
use std::net::IpAddr;

use model::Result;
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

/// The far ends of TCP connections that are open or have just closed.
pub fn tcp_peers() -> Result<Vec<IpAddr>> {
    let sockets = list(IPPROTO_TCP, StateFlags::ESTABLISHED | StateFlags::TIME_WAIT).map_err(|error| {
        transport::failure("cannot list this machine's TCP connections".into(), &error)
            .fixed_by("Check that `modprobe tcp_diag` works, and that AF_NETLINK sockets are allowed.")
    })?;
    Ok(sockets.iter().map(|socket| socket.socket_id.destination_address.to_canonical()).collect())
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
