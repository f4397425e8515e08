//! Decides who is in the overlay and at which addresses. All of its state is in the cluster, with a
//! backup on disk.

pub mod backup;
pub mod ca;
pub mod ca_secret;
mod controller;
pub mod csr;
mod denial;
mod gc;
pub mod holding;
pub mod ipam;
mod mirror;
mod peer_cache;
pub mod policy;
mod pool_labels;
pub mod pools;
mod probe_history;
pub mod rbac;
pub mod records;
mod reloadable;
mod revoked_nodes;
pub mod services;
mod state_dir;

pub use self::controller::Controller;
pub use self::peer_cache::{PeerCache, PeerConnections};
pub use self::probe_history::ProbeHistory;
pub use self::state_dir::{STATE_DIR, StateDir};
