//! Whether a new nodegraft does all that the old one did.

use std::time::Duration;

use futures::future::join_all;
use host::units::Unit;
use model::paths::{self, AGENT_UNIT, OVERLAY_UNIT};
use model::self_test::SelfTestBaseline;
use model::{Problem, Result};
use overlay::control::{self, PathKind, PeerStatus, Request, Status};
use tokio::time::{Instant, sleep};

use super::platform::Linux;
use crate::health::daemon_report::DaemonReport;
use crate::health::gate::FindingsBaseline;
use crate::ops::repair::{self, Caller};
use crate::ops::{Platform, self_test_gate};
use crate::services::probe::overlay_status;

/// How long the services must go on running.
const STEADY: Duration = Duration::from_secs(3);

/// What works on the node. What did not work before is not held against the new binary.
pub struct Baseline {
    findings: FindingsBaseline,
    gets_token: bool,
    tunnel: Option<Tunnel>,
    self_test: SelfTestBaseline,
}

struct Tunnel {
    has_hub: bool,
    /// A few that answer a ping.
    peers: Vec<String>,
}

impl Baseline {
    pub async fn now(platform: &Linux) -> Self {
        let (token, overlay) = tokio::join!(host::trial_runs::try_token(), overlay_status());
        let tunnel = match overlay {
            Ok(status) => Some(Tunnel::of(status).await),
            Err(_) => None,
        };
        // A node that cannot be tested may need the new binary all the more.
        let self_test =
            async { self_test_gate::baseline(platform, &platform.saved_node().await?).await };
        let self_test = self_test.await.unwrap_or_default();
        let findings = FindingsBaseline {
            observed: Box::pin(repair::run(platform, &Caller::ReadOnly)).await.health.findings(),
            reported: DaemonReport::of_running_daemon().await,
        };
        Self { findings, gets_token: token.is_ok(), tunnel, self_test }
    }

    /// Returns once all of it works again, or fails with what does not when the time is up.
    pub async fn come_back(&self, platform: &Linux, limit: Duration) -> Result<()> {
        let deadline = Instant::now() + limit;
        while let Err(problem) = self.check().await {
            if Instant::now() >= deadline {
                return Err(problem);
            }
            sleep(Duration::from_millis(500)).await;
        }
        if self.self_test.is_empty() {
            return Ok(());
        }
        let mut node = platform.saved_node().await?;
        // The new daemon leaves the self-test out during its trial, and so it is run from here.
        node.inputs.facts.agent_is_unconfirmed = false;
        self_test_gate::pass(platform, &node, &self.self_test, self_test_gate::AFTER_RESTART, limit)
            .await
    }

    async fn check(&self) -> Result<()> {
        check_keeps_running(AGENT_UNIT).await?;
        if let Some(tunnel) = &self.tunnel {
            check_keeps_running(OVERLAY_UNIT).await?;
            tunnel.check().await?;
        }
        if self.gets_token {
            host::trial_runs::try_token().await?;
        }
        self.findings.judge(DaemonReport::of_running_daemon().await.as_ref())
    }
}

impl Tunnel {
    async fn of(mut status: Status) -> Self {
        status.peers.sort_by_key(|peer| peer.path == PathKind::Idle);
        let candidates: Vec<_> = status.peers.into_iter().take(3).map(|peer| peer.name).collect();
        Self {
            has_hub: status.hubs.iter().any(|hub| hub.connected),
            peers: answering(&candidates).await,
        }
    }

    async fn check(&self) -> Result<()> {
        let status = overlay_status().await?;
        if self.has_hub && !status.hubs.iter().any(|hub| hub.connected) {
            return Err(not_back("the tunnel", "it is connected to no hub"));
        }
        if !self.peers.is_empty() && answering(&self.peers).await.is_empty() {
            return Err(not_back("the tunnel", "no peer answers"));
        }
        Ok(())
    }
}

async fn check_keeps_running(name: &str) -> Result<()> {
    let unit = Unit::look_up(name).await?;
    if !unit.is_running() || unit.running_for() < STEADY {
        return Err(not_back(name, "it does not keep running"));
    }
    Ok(())
}

fn not_back(subject: &str, cause: &str) -> Problem {
    Problem::new(format!("{subject} has not come back"), cause, "See its log.")
}

async fn answering(peers: &[String]) -> Vec<String> {
    let ping = async |peer: &String| {
        let request = Request::Ping { peer: peer.clone() };
        control::ask::<PeerStatus>(paths::OVERLAY_SOCKET, &request, "").await
    };
    join_all(peers.iter().map(ping)).await.into_iter().flatten().map(|peer| peer.name).collect()
}
