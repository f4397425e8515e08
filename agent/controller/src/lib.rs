//! The NodeGroup controller. It decides whose turn it is, and each node makes the change itself.
//!
//! [`plan`] is pure: from the groups, the Nodes and the time it gives a group's next status and the
//! notices to set or remove. [`GroupController`] feeds it from the API server while it holds a Lease.
//! All state is in the cluster, so any replica can go on where another has stopped.

mod budget;
pub mod node;
pub mod plan;
mod run;
mod schedule;

pub use self::run::GroupController;
