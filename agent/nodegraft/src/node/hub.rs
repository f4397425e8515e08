//! The `hub` commands that run on the hub's machine.

use model::paths;
use overlay::control::{self, Request};

use crate::cli::OutputFlags;
use crate::commands::hub::load;
use crate::failure::Failure;
use crate::output::{self, Report};

pub async fn run(source: &str) -> Result<(), Failure> {
    let config = load(source).await?;
    host::accounts::require_root("hub run")?;
    Ok(hub::run(config, crate::daemon::announce_ready).await?)
}

pub async fn check(source: &str, printing: &OutputFlags) -> Result<(), Failure> {
    super::debug::print(&hub::check(&load(source).await?).await?, printing.output_format)
}

pub async fn status(printing: &OutputFlags) -> Result<(), Failure> {
    let absent =
        "Run this as root on the hub's machine, and check `systemctl status nodegraft-hub`.";
    let status: hub::ReplicaStatus =
        control::ask(paths::HUB_SOCKET, &Request::Status, absent).await?;
    Ok(output::report(&status, printing.output_format)?)
}

impl Report for hub::ReplicaStatus {
    fn lines(&self) -> Vec<String> {
        vec![
            format!(
                "This is {} at {}{}.",
                self.name,
                self.address,
                if self.gateway { ", the gateway" } else { "" }
            ),
            format!("Connected ({}): {}", self.connected.len(), self.connected.join(", ")),
            super::overlay::dropped_line(&self.dropped),
        ]
    }
}
