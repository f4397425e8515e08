//! What nodegraft decides, free of effects: configuration and facts become resources, and
//! resources, observations and the ledger become a plan.

pub mod checks;
pub mod cluster;
pub mod config;
mod digest;
pub mod facts;
pub mod fstab;
pub mod ledger;
pub mod os;
pub mod partition;
pub mod paths;
pub mod plan;
mod problem;
pub mod profile;
pub mod recipes;
pub mod release;
mod render;
pub mod resource;
pub mod runtime;
mod secret;
mod version;

pub use digest::{Digest, Hasher};
pub use problem::{Problem, Result};
pub use secret::Secret;
pub use version::{Minor, Version, VersionRequest};
