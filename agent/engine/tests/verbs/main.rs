//! The verbs, run whole on a machine and a cluster in memory, with paused time.
#![allow(clippy::unwrap_used)]

extern crate model as nodegraft_model;

mod crashes;
mod drain;
mod fake;
mod groups;
mod install;
mod join;
mod reboot;
mod repair;
mod repair_edits;
mod requests;
#[path = "../../../model/tests/support/mod.rs"]
mod samples;
mod self_update;
mod uninstall;
mod upgrade;
