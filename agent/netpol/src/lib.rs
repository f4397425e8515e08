//! NetworkPolicy, as pure functions.
//!
//! On the hub, the [`compiler`] turns the cluster's pods, namespaces and policies into [`rules`] for
//! each node. On the node, [`nftables`] turns those into a script for `nft`. On a workstation,
//! [`explain`] judges one connection.

pub mod compiler;
pub mod explain;
mod name;
pub mod nftables;
pub mod pod;
pub mod policy;
pub mod rules;
pub mod selector;

pub use self::name::{Name, in_namespace};
