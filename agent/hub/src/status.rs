//! What a replica says of itself: to `hub status`, and as metrics.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::os::unix::net::UnixListener;
use std::path::Path;

use artifacts::files::{self, Explain};
use host::metrics::Exposition;
use model::{Problem, Result, paths};
use overlay::control::Request;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct ReplicaStatus {
    pub name: String,
    pub address: Ipv4Addr,
    /// It holds the Lease, and keeps the VPC's routes pointed at itself.
    pub gateway: bool,
    pub connected: Vec<String>,
    pub dropped: BTreeMap<String, u64>,
}

impl ReplicaStatus {
    pub(crate) fn answer(&self, request: &Request) -> Result<serde_json::Value> {
        match request {
            Request::Status => Ok(serde_json::json!(self)),
            _ => Err(Problem::new(
                "the hub does not know this request",
                "it is one for a node",
                "Run it on a node.",
            )),
        }
    }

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
