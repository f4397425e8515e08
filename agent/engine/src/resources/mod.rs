//! How each kind of resource is observed, applied and reverted on Linux.

mod apply;
mod backend;
mod context;
mod file;
mod label;
mod linux_backend;
mod nouveau;
pub(crate) mod observe;
mod package_set;
mod packaged;
pub(crate) mod probe;
pub(crate) mod revert;
pub(crate) mod signing_key;

pub use self::backend::{Backend, Observations, Refusals};
pub use self::context::{HostContext, HostOptions};
