//! The `hub` commands that work through the cluster.

use fleet::peers::{self, PeerList};
use model::config::{self, HubConfig};

use crate::cli::HubCommand;
use crate::failure::Failure;
use crate::output::{self, Report, or_dash, row};

pub async fn run(source: &str, command: HubCommand) -> Result<(), Failure> {
    Ok(match command {
        HubCommand::Manifest => output::line(cluster::manifest::HUB.trim_end()),
        HubCommand::Run | HubCommand::Check(_) | HubCommand::Status(_) => {
            return Err(super::needs_linux(super::RUN_IT_THERE));
        }
        HubCommand::Peers(printing) => {
            let peers = peers::list(&load(source).await?, &crate::platform::proxy()).await?;
            output::report(&peers, printing.output_format)
        }
        HubCommand::Revoke { name } => output::line(
            &peers::revoke(&load(source).await?, &crate::platform::proxy(), &name).await?,
        ),
        HubCommand::Allow { name } => output::line(
            &peers::allow(&load(source).await?, &crate::platform::proxy(), &name).await?,
        ),
    }?)
}

pub async fn load(source: &str) -> Result<HubConfig, Failure> {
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
