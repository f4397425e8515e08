//! Finds the pods that have come or gone without the plugin's word: those that release 0.1 has
//! started, those from before a boot, and those that ended while the service was stopped.

use std::net::Ipv4Addr;
use std::path::Path;
use std::time::Duration;

use artifacts::files;
use host::netlink::link::{self, Link};
use model::Result;
use model::components::pod_network::CNI_CACHE;
use model::paths::POD_BRIDGE;
use netpol::rules::PodId;
use serde::Deserialize;
use tokio::time::sleep;

use crate::sandbox::{self, CniResult, Sandbox};
use crate::state::FirewallState;

const INTERVAL: Duration = Duration::from_secs(5);

#[derive(Deserialize)]
struct CachedCall {
    #[serde(rename = "cniArgs")]
    arguments: Vec<(String, String)>,
    result: CniResult,
}

/// The file's name starts with the network's, which is not ours where Multus has called us.
fn cached(id: &str, address: Ipv4Addr) -> Option<(PodId, Sandbox)> {
    let ending = format!("-{id}-eth0");
    let path = files::list(Path::new(CNI_CACHE))
        .into_iter()
        .find(|path| path.to_string_lossy().ends_with(&ending))?;
    let CachedCall { arguments, result } =
        serde_json::from_slice(&std::fs::read(path).ok()?).ok()?;
    if result.address() != Some(address) {
        return None;
    }
    let pod = sandbox::pod_of(arguments.iter().map(|(key, value)| (key.as_str(), value.as_str())));
    pod.zip(result.sandbox(id))
}

fn bridge_ports() -> Result<Vec<Link>> {
    let mut links = link::list()?;
    let bridge = links.iter().find(|link| link.name == POD_BRIDGE).map(|bridge| bridge.index);
    links.retain(|link| bridge.is_some() && link.controller == bridge);
    Ok(links)
}

/// What is left over when the known pods are taken away.
#[derive(Default, Clone)]
struct Unknown {
    ports: Vec<u32>,
    addresses: Vec<Ipv4Addr>,
}

fn reconcile_leases(state: &FirewallState) -> Result<Unknown> {
    let mut ports = bridge_ports()?;
    let is_on_bridge = |sandbox: &Sandbox| ports.iter().any(|port| port.name == sandbox.interface);
    let mut addresses = Vec::new();
    let mut has_adopted = false;
    state.change_leases(|leases| {
        let has_released = leases.disconnect(|sandbox| !is_on_bridge(sandbox));
        let mut reservations = host::tunnel::reservations();
        for endpoint in leases.endpoints() {
            reservations.remove(&endpoint.address);
        }
        for (address, id) in reservations {
            match cached(&id, address) {
                Some((pod, sandbox)) if is_on_bridge(&sandbox) => {
                    tracing::info!("taking on the pod {}, which runs at {address}", pod.name);
                    leases.connect(pod, address, sandbox);
                    has_adopted = true;
                }
                Some(_) => {}
                None => addresses.push(address),
            }
        }
        has_released || has_adopted
    });
    if has_adopted {
        link::filter_bridged_ipv4(POD_BRIDGE)?;
    }
    let leases = state.leases.borrow();
    let pods = leases.endpoints();
    ports.retain(|port| !pods.iter().any(|pod| pod.interface == port.name));
    Ok(Unknown { ports: ports.into_iter().map(|port| port.index).collect(), addresses })
}

pub struct Scanner<'a> {
    state: &'a FirewallState,
    last: Unknown,
}

impl<'a> Scanner<'a> {
    pub fn after_first_scan(state: &'a FirewallState) -> Result<Self> {
        let is_first_start = state.leases.borrow().is_empty();
        if is_first_start && !bridge_ports()?.is_empty() {
            state.fail_open_until_first_rules();
        }
        let last = reconcile_leases(state)?;
        state.unknown_ports.send_replace(last.ports.clone());
        Ok(Self { state, last })
    }

    pub async fn run(&mut self) -> ! {
        loop {
            sleep(INTERVAL).await;
            match reconcile_leases(self.state) {
                Ok(now) => self.publish(now),
                Err(problem) => tracing::warn!("{}", problem.one_line()),
            }
        }
    }

    /// A pod that is just starting is unknown for a moment, so only what two scans have found counts.
    fn publish(&mut self, now: Unknown) {
        let Unknown { mut ports, mut addresses } = std::mem::replace(&mut self.last, now);
        ports.retain(|port| self.last.ports.contains(port));
        addresses.retain(|address| !ports.is_empty() && self.last.addresses.contains(address));
        self.state.unidentified_pods.replace(addresses);
        if *self.state.unknown_ports.borrow() != ports {
            self.state.unknown_ports.send_replace(ports);
        }
    }
}
