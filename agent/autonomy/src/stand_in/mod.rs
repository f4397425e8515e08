//! The API server's stand-in, which only kubelet can use, and which changes nothing.

mod api;
mod devices;
mod late_pods;
mod server;
mod tokens;

pub use self::api::{Reply, SavedApi};
pub(crate) use self::server::Server;
