//! The `hub` commands that run on the hub's machine.

use hub::ReplicaRequest;
use model::paths;
use overlay::control;

use crate::cli::OutputFlags;
use crate::commands::hub::load;
use crate::failure::Failure;
use crate::output::{self, Report};

const ABSENT: &str =
    "Run this as root on the hub's machine, and check `systemctl status nodegraft-hub`.";

pub async fn run(source: &str) -> Result<(), Failure> {
    let config = load(source).await?;
    host::accounts::require_root("hub run")?;
    Ok(hub::run(source, config, crate::daemon::announce_ready).await?)
}

pub async fn check(source: &str, printing: &OutputFlags) -> Result<(), Failure> {
    super::debug::print(&hub::check(&load(source).await?).await?, printing.output_format)
}

pub async fn status(printing: &OutputFlags) -> Result<(), Failure> {
    let status: hub::ReplicaStatus =
        control::ask(paths::HUB_SOCKET, &ReplicaRequest::Status, ABSENT).await?;
    Ok(output::report(&status, printing.output_format)?)
}

pub async fn reload() -> Result<(), Failure> {
    Ok(control::ask(paths::HUB_SOCKET, &ReplicaRequest::Reload, ABSENT).await?)
}

impl Report for hub::ReplicaStatus {
    fn lines(&self) -> Vec<String> {
        let mut lines = vec![
            format!(
                "This is {} at {}{}.",
                self.name,
                self.address,
                if self.gateway { ", the gateway" } else { "" }
            ),
            format!("Connected ({}): {}", self.connected.len(), self.connected.join(", ")),
            super::overlay::dropped_line(&self.dropped),
        ];
        lines.extend(
            self.reload_failure.iter().map(|problem| format!("Error: {}", problem.one_line())),
        );
        lines
    }
}
