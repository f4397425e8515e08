//! `status`, `repair` and the daemon's reconciles: finish what was cut off, then repair the node.

mod accounting;
mod edit;
mod repair_loop;
mod resume;
mod run;
mod steps;

pub use self::run::run;
pub use self::steps::{Caller, Metrics, RepairReport, RepairSteps};
