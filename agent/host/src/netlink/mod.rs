//! Links, addresses, routes, policy rules and sockets, read and changed over netlink.
//!
//! A listing is whole or it is an error. Calls block, since the kernel answers at once.

pub mod address;
pub mod link;
mod monitor;
pub mod route;
pub mod rule;
pub mod sockets;
mod transport;

pub use self::monitor::{Monitor, NetworkChange};
