//! Links, addresses, routes, policy rules, sockets and netfilter, read and changed over netlink.
//!
//! A listing is whole or it is an error. Calls block, since the kernel answers at once.

pub mod address;
pub mod conntrack;
pub mod link;
mod monitor;
pub mod nflog;
pub mod nftables;
pub mod route;
pub mod rule;
pub mod sockets;
mod subscription;
mod transport;

pub use self::monitor::{Monitor, NetworkChange};
