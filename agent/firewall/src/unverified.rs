//! The connections that may have begun while somebody else had changed the tables. Until they end,
//! each packet from their callers is judged as a first one is.

use std::collections::BTreeSet;
use std::net::SocketAddrV4;
use std::time::Duration;

use host::netlink::conntrack;
use model::Result;
use model::firewall::FirewallSettings;
use tokio::time::sleep;

use crate::state::{FirewallState, Unverified};

const PRUNING_INTERVAL: Duration = Duration::from_secs(60);

/// Of the open connections on which the rules have a say.
async fn current_callers(settings: &FirewallSettings) -> Result<BTreeSet<SocketAddrV4>> {
    let networks =
        [&settings.overlay_cidrs[..], &settings.gateway_networks, &settings.other_pod_networks]
            .concat();
    let is_in_cluster = |end: &SocketAddrV4| networks.iter().any(|cidr| cidr.contains(end.ip()));
    let mut connections = artifacts::blocking(conntrack::list).await?;
    connections.retain(|(caller, tracked)| {
        let is_to_kubelet =
            settings.kubelet_ports.iter().any(|ports| ports.first == tracked.to.port());
        is_to_kubelet || [*caller, tracked.to, tracked.led_to].iter().any(is_in_cluster)
    });
    Ok(connections.into_iter().map(|(caller, _)| caller).collect())
}

/// Call it once the tables are whole again.
pub async fn add_open_connections(state: &FirewallState) -> Result<()> {
    state.set_unverified(Unverified { callers: current_callers(&state.settings).await? });
    Ok(())
}

pub async fn forget_ended(state: &FirewallState) -> ! {
    loop {
        sleep(PRUNING_INTERVAL).await;
        let before = state.unverified.borrow().clone();
        if before.callers.is_empty() {
            continue;
        }
        match current_callers(&state.settings).await {
            // Connections that were added meanwhile may be newer than this list.
            Ok(_) if *state.unverified.borrow() != before => {}
            Ok(open) => state.set_unverified(Unverified { callers: &before.callers & &open }),
            Err(problem) => tracing::warn!("{}", problem.one_line()),
        }
    }
}
