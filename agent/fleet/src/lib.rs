//! What a workstation does: it joins, upgrades and removes other machines, and prepares user data,
//! bundles and mirrors for them. Nothing here needs Linux.

pub mod access;
pub mod binaries;
pub mod bundle;
pub mod cloud_init;
pub mod frontend;
pub mod hosts;
pub mod hub_host;
mod hub_unit;
pub mod hubs;
pub mod issued_user_data;
pub mod issuer;
mod node_facts;
pub mod nodes;
pub mod peers;
pub mod policy;
pub mod retire;
pub mod rollout;
pub mod setup;
pub mod ssh;
pub mod sync_artifacts;
mod terminal;
