//! Compiles the cluster's NetworkPolicies into rules for each node, which may not list others' pods.

mod feed;
mod watch;

pub use self::feed::{PolicyFeed, Subscription};
pub use self::watch::follow_cluster;
