//! The metrics of the node, its overlay and its NetworkPolicy.

use std::path::Path;

use firewall::control::HubLink;
use host::metrics::{self, Exposition};
use identity::Identity;
use model::paths;
use netpol::policy::Direction;
use overlay::control::PathKind;

use super::shared::Shared;

pub async fn serve(shared: &Shared) {
    let mut addresses = shared.metrics_address.subscribe();
    loop {
        let address = *addresses.borrow_and_update();
        tokio::select! {
            () = metrics::serve(address, async || gather(shared).await) => {}
            _ = addresses.wait_for(|wanted| *wanted != address) => {}
        }
    }
}

async fn gather(shared: &Shared) -> Exposition {
    let mut metrics = Exposition::default();
    // The supervisor publishes in the other order, so the findings are never older than the timestamp.
    if let Some(last) = &*shared.last_reconcile.borrow() {
        let ended = last.at.as_duration().as_secs_f64();
        metrics.gauge("last_pass_timestamp_seconds", "When the last reconcile ended", ended);
        let duration = last.duration.as_secs_f64();
        metrics.gauge("last_pass_duration_seconds", "How long the last reconcile took", duration);
        metrics.counters("repairs", "Repairs since the boot", "kind", last.totals.clone());
    }
    if let Some(assessment) = &*shared.health.borrow() {
        engine::health::metrics::expose(&assessment.health.findings(), &mut metrics);
        if let Some(needed) = assessment.health.needs_reboot {
            metrics.gauge("reboot_needed", "Whether the machine needs a reboot", u32::from(needed));
        }
    }
    if let Ok(identity) = Identity::saved() {
        expose_expiries(&identity, &mut metrics);
    }
    if Path::new(paths::OVERLAY_ENROLMENT).exists() {
        expose_overlay(&mut metrics).await;
    }
    if let Ok(status) = firewall::control::status().await {
        expose_policy(status, &mut metrics);
    }
    metrics
}

fn expose_expiries(identity: &Identity, metrics: &mut Exposition) {
    if let Some(until) = identity.credentials_until() {
        let help = "When the AWS credentials expire";
        metrics.gauge("credentials_expiry_timestamp_seconds", help, until.as_second());
    }
    if let Some((_, until)) = identity.certificate() {
        let help = "When the Roles Anywhere certificate expires";
        metrics.gauge("certificate_expiry_timestamp_seconds", help, until.as_second());
    }
}

async fn expose_overlay(metrics: &mut Exposition) {
    let status = engine::health::running_overlay().await;
    let is_up = u32::from(status.is_some());
    metrics.gauge("overlay_up", "Whether nodegraft-overlay.service answers", is_up);
    metrics.traffic("overlay_bytes", paths::INTERFACE);
    let Some(status) = status else { return };
    let hubs = status.hubs.iter().map(|hub| (&hub.address, usize::from(hub.connected)));
    metrics.gauges("overlay_hub_connected", "Whether this hub is connected", "hub", hubs);
    let count =
        |path: PathKind| (path, status.peers.iter().filter(|peer| peer.path == path).count());
    let peers = [PathKind::Lan, PathKind::Direct, PathKind::Relay, PathKind::Idle].map(count);
    metrics.gauges("overlay_peers", "Peers by the path to them", "path", peers);
    metrics.counters("overlay_dropped", "Packets dropped", "reason", status.dropped);
}

fn expose_policy(status: firewall::control::Status, metrics: &mut Exposition) {
    let help = "Packets that were kept from the host's own services and from a cloud's metadata";
    metrics.counter("firewall_refused", help, status.refused);
    if status.hub == HubLink::Unneeded {
        return;
    }
    let is_following = u32::from(matches!(status.hub, HubLink::Following { .. }));
    metrics.gauge(
        "policy_up_to_date",
        "Whether a hub is sending this node its rules",
        is_following,
    );
    let isolated = Direction::ALL.map(|direction| {
        let pods = status.pods.iter().filter(|pod| pod.isolated_by.contains_key(&direction));
        (direction, pods.count())
    });
    metrics.gauges("policy_isolated_pods", "Pods that a policy isolates", "direction", isolated);
    metrics.counters("policy_denied", "Packets that policies denied", "direction", status.denied);
}
