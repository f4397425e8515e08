//! The overlay's wire formats and decisions. Time and randomness are arguments, and there are no
//! sockets, so all of it can be simulated.

pub mod birthday;
pub mod features;
pub mod flow_queue;
pub mod follower;
pub mod frame;
mod handover;
pub mod map;
pub mod nat;
pub mod packet;
pub mod path;
pub mod presence;
pub mod probe;
pub mod publisher;
pub mod relay;
pub mod roster;
mod route;
pub mod stun;

/// The largest packet inside the tunnel. It fills a 1,500-byte link over IPv6.
pub const MTU: u16 = 1420;
/// What WireGuard adds to a packet.
pub const OVERHEAD: usize = 32;
