//! The kernel's notifications of changes to links, addresses and default routes.

use std::io;
use std::time::Duration;

use model::{Problem, Result};
use nix::errno::Errno;
use nix::libc::{RTM_DELROUTE, RTM_NEWROUTE};
use rtnetlink::MulticastGroup;
use rtnetlink::packet_core::NetlinkPayload;
use rtnetlink::packet_route::route::RouteHeader;
use rtnetlink::sys::protocols::NETLINK_ROUTE;
use rtnetlink::sys::{AsyncSocket, AsyncSocketExt, TokioSocket};
use tokio::time::{Instant, timeout_at};

use super::transport;

const GROUPS: [MulticastGroup; 5] = [
    MulticastGroup::Link,
    MulticastGroup::Ipv4Ifaddr,
    MulticastGroup::Ipv6Ifaddr,
    MulticastGroup::Ipv4Route,
    MulticastGroup::Ipv6Route,
];
/// Notifications come in bursts, as when DHCP sets an address and then its routes.
const BURST: Duration = Duration::from_millis(100);

/// It needs no privilege.
pub struct Monitor(TokioSocket);

/// What may have changed. The caller lists again what it needs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct NetworkChange {
    /// A link or an address.
    pub interfaces: bool,
    pub default_route: bool,
}

fn failure(error: io::Error) -> Problem {
    transport::failure("cannot watch this machine's addresses and routes".into(), &error)
}

impl Monitor {
    /// Call it before the first listing, so that no change falls between the two.
    pub fn subscribe() -> Result<Self> {
        let mut socket = TokioSocket::new(NETLINK_ROUTE).map_err(failure)?;
        socket.socket_mut().bind_auto().map_err(failure)?;
        for group in GROUPS {
            socket.socket_ref().add_membership(group as u32).map_err(failure)?;
        }
        Ok(Self(socket))
    }

    /// Waits for a change, and gives it together with those that follow at once.
    pub async fn changed(&mut self) -> Result<NetworkChange> {
        let mut change = NetworkChange::default();
        while change == NetworkChange::default() {
            self.receive(&mut change).await.map_err(failure)?;
        }
        let end = Instant::now() + BURST;
        while Instant::now() < end
            && let Ok(received) = timeout_at(end, self.receive(&mut change)).await
        {
            received.map_err(failure)?;
        }
        Ok(change)
    }

    async fn receive(&self, change: &mut NetworkChange) -> io::Result<()> {
        let datagram = match self.0.recv_from_full().await {
            Ok((datagram, _)) => datagram,
            // Notifications were lost.
            Err(error) if error.raw_os_error() == Some(Errno::ENOBUFS as i32) => {
                *change = NetworkChange { interfaces: true, default_route: true };
                return Ok(());
            }
            Err(error) => return Err(error),
        };
        for message in transport::split(&datagram)? {
            let NetlinkPayload::InnerMessage(body) = message.payload else { continue };
            if matches!(message.header.message_type, RTM_NEWROUTE | RTM_DELROUTE) {
                let route = RouteHeader::parse(&body.0).map_err(transport::invalid)?;
                change.default_route |= route.destination_prefix_length == 0;
            } else {
                change.interfaces = true;
            }
        }
        Ok(())
    }
}
