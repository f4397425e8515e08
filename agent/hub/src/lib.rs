//! The hub, where the overlay's nodes meet. Replicas share nothing but records in the cluster.

mod api;
mod authority;
mod claims;
mod door;
mod enrol;
mod listener;
mod records;
mod run;
mod subnets;
mod switchboard;

pub use self::records::{Listed, Records};
pub use self::run::{Status, run};

/// The custom resources and the rights that a hub needs.
pub const MANIFEST: &str = include_str!("manifest.yaml");
