//! What the daemon's tasks tell each other.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use engine::state::NodeSnapshot;
use jiff::Timestamp;
use model::health::Health;
use tokio::sync::{Notify, watch};

use super::systemd::Progress;

#[derive(Default)]
pub struct Shared {
    /// The source of the condition, the metrics, systemd's status and the upgrade gate's report.
    pub health: watch::Sender<Option<Assessment>>,
    pub last_reconcile: watch::Sender<Option<FinishedReconcile>>,
    /// As the last reconcile that could read the configuration has found it.
    pub metrics_address: watch::Sender<Option<SocketAddr>>,
    /// `None` until the watch of the Node has had its first answer.
    pub node: watch::Sender<Option<NodeSnapshot>>,
    /// Marked by each change of a file, a unit or the Node that calls for a reconcile.
    pub changes: watch::Sender<()>,
    pub stopping: watch::Sender<bool>,
    pub stop_is_reported: Notify,
    pub supervisor_progress: Progress,
    pub worker_progress: Progress,
}

#[derive(Clone)]
pub struct Assessment {
    pub health: Health,
    /// It was made while the API server could not be asked, and so is out of date once that can be told.
    pub is_from_outage: bool,
}

pub struct FinishedReconcile {
    pub at: Timestamp,
    pub duration: Duration,
    /// Repairs by kind, since the boot.
    pub totals: BTreeMap<String, u64>,
    /// The paths whose change calls for the next one.
    pub watched: Vec<PathBuf>,
}

impl Shared {
    pub fn request_reconcile(&self) {
        self.changes.send_replace(());
    }
}
