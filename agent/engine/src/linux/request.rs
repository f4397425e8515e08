//! The service in which a NodeGroup's agent is installed.

use std::path::Path;

use host::units::{self, Unit};
use model::{Result, paths};

use super::platform::Linux;
use crate::ops::request::RequestSteps;

const UNIT: &str = "nodegraft-agent-upgrade.service";

impl RequestSteps for Linux {
    async fn start_agent_upgrade(&self) -> Result<()> {
        let description = "Upgrades nodegraft for its NodeGroup";
        units::start_transient(UNIT, description, &[paths::AGENT, "upgrade-agent-for-group"]).await
    }

    async fn agent_upgrade_is_running(&self) -> Result<bool> {
        let unit = Unit::look_up(UNIT).await?;
        Ok(unit.is_running() || unit.is_starting() || Path::new(paths::PREVIOUS_AGENT).exists())
    }
}
