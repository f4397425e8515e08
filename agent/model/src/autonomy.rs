//! A node that goes on without its cluster: its settings, and what its service is given and reports.

use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Problem, Result};

/// The annotation with which a node asks the hub to leave its pods alone for so many seconds.
pub const HOLD_PODS_FOR: &str = "nodegraft.io/hold-pods-for";
/// At a node's overlay address, for TCP. It tells the other nodes there which of its pods listen.
pub const REPORT_PORT: u16 = 9643;
/// At a node's overlay address, in an outage. Its pods' queries to the cluster's DNS are led there.
pub const DNS_PORT: u16 = 9653;

/// It exists from the start of an outage until kube-proxy has taken the Services over again.
pub const SERVING_MARK: &str = "/run/nodegraft-autonomy/serving-services";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Autonomy {
    pub hold_pods_for: Duration,
}

impl Autonomy {
    pub const DEFAULT_HOLD: Duration = Duration::from_secs(24 * 3600);
    pub const LONGEST_HOLD: Duration = Duration::from_secs(365 * 24 * 3600);
}

/// `distant` are the nodes of this one's zone that are known to be on another LAN.
pub fn check_own_zone<'a>(zone: Option<&'a String>, distant: &[String]) -> Result<&'a str> {
    let cause = match zone.filter(|zone| !zone.is_empty()) {
        Some(zone) if distant.is_empty() => return Ok(zone),
        Some(zone) => format!("{zone} also has {}, on another LAN", distant.join(", ")),
        None => "the node has no zone, so if it dies its pods stay until the hold ends".into(),
    };
    let fix = "Give the nodes of each site one name in spec.node.zone, which no other site has.";
    Err(Problem::new("autonomy is on, and the site has no zone of its own", cause, fix))
}

/// The input of `nodegraft-autonomy.service`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct AutonomySettings {
    pub node_name: String,
    pub kubelet_root: PathBuf,
    pub cluster_domain: String,
    /// Before 1.31, kubelet restarts a container whose pull policy has changed.
    pub may_change_pull_policy: bool,
}

impl AutonomySettings {
    pub const PATH: &str = "/var/lib/nodegraft/autonomy.json";
    pub const FORMAT: u32 = 1;
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct AutonomyStatus {
    /// `None` until the service has compared its copy with the cluster, or has opened it.
    pub saved_pods: Option<usize>,
    /// When the API server last answered, or the service started, if it does not answer now.
    pub offline_since: Option<Timestamp>,
    /// Why pods are not being saved, or why the saved ones are not served.
    pub problem: Option<Problem>,
    /// The same for the Services.
    pub services_problem: Option<Problem>,
    /// Why no hub sends the changes to the cluster's Services.
    pub stale_services: Option<Problem>,
}

impl AutonomyStatus {
    pub const PATH: &str = "/run/nodegraft-autonomy/status.json";
    pub const FORMAT: u32 = 1;
}
