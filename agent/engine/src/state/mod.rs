//! What is saved on the machine, and the locks that guard it.

pub(crate) mod activation;
pub(crate) mod backups;
pub(crate) mod cluster_access;
mod cluster_api;
mod dir;
mod history;
mod ledger;
mod locks;
mod pause;
pub(crate) mod prune;
mod retirement;
pub mod saved_config;
mod taints;

pub use self::cluster_access::ClusterAccess;
pub use self::cluster_api::{API_TIMEOUT, ClusterApi, NodeSnapshot, try_get_node};
pub use self::dir::StateDir;
pub use self::ledger::{LedgerStore, not_joined};
pub use self::locks::{ConvergeLock, unfinished};
pub use self::pause::PAUSE;
pub use self::retirement::RemovedBy;
