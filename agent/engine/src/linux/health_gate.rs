//! Whether a new nodegraft does all that the old one did.

use std::time::Duration;

use futures::future::join_all;
use host::detect;
use host::units::Unit;
use model::health::{NO_COMPLAINT, ROUND_FAILED};
use model::paths::{self, AGENT_UNIT, OVERLAY_UNIT};
use model::{Problem, Result};
use overlay::control::{self, PeerStatus, Request};
use tokio::time::{Instant, sleep};

use super::platform::Linux;
use crate::ops::repair::{self, Caller};
use crate::resources::probe::overlay_status;

/// How long the services must go on running.
const STEADY: Duration = Duration::from_secs(3);

/// What works on the node. What did not work before is not held against the new program.
pub struct Baseline {
    /// As the service would give them for its status.
    complaints: Vec<String>,
    token: bool,
    overlay: bool,
    hub: bool,
    /// A few that answer through the tunnel.
    peers: Vec<String>,
}

impl Baseline {
    pub async fn now(platform: &Linux) -> Self {
        let (token, status) = tokio::join!(detect::try_token(), overlay_status());
        let (overlay, hub) =
            (status.is_ok(), status.iter().flat_map(|one| &one.hubs).any(|hub| hub.connected));
        let mut peers = status.map(|status| status.peers).unwrap_or_default();
        peers.sort_by_key(|peer| peer.path == control::PathKind::Idle);
        let peers = answering(peers.into_iter().take(3).map(|peer| peer.name)).await;
        let health = repair::run(platform, &Caller::ReadOnly).await.health;
        let told = health.problems.iter().chain(&health.warnings).map(|one| one.what.clone());
        let mut complaints: Vec<_> =
            told.chain(health.drift.iter().map(ToString::to_string)).collect();
        complaints.extend(Unit::look_up(AGENT_UNIT).await.ok().map(|one| one.status().to_owned()));
        Self { complaints, token: token.is_ok(), overlay, hub, peers }
    }

    pub async fn come_back(&self, limit: Duration) -> Result<()> {
        let deadline = Instant::now() + limit;
        loop {
            match self.check().await {
                Err(_) if Instant::now() < deadline => sleep(Duration::from_millis(500)).await,
                outcome => return outcome,
            }
        }
    }

    async fn check(&self) -> Result<()> {
        let lacks = |what: &str, cause: &str| Err(Problem::new(what, cause, "See its log."));
        let names = [AGENT_UNIT].into_iter().chain(self.overlay.then_some(OVERLAY_UNIT));
        let names: Vec<_> = names.collect();
        let units = Unit::look_up_all(&names).await?;
        for (name, unit) in names.iter().zip(&units) {
            if !unit.is_running() || unit.running_for() < STEADY {
                return lacks(&format!("{name} has not come back"), "it does not keep running");
            }
        }
        let status = units.first().map_or("", Unit::status);
        if matches!(status, "" | ROUND_FAILED) {
            return lacks("nodegraft.service has not come back", "it has not finished a round");
        }
        if status != NO_COMPLAINT && !self.complaints.iter().any(|one| one == status) {
            return lacks("nodegraft.service has a new complaint", status);
        }
        if self.token {
            detect::try_token().await?;
        }
        if !self.overlay {
            return Ok(());
        }
        if !overlay_status().await?.hubs.iter().any(|hub| hub.connected) && self.hub {
            return lacks("the tunnel has not come back", "it is connected to no hub");
        }
        if !self.peers.is_empty() && answering(self.peers.iter().cloned()).await.is_empty() {
            return lacks("the tunnel has not come back", "no peer answers");
        }
        Ok(())
    }
}

async fn answering(peers: impl Iterator<Item = String>) -> Vec<String> {
    let ping = async |peer| {
        control::ask::<PeerStatus>(paths::OVERLAY_SOCKET, &Request::Ping { peer }, "").await
    };
    join_all(peers.map(ping)).await.into_iter().flatten().map(|peer| peer.name).collect()
}
