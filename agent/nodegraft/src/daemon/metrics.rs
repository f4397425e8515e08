//! The figures of the agent and the overlay.

use std::path::Path;

use host::metrics::{self, Page};
use identity::Identity;
use model::paths;
use overlay::control::PathKind;

use super::rounds::{Finished, Rounds};

/// Listens where the last round that read the configuration said to.
pub async fn serve(rounds: &Rounds) {
    let (mut news, mut address) = (rounds.last.subscribe(), None);
    loop {
        let wanted = |last: &Option<Finished>| Some(last.as_ref()?.round.metrics?.listen);
        let moved = news.wait_for(|last| wanted(last).is_some_and(|wanted| wanted != address));
        tokio::select! {
            () = metrics::serve(address, async || gather(rounds).await) => {}
            Ok(last) = moved => address = wanted(&last).flatten(),
        }
    }
}

async fn gather(rounds: &Rounds) -> Page {
    let mut page = Page::default();
    if let Some(Finished { round, at, took }) = &*rounds.last.borrow() {
        let health = &round.health;
        page.single(
            "healthy",
            "Whether the last pass left the node in order.",
            Some(u8::from(health.healthy)),
        );
        page.single(
            "drift",
            "Things that the last pass left out of place.",
            Some(health.drift.len()),
        );
        page.single(
            "problems",
            "Problems that the last pass reported.",
            Some(health.problems.len()),
        );
        page.single(
            "last_pass_timestamp_seconds",
            "When the last pass ended.",
            Some(at.as_duration().as_secs_f64()),
        );
        page.single(
            "last_pass_duration_seconds",
            "How long the last pass took.",
            Some(took.as_secs_f64()),
        );
        page.labelled("repairs_total", "Repairs since the boot.", "kind", &round.totals);
    }
    if let Ok(identity) = Identity::saved() {
        let credentials = identity.credentials_until().map(|until| until.as_second());
        page.single(
            "credentials_expiry_timestamp_seconds",
            "When the AWS credentials end.",
            credentials,
        );
        let certificate = identity.certificate().map(|(_, until)| until.as_second());
        page.single(
            "certificate_expiry_timestamp_seconds",
            "When the Roles Anywhere certificate ends.",
            certificate,
        );
    }
    if Path::new(paths::OVERLAY_ENROLMENT).exists() {
        overlay(&mut page).await;
    }
    page
}

async fn overlay(page: &mut Page) {
    let status = engine::health::running_overlay().await;
    page.single(
        "overlay_up",
        "Whether the overlay's service answers.",
        Some(u8::from(status.is_some())),
    );
    page.traffic("overlay_bytes_total", paths::INTERFACE);
    let Some(status) = status else { return };
    let hubs = status.hubs.iter().map(|hub| (&hub.address, u8::from(hub.connected)));
    page.labelled("overlay_hub_connected", "Whether this hub is connected.", "hub", hubs);
    let count = |path: PathKind| {
        (path.to_string(), status.peers.iter().filter(|peer| peer.path == path).count())
    };
    page.labelled(
        "overlay_peers",
        "Peers by the path to them.",
        "path",
        [PathKind::Lan, PathKind::Direct, PathKind::Relay, PathKind::Idle].map(count),
    );
    page.labelled("overlay_dropped_total", "Packets dropped.", "reason", &status.dropped);
}
