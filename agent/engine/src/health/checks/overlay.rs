//! The overlay's hubs, and what the network allows.

use futures::future::try_join_all;
use model::health::Outcome;
use model::{Problem, paths};
use overlay::control::{self, HubStatus, Netcheck, Request};

use crate::health::debug_context::{DebugContext, Probed};
use crate::health::view::NodeView;
use crate::services::probe;

/// An overlay that is not running is drift.
pub fn judge(view: &NodeView) -> Vec<Outcome> {
    let Some(status) = &view.overlay else { return vec![Outcome::skip("no overlay is running")] };
    if let Some(gateway) = &status.gateway
        && status.hubs.iter().any(|hub| hub.connected)
        && status.hubs.iter().all(|hub| hub.connected || (hub.learnt && hub.error.is_some()))
        && !status.peers.iter().any(|peer| peer.name == *gateway)
    {
        return vec![Outcome::Fail(Problem::new(
            "the VPC cannot reach this node",
            format!("its routes lead to {gateway}, to which the node is not connected"),
            "Give that hub an `advertise` address that this site can reach, or add it with `nodegraft init --hub`, naming the others too.",
        ))];
    }
    vec![if status.hubs.iter().any(|hub| hub.connected) {
        Outcome::pass("the overlay has a hub")
    } else if status.hubs.iter().any(|hub| hub.error.is_none()) {
        Outcome::skip("a hub has not been tried yet")
    } else {
        no_hub(&status.hubs)
    }]
}

pub async fn probe(context: &DebugContext) -> Probed {
    const FIX: &str = "Run `nodegraft repair`, and see `journalctl -u nodegraft-overlay`.";
    let hubs = &context.config.hubs;
    if hubs.is_empty() {
        return Ok(Outcome::skip("the node is on a routed network"));
    }
    if !context.ledger.has_joined() {
        let dials = hubs.iter().map(|hub| overlay::hub_client::dial(hub, context.http.proxy()));
        let reached = try_join_all(dials).await;
        return Ok(Outcome::of(reached.map(|_| "every hub can be reached".into())));
    }
    if probe::running_overlay().await.is_none() {
        let cause = format!("{} does not answer", paths::OVERLAY_UNIT);
        return Ok(Outcome::Fail(Problem::new("the overlay is down", cause, FIX)));
    }
    let netcheck = control::ask(paths::OVERLAY_SOCKET, &Request::Netcheck, FIX).await;
    Ok(judge_netcheck(netcheck.map_err(Outcome::Fail)?))
}

fn judge_netcheck(Netcheck { udp, hubs, advice, .. }: Netcheck) -> Outcome {
    if !hubs.iter().any(|hub| hub.connected) {
        return no_hub(&hubs);
    }
    if !hubs.iter().all(|hub| hub.connected) {
        let fix = "Check that the hub runs, and that TCP to it is allowed. If it is gone for good, retire it with `nodegraft hub revoke`.";
        return Outcome::Warn(Problem::new("a hub is not connected", errors(&hubs), fix));
    }
    if !udp {
        return Outcome::Warn(Problem::new("all traffic is relayed", "UDP gets no answer", advice));
    }
    Outcome::pass("every hub is connected, and UDP gets through")
}

fn no_hub(hubs: &[HubStatus]) -> Outcome {
    Outcome::Fail(Problem::new(
        "the overlay has no hub",
        errors(hubs),
        "Check that a hub runs and can be reached. Direct paths go on working meanwhile. If all are gone for good, name a new one with `nodegraft init --hub`.",
    ))
}

fn errors(hubs: &[HubStatus]) -> String {
    let disconnected = hubs.iter().filter(|hub| !hub.connected);
    let errors: Vec<_> =
        disconnected.map(|hub| hub.error.as_deref().unwrap_or(&hub.address)).collect();
    errors.join("; ")
}
