//! The container runtime: where containerd comes from, and its configuration.

mod choice;
pub(crate) mod config_file;
pub mod fragments;
mod inherited;
pub mod registries;
mod sandbox;
mod schema;
pub(crate) mod syntax;
mod table;

pub use self::choice::*;
pub use self::inherited::Override;
pub use self::sandbox::{RuncOptions, SandboxSettings};
