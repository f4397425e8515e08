//! What a replica says of itself: to `hub status`, and as metrics.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::os::unix::net::UnixListener;
use std::path::Path;

use artifacts::files::{self, Explain};
use cluster::node_groups::{NodeGroup, READY, STALLED};
use controller::GroupController;
use host::metrics::Exposition;
use model::{Problem, Result, paths};
use serde::{Deserialize, Serialize};

/// What a replica answers on its socket.
#[derive(Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "lowercase")]
pub enum ReplicaRequest {
    Status,
    Reload,
}

#[derive(Serialize, Deserialize)]
pub struct ReplicaStatus {
    pub name: String,
    pub address: Ipv4Addr,
    /// It holds the Lease, and keeps the VPC's routes pointed at itself.
    pub gateway: bool,
    pub connected: Vec<String>,
    pub dropped: BTreeMap<String, u64>,
    /// Why its configuration file is not in force.
    #[serde(default)]
    pub reload_failure: Option<Problem>,
}

impl ReplicaStatus {
    pub(crate) fn metrics(self, enrolled: usize) -> Exposition {
        let mut metrics = Exposition::default();
        let nodes = [("enrolled", enrolled), ("connected", self.connected.len())];
        metrics.gauges("hub_nodes", "The nodes that this replica knows", "state", nodes);
        let roles =
            [("gateway", usize::from(self.gateway)), ("standby", usize::from(!self.gateway))];
        metrics.gauges("hub_role", "Whether this replica holds the VPC's routes", "role", roles);
        metrics.traffic("hub_bytes", paths::HUB_INTERFACE);
        let dropped = self.dropped;
        metrics.counters("hub_dropped", "Packets and connections dropped", "reason", dropped);
        metrics
    }
}

/// Only the replica that leads has a series for each group.
pub fn add_group_metrics(controller: &GroupController, metrics: &mut Exposition) {
    let led = controller.led_groups();
    let help = "Whether this replica leads the NodeGroups";
    metrics.gauge("controller_leader", help, u32::from(led.is_some()));
    let count = u32::try_from(controller.group_count()).unwrap_or(u32::MAX);
    metrics.gauge("controller_groups", "The NodeGroups that this replica sees", count);

    let groups = led.unwrap_or_default();
    let nodes = groups.iter().flat_map(|group| {
        group.status.counts.by_state().map(|(state, count)| ([group.name(), state], count))
    });
    metrics.gauges_by("group_nodes", "A NodeGroup's nodes", ["group", "state"], nodes);
    let mut flag = |name, help, holds: fn(&NodeGroup) -> bool| {
        let samples = groups.iter().map(|group| (group.name(), usize::from(holds(group))));
        metrics.gauges(name, help, "group", samples);
    };
    flag("group_ready", "Whether every reachable node is current", |group| group.status.is(READY));
    flag("group_failed", "Whether a node has failed or the spec is invalid", |group| {
        group.status.is(STALLED)
    });
    flag("group_paused", "Whether the group is paused", |group| group.spec.paused);
}

pub fn bind_socket() -> Result<UnixListener> {
    let path = Path::new(paths::HUB_SOCKET);
    files::make_directory(path.parent().unwrap_or(path), 0o700)?;
    files::remove(path)?;
    UnixListener::bind(path).or_explain("listen on", path)
}

#[cfg(test)]
mod tests {
    #[test]
    fn what_another_release_has_written_is_read_whole() {
        test_support::formats::assert_kept::<super::ReplicaRequest>("2/socket-hub-requests.json");
        test_support::formats::assert_kept::<super::ReplicaStatus>("2/socket-hub-status.json");
    }
}
