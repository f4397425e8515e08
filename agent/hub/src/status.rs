//! What a replica says of itself: to `hub status`, and as metrics.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::os::unix::net::UnixListener;
use std::path::Path;

use artifacts::files::{self, Explain};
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

pub fn bind_socket() -> Result<UnixListener> {
    let path = Path::new(paths::HUB_SOCKET);
    files::make_directory(path.parent().unwrap_or(path), 0o700)?;
    files::remove(path)?;
    UnixListener::bind(path).or_explain("listen on", path)
}
