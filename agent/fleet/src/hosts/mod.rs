//! `add`, `remove --host` and `upgrade --host`: a node's own commands, run over SSH.

mod add;
mod agent;
mod arguments;
mod checks;
mod credentials;
mod join_plan;
mod membership;
mod node_deletion;
mod remove;
mod report;
mod runner;
mod upgrade;

pub use self::add::{AddOptions, add};
pub use self::agent::{AgentOptions, upgrade_agent};
pub use self::arguments::MirrorFlags;
pub use self::remove::{RemoveOptions, remove};
pub use self::report::{HostReport, HostResult, HostsReport};
pub use self::upgrade::{UpgradeOptions, upgrade};
