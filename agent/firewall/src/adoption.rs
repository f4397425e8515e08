//! Finds the pods that have come or gone without the plugin's word: those that release 0.1 has
//! started, those from before a boot, and those that ended while the service was stopped.

use std::net::Ipv4Addr;
use std::time::Duration;

use host::interfaces;
use host::netlink::link;
use model::components::pod_network::NETWORK;
use model::paths::POD_BRIDGE;
use netpol::rules::PodId;
use serde::Deserialize;
use tokio::time::sleep;

use crate::sandbox::{self, CniResult, Sandbox};
use crate::state::FirewallState;

const INTERVAL: Duration = Duration::from_secs(5);
/// Where the container runtime keeps each call of the CNI, to repeat it when the pod ends.
const CNI_CACHE: &str = "/var/lib/cni/results";

#[derive(Deserialize)]
struct CachedCall {
    #[serde(rename = "cniArgs")]
    arguments: Vec<(String, String)>,
    result: CniResult,
}

fn cached(id: &str) -> Option<(PodId, Sandbox)> {
    let json = std::fs::read(format!("{CNI_CACHE}/{NETWORK}-{id}-eth0")).ok()?;
    let CachedCall { arguments, result } = serde_json::from_slice(&json).ok()?;
    let pod = sandbox::pod_of(arguments.iter().map(|(key, value)| (key.as_str(), value.as_str())));
    pod.zip(result.sandbox(id))
}

/// Gives the addresses in use whose pod it cannot name.
pub fn scan(state: &FirewallState) -> Vec<Ipv4Addr> {
    let mut unidentified = Vec::new();
    let mut has_adopted = false;
    state.change_leases(|leases| {
        let has_released = leases.disconnect(|sandbox| !interfaces::exists(&sandbox.interface));
        let mut unknown = host::tunnel::reservations();
        for endpoint in leases.endpoints() {
            unknown.remove(&endpoint.address);
        }
        for (address, id) in unknown {
            match cached(&id) {
                Some((pod, sandbox)) if interfaces::exists(&sandbox.interface) => {
                    tracing::info!("taking on the pod {}, which runs at {address}", pod.name);
                    leases.connect(pod, address, sandbox);
                    has_adopted = true;
                }
                Some(_) => {}
                None => unidentified.push(address),
            }
        }
        has_released || has_adopted
    });
    if has_adopted && let Err(problem) = link::filter_bridged_ipv4(POD_BRIDGE) {
        tracing::warn!("{}", problem.one_line());
    }
    unidentified
}

pub async fn keep_scanning(state: &FirewallState) -> ! {
    let mut earlier = Vec::new();
    loop {
        sleep(INTERVAL).await;
        let now = scan(state);
        // A pod that is just starting has its address a moment before anybody knows of it.
        earlier.retain(|address| now.contains(address));
        state.unidentified_pods.replace(std::mem::replace(&mut earlier, now));
    }
}
