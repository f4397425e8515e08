use fleet::peers::{self, PeerList};
use model::config::{self, HubConfig};
use model::paths;
use overlay::control::{self, Request};

use crate::cli::HubCommand;
use crate::failure::Failure;
use crate::output::{self, Report, or_dash, row};

pub async fn run(source: &str, command: HubCommand) -> Result<(), Failure> {
    Ok(match command {
        HubCommand::Manifest => output::line(hub::MANIFEST.trim_end()),
        HubCommand::Run => {
            let config = load(source).await?;
            host::accounts::require_root("hub run")?;
            hub::run(config, crate::daemon::announce_ready).await
        }
        HubCommand::Check(printing) => {
            return super::debug::print(
                &hub::check(&load(source).await?).await?,
                printing.output_format,
            );
        }
        HubCommand::Status(printing) => {
            let absent = "Run this as root on the hub's machine, and check `systemctl status nodegraft-hub`.";
            let status: hub::ReplicaStatus =
                control::ask(paths::HUB_SOCKET, &Request::Status, absent).await?;
            output::report(&status, printing.output_format)
        }
        HubCommand::Peers(printing) => {
            let peers = peers::list(&load(source).await?, &host::proxy::saved()).await?;
            output::report(&peers, printing.output_format)
        }
        HubCommand::Revoke { name } => {
            output::line(&peers::revoke(&load(source).await?, &host::proxy::saved(), &name).await?)
        }
        HubCommand::Allow { name } => {
            output::line(&peers::allow(&load(source).await?, &host::proxy::saved(), &name).await?)
        }
    }?)
}

async fn load(source: &str) -> Result<HubConfig, Failure> {
    let invalid = |diagnostics| Failure::InvalidConfig { source: source.to_owned(), diagnostics };
    config::read_hub(&artifacts::source::read(source).await?).map_err(invalid)
}

impl Report for PeerList {
    fn rows(&self) -> Vec<Vec<String>> {
        let peers = self.peers.iter().map(|peer| {
            row([
                &peer.name,
                &or_dash(peer.address),
                &or_dash(peer.pod_cidr),
                &peer.state,
                &or_dash(peer.pool.as_ref()),
            ])
        });
        [row([&"NAME", &"ADDRESS", &"PODS", &"STATE", &"POOL"])].into_iter().chain(peers).collect()
    }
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
