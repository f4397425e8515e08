//! `upgrade` and `reboot` with `--selector` or `--node`: asks each node's daemon through its Node, a few
//! at a time. [`model::rollout`] has the protocol.

mod cancel;
mod follow;
mod interrupts;
mod release_0_1;
mod report;
mod run;
mod selection;

pub use self::cancel::cancel;
pub use self::interrupts::Interrupts;
pub use self::report::{NodeUpgrade, UpgradeReport, UpgradeResult};
pub use self::run::{RolloutOptions, run};
pub use self::selection::Selection;
