//! Notices when the way to a hub leads through another uplink.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use tokio::sync::watch;

/// The source address that a new connection would get. Nothing is sent.
pub fn source_for(destination: SocketAddr) -> Option<IpAddr> {
    let any: IpAddr = if destination.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect(destination).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

/// An open connection keeps its source address, which the new uplink would not carry, so it would
/// stand still until it times out. With no route at all, the old one may yet return.
pub async fn until_moved(destination: Option<SocketAddr>, mut changes: watch::Receiver<()>) {
    let source = || destination.and_then(source_for);
    let first = source();
    while changes.changed().await.is_ok() {
        if source().is_some_and(|now| Some(now) != first) {
            return;
        }
    }
    std::future::pending().await
}
