//! The hub, where the overlay's nodes meet. Replicas share nothing but records in the cluster.

mod account;
mod api;
mod audience;
mod authority;
mod ca_secret;
mod check;
mod claims;
mod door;
mod election;
mod enrol;
mod gateway;
mod keeper;
mod listener;
mod passage;
mod pools;
mod records;
mod restore;
mod restore_plan;
mod revoked;
mod rights;
mod routes;
mod run;
mod storage;
mod subnets;
mod switchboard;
mod tidy;

pub use self::check::check;
pub use self::run::{Status, run};

/// The custom resources and the rights that a hub needs.
pub const MANIFEST: &str = include_str!("manifest.yaml");
