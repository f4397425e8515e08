//! The hub, where the overlay's nodes meet. Replicas share nothing but records in the cluster.
//!
//! [`control`] decides who is in the overlay, [`relay`] serves the nodes' connections, and
//! [`gateway`] keeps the VPC's routes at one replica. Each uses only those before it, and none of
//! them needs the TUN device. [`run`] joins them with it.

pub mod backoff;
pub mod check;
pub mod config_file;
pub mod control;
pub mod gateway;
pub mod key_file;
pub mod live_config;
pub mod relay;
mod replica;
mod status;
mod tunnel;

pub use self::check::check;
pub use self::replica::run;
pub use self::status::{ReplicaRequest, ReplicaStatus, add_group_metrics};
