//! The data plane. Each worker thread has one TUN queue and one UDP socket, and the kernel spreads
//! flows and peers over them. Packets relayed over TCP and timers come in from the caller's thread.
//!
//! The packet path reads the table of peers without a lock. A peer's mutex is held to choose its
//! path, encrypt and decrypt, and never during a read or a send. One thread at a time sends to a
//! peer, from that peer's queue, so its packets leave in the order of their counters.

mod burst;
mod context;
mod egress;
mod forwarder;
mod gso;
mod handle;
mod inbound;
pub mod io;
mod linux;
mod merge;
mod offload;
mod outbound;
mod peer;
mod send_queue;
mod split;
mod table;
mod udp_relay;
mod udp_socket;
mod wireguard;

pub use self::context::Stun;
pub use self::egress::Relay;
pub use self::forwarder::{Admission, Forwarder};
pub use self::handle::{Inbound, Plane, Worker};
pub use self::linux::{adopt_socket, follow_local_networks, start};
pub use self::merge::Merger;
pub use self::peer::PathStatus;
pub use self::split::split;
pub use self::table::PeerConfig;
pub use self::udp_relay::UdpRelay;
pub use self::udp_socket::bind;
