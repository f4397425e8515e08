//! Serves the nodes' connections: it authenticates them, sends them the map, and relays their
//! packets.

pub mod broadcast;
mod connection;
pub mod limits;
mod listener;
mod policy_stream;
mod registry;
mod service_stream;
mod sni_passthrough;
pub mod stun;

pub use self::connection::{LocalTunnel, NodeService, PacketSink};
pub use self::listener::{Listener, bind};
pub use self::registry::PeerRegistry;
pub use self::sni_passthrough::SniPassthrough;
