//! Keeps the cluster from evicting the pods of a site that is cut off, and evicts those of a machine
//! that is dead. Replicas need no leader: each wants the same of a pod, and writes conditionally.

mod access;
mod holder;
mod nodes;
mod pods;
mod sites;

pub use self::access::{Access, access};
pub(super) use self::holder::run;
