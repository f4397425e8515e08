//! `upgrade`, `reboot` and a NodeGroup's changes: everything that can be checked and fetched comes
//! before the first change.

mod closing;
mod command;
mod options;
mod phases;
mod prepare;

pub(super) use self::closing::{current_state, failure_event};
pub use self::command::{preview, upgrade};
pub use self::options::{Planned, Setback, TurnOptions, UpgradeOptions, UpgradeSteps, Upgraded};
pub(super) use self::phases::{finish, take_up};
pub(super) use self::prepare::{Begun, begin};
