//! The verbs. Each reaches the machine only through [`Platform`] and the steps that it declares, so
//! the tests run the same code on a machine in memory.

mod cordon;
mod drain;
mod edits;
pub mod install;
pub mod join;
mod platform;
pub mod repair;
pub mod request;
mod requester;
pub mod self_test_gate;
pub mod self_update;
mod switch;
pub mod uninstall;
pub mod upgrade;

pub use self::platform::{Node, Platform};
