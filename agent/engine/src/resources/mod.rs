//! How each kind of resource is observed, checked, applied and reverted on Linux. A kind has one file,
//! and [`dispatch`] leads to it. What is special about a component comes as data on its resources,
//! or from its rules in [`model::components`].

mod account;
mod archive;
mod backend;
mod chains;
mod context;
mod directory;
pub(crate) mod dispatch;
mod file;
mod firewall;
mod image;
mod kernel;
mod label;
pub(crate) mod package;
mod package_set;
mod packaged_binary;
pub(crate) mod placement;
mod reload;
pub(crate) mod signing_key;
mod swap;
mod tunnel;
pub(crate) mod unit;

pub use self::backend::{Backend, OBSERVATION_TIMEOUT, Observations, Refusals};
pub use self::context::{HostContext, HostOptions};
