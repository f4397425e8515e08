//! `upgrade`: everything that can be checked and fetched comes before the first change.

mod command;
mod options;
mod phases;
mod prepare;
mod request;

pub use self::command::{preview, upgrade};
pub use self::options::{Planned, Setback, UpgradeOptions, UpgradeSteps, Upgraded};
pub(super) use self::phases::finish;
pub(super) use self::request::answer_request;
