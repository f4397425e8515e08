//! The service's side of the CNI plugin's requests.

use std::net::Ipv4Addr;
use std::time::Duration;

use host::netlink::{conntrack, link};
use ipnet::Ipv4Net;
use model::paths::POD_BRIDGE;
use model::{Problem, Result};
use netpol::rules::PodId;
use tokio::time::timeout;

use crate::control::HubLink;
use crate::enforcer::Enforcer;
use crate::sandbox::Sandbox;
use crate::state::FirewallState;

/// After this, the pod starts under the rules that the node has.
const HUB_TIMEOUT: Duration = Duration::from_secs(2);

pub async fn reserve(state: &FirewallState, pod: &PodId, cidr: Ipv4Net) -> Result<Ipv4Addr> {
    let taken = host::tunnel::reservations().into_keys().collect();
    let mut reserved = None;
    // It is saved when the pod is connected.
    state.leases.send_if_modified(|leases| {
        reserved = leases.reserve(pod, cidr, &taken);
        false
    });
    let reserved = reserved.ok_or_else(|| {
        Problem::new(
            "no address is free for the pod",
            format!("all of {cidr} are in use"),
            "Lower kubelet's maxPods, or give the hub's pod subnet a shorter nodePrefix.",
        )
    })?;
    let address = reserved.address;
    // A known connection is not judged again, so the last pod's must not pass to this one.
    if reserved.was_another_pods {
        artifacts::blocking(move || conntrack::forget(address)).await?;
    }
    Ok(address)
}

pub async fn connect(
    state: &FirewallState,
    enforcer: &Enforcer<'_>,
    pod: PodId,
    address: Ipv4Addr,
    sandbox: Sandbox,
) -> Result<()> {
    link::filter_bridged_ipv4(POD_BRIDGE)?;
    state.change_leases(|leases| {
        leases.connect(pod.clone(), address, sandbox);
        true
    });
    if !pod.is_self_test() {
        let _ = timeout(HUB_TIMEOUT, until_judged(state, &pod, address)).await;
    }
    enforcer.sync().await
}

/// Returns once a hub has told the nodes of the pod at this address, or when none can.
async fn until_judged(state: &FirewallState, pod: &PodId, address: Ipv4Addr) {
    let mut rules = state.rules.subscribe();
    let mut hub = state.hub.subscribe();
    tokio::select! {
        _ = rules.wait_for(|rules| rules.pod(pod).is_some_and(|known| known.address == Some(address))) => {}
        _ = hub.wait_for(|hub| matches!(hub, HubLink::Failed(_))) => {}
    }
}
