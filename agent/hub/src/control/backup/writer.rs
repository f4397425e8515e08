//! Writes the backup to the hub's disk and to its ConfigMap.

use std::time::Duration;

use cluster::failure_log::FailureLog;
use cluster::overlay_peers::backup::BackupConfigMap;
use cluster::overlay_peers::{PeerSpec, Records};
use jiff::Timestamp;
use model::Result;
use tokio::time::{sleep, timeout};

use super::sync::{RECORDS_FILE, RecordSync};
use crate::control::state_dir::StateDir;

/// Changes come in bursts.
const MIN_DISK_INTERVAL: Duration = Duration::from_millis(200);
/// How often the cluster is written to at most, and looked at at least.
const MIN_CLUSTER_INTERVAL: Duration = Duration::from_secs(2);
const MAX_CLUSTER_INTERVAL: Duration = Duration::from_secs(30);

pub struct BackupWriter<'a> {
    pub own_name: &'a str,
    pub records: &'a Records,
    pub state_dir: &'a StateDir,
    pub sync: &'a RecordSync,
}

impl BackupWriter<'_> {
    pub async fn run(&self) {
        tokio::join!(self.write_to_disk(), self.write_to_config_map(), self.write_checkpoints());
    }

    pub fn save_now(&self) -> Result<()> {
        self.state_dir.save(RECORDS_FILE, &*self.sync.backup())
    }

    async fn write_to_disk(&self) {
        let mut changes = self.sync.backup_changes();
        let mut saved = None;
        let mut knew_cluster = false;
        loop {
            let backup = changes.borrow_and_update().clone();
            let knows_cluster = self.state_dir.knows_cluster();
            if saved.as_ref() != Some(&backup) || knew_cluster != knows_cluster {
                knew_cluster = knows_cluster;
                let state_dir = self.state_dir.clone();
                let save = move || state_dir.save(RECORDS_FILE, &backup).map(|()| backup);
                match artifacts::blocking(save).await {
                    Ok(backup) => saved = Some(backup),
                    Err(problem) => tracing::warn!("{}", problem.one_line()),
                }
                sleep(MIN_DISK_INTERVAL).await;
            }
            let _ = changes.changed().await;
        }
    }

    async fn write_to_config_map(&self) {
        let config_map = BackupConfigMap::new(self.records.client.clone());
        let mut changes = self.sync.backup_changes();
        let mut failures = FailureLog::default();
        loop {
            let backup = changes.borrow_and_update().clone();
            if self.sync.is_available() {
                let what = "the records are backed up on this hub's disk alone";
                let saved = config_map.save(&backup).await;
                failures.report_first(saved.map_err(|problem| problem.during(what)));
            }
            sleep(MIN_CLUSTER_INTERVAL).await;
            let _ = timeout(MAX_CLUSTER_INTERVAL, changes.changed()).await;
        }
    }

    /// Raises the generation of this hub's record after each change to the nodes'. Otherwise a
    /// record that is younger than a restored etcd snapshot would look as if it had been deleted.
    async fn write_checkpoints(&self) {
        let mut changes = self.sync.backup_changes();
        let mut covered = changes.borrow_and_update().node_versions();
        loop {
            let _ = timeout(MAX_CLUSTER_INTERVAL, changes.changed()).await;
            let versions = changes.borrow_and_update().node_versions();
            if versions == covered || !self.sync.is_in_sync() {
                continue;
            }
            let checkpoint = Some(Timestamp::now());
            match self.records.update(self.own_name, |hub| PeerSpec { checkpoint, ..hub }).await {
                Ok(()) => covered = versions,
                Err(problem) => tracing::debug!("{}", problem.one_line()),
            }
            sleep(MIN_CLUSTER_INTERVAL).await;
        }
    }
}
