//! The ways to a peer.

use std::net::SocketAddr;
use std::time::Duration;

/// A time, as the distance from any fixed moment.
pub type Time = Duration;

/// What carries a packet to the peer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Transport {
    /// The connection to a hub.
    Relay,
    UdpRelay,
    Direct(SocketAddr),
    /// A copy goes there and one by [`Self::Relay`], while the direct path is stale.
    Both(SocketAddr),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Endpoint {
    pub address: SocketAddr,
    /// It is on one of this machine's own networks.
    pub lan: bool,
}

/// The way that a probe takes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Route {
    /// A call, over the connection to a hub.
    Relay,
    UdpRelay,
    Direct(Endpoint),
}

impl Route {
    pub fn transport(self) -> Transport {
        match self {
            Self::Relay => Transport::Relay,
            Self::UdpRelay => Transport::UdpRelay,
            Self::Direct(endpoint) => Transport::Direct(endpoint.address),
        }
    }
}
