//! The findings that the daemon has last published, for other processes to read.

use std::path::Path;

use artifacts::store;
use host::units::Unit;
use model::health::{Findings, Health};
use model::{Result, paths};
use serde::{Deserialize, Serialize};

pub const PATH: &str = "/run/nodegraft/health.json";
const FORMAT: u32 = 1;

/// The release before this one reads it during `upgrade --agent`, so it may only gain fields.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct DaemonReport {
    /// systemd's ID for the run of the unit that wrote it.
    pub invocation: String,
    pub repairs_drift: bool,
    pub findings: Findings,
}

impl DaemonReport {
    pub fn new(invocation: String, health: &Health) -> Self {
        Self { invocation, repairs_drift: health.repairs_drift(), findings: health.findings() }
    }

    /// Writes nothing if the file is up to date.
    pub fn save(&self) -> Result<()> {
        if load().as_ref() == Some(self) {
            return Ok(());
        }
        store::overwrite(Path::new(PATH), FORMAT, self)
    }

    /// `None` unless the daemon is running, and has published findings since it started.
    pub async fn of_running_daemon() -> Option<Self> {
        let unit = Unit::look_up(paths::AGENT_UNIT).await.ok()?;
        load().filter(|report| unit.is_running() && report.invocation == unit.invocation())
    }
}

fn load() -> Option<DaemonReport> {
    store::load(Path::new(PATH), FORMAT).ok()?
}

#[cfg(test)]
mod tests {
    #[test]
    fn what_another_release_has_written_is_read_whole() {
        test_support::formats::assert_kept::<super::DaemonReport>("2/run-health.json");
    }
}
