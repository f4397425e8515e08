//! `setup --cluster`: prepares an EKS cluster for nodes, with one CloudFormation stack.
//!
//! `survey` reads, `plan` decides, `template` and `summary` put the plan into words, and `prepare`
//! carries it out.

mod bucket;
mod deploy;
mod flags;
mod hub_user_data;
mod hubs;
mod machines;
mod networks;
mod outside;
mod permissions;
mod placement;
mod plan;
mod prepare;
mod prepared;
mod progress;
pub mod ranges;
mod remove;
mod routes;
mod rules;
mod run;
mod settings;
mod stack;
mod stack_operation;
mod summary;
mod survey;
mod template;

pub use self::flags::SetupFlags;
pub use self::prepare::{PrepareOptions, prepare};
pub use self::prepared::{Prepared, StoredUrl};
pub use self::remove::remove;
pub use self::run::Run;

#[cfg(test)]
mod tests;
