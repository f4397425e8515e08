//! Follows the records into the backup and the cache, and tells a loss of them from a deletion.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use cluster::failure_log::FailureLog;
use cluster::overlay_peers::backup::{Backup, BackupConfigMap, DELETION_WINDOW};
use cluster::overlay_peers::{PeerRecord, PeerRecords, PeerSpec, Records, explain};
use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use kube::ResourceExt;
use kube::api::{WatchEvent, WatchParams};
use model::{Problem, Result};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use super::restore::Restorer;
use crate::backoff::WatchBackoff;
use crate::control::ipam::Claims;
use crate::control::peer_cache::PeerCache;
use crate::control::records;
use crate::control::state_dir::StateDir;
use crate::live_config::LiveConfig;

/// The backup's name in the state directory.
pub const RECORDS_FILE: &str = "records.json";
/// Records are lost one by one, so a deletion is judged once no other has come for this long.
const DELETION_DEBOUNCE: Duration = Duration::from_secs(3);
/// Another replica's restore counts as over once it has written no record for this long.
const RESTORE_PAUSE: Duration = Duration::from_secs(3);
/// The server ends a watch after 290 s, so one that lasts longer has lost its connection.
const WATCH_TIMEOUT: Duration = Duration::from_secs(300);
const IN_SYNC_TIMEOUT: Duration = Duration::from_secs(60);

pub struct RecordSync {
    own_name: String,
    records: Records,
    claims: Arc<Claims>,
    peers: Arc<PeerCache>,
    state_dir: StateDir,
    config: LiveConfig,
    backup: watch::Sender<Backup>,
    state: watch::Sender<SyncState>,
    /// Marked when the records can be followed again after a loss or an outage.
    recovered: watch::Sender<()>,
}

#[derive(Default)]
struct SyncState {
    /// The records are lost, or cannot be read.
    unavailable: bool,
    /// Deletions that have not been judged yet.
    pending_deletions: BTreeSet<String>,
}

impl RecordSync {
    /// Restores the records if they were lost while this hub was not running.
    pub async fn start(
        own_name: &str,
        records: &Records,
        claims: &Arc<Claims>,
        peers: &Arc<PeerCache>,
        state_dir: &StateDir,
        config: &LiveConfig,
    ) -> Result<Self> {
        let sync = Self {
            own_name: own_name.to_owned(),
            records: records.clone(),
            claims: claims.clone(),
            peers: peers.clone(),
            state_dir: state_dir.clone(),
            config: config.clone(),
            backup: watch::Sender::new(state_dir.load(RECORDS_FILE).unwrap_or_default()),
            state: watch::Sender::default(),
            recovered: watch::Sender::default(),
        };
        sync.merge_config_map().await?;
        sync.resync().await?;
        Ok(sync)
    }

    /// For a hub that is starting. Its own record may be gone because it had been retired.
    pub async fn resync(&self) -> Result<()> {
        self.reconcile(Backup::is_ahead_of).await.map(drop)
    }

    pub async fn run(&self) {
        let is_lost = |backup: &Backup, live: &PeerRecords| {
            self.lacks_own_record(backup, live) || backup.is_rolled_back(live)
        };
        let mut failures = FailureLog::default();
        let mut backoff = WatchBackoff::default();
        loop {
            let followed = async {
                let version = self.reconcile(is_lost).await?;
                failures.report_first(Ok(()));
                self.watch(&version).await
            };
            if let Err(problem) = followed.await {
                self.state.send_modify(|state| state.unavailable = true);
                let what = "cannot follow the cluster's records, and going on with the last";
                failures.report_first(Err(problem.during(what)));
            }
            sleep(backoff.next().unwrap_or_default()).await;
        }
    }

    /// Every watch has to list again at each of these. If etcd has been restored, it would wait in
    /// silence at a resource version that lies in the future.
    pub fn recoveries(&self) -> watch::Receiver<()> {
        self.recovered.subscribe()
    }

    /// Runs a task that watches the cluster, and starts it anew after each recovery.
    pub async fn restart_after_recovery(&self, task: impl AsyncFn()) {
        let mut recovered = self.recoveries();
        loop {
            tokio::select! {
                () = task() => return,
                _ = recovered.changed() => {}
            }
        }
    }

    /// Hold it across no `await`.
    pub fn backup(&self) -> watch::Ref<'_, Backup> {
        self.backup.borrow()
    }

    pub(super) fn backup_changes(&self) -> watch::Receiver<Backup> {
        self.backup.subscribe()
    }

    pub(super) fn is_available(&self) -> bool {
        !self.state.borrow().unavailable
    }

    pub fn is_in_sync(&self) -> bool {
        let state = self.state.borrow();
        !state.unavailable && state.pending_deletions.is_empty()
    }

    /// An enrolment during a loss could give out an address twice, or overlook a revocation.
    pub async fn until_in_sync_for(&self, name: &str) -> Result<()> {
        let mut state = self.state.subscribe();
        let in_sync = state.wait_for(|state| {
            !state.unavailable
                && !state.pending_deletions.contains(name)
                && !state.pending_deletions.contains(&self.own_name)
        });
        timeout(IN_SYNC_TIMEOUT, in_sync).await.map(drop).map_err(|_| {
            Problem::new(
                "the hub enrols nobody for now",
                "its records are lost, or cannot be read",
                "`nodegraft hub check` says what to do.",
            )
        })
    }

    /// Fails for a list that shows a loss, of which the watch may not have told yet.
    pub fn check_not_lost(&self, live: &PeerRecords) -> Result<()> {
        if self.lacks_own_record(&self.backup(), live) {
            return Err(records::lost().transient());
        }
        Ok(())
    }

    pub async fn restore_quarantine(&self) -> Result<()> {
        let backup = self.backup().clone();
        self.restorer(&backup).restore_quarantine().await
    }

    fn restorer<'a>(&'a self, backup: &'a Backup) -> Restorer<'a> {
        Restorer { records: &self.records, claims: &self.claims, backup }
    }

    /// Gives the records too. They are listed last, so that no backup is newer than the list.
    async fn merge_config_map(&self) -> Result<PeerRecords> {
        let shared = BackupConfigMap::new(self.records.client.clone()).load().await?;
        let live = self.records.list().await?;
        self.backup.send_modify(|backup| {
            if let Some(shared) = shared {
                backup.merge(shared, &live);
            }
            backup.end_quarantines(self.config.current().quarantine, Timestamp::now());
        });
        Ok(live)
    }

    /// Nobody deletes the record of a hub that is running, except along with all the others.
    fn lacks_own_record(&self, backup: &Backup, live: &PeerRecords) -> bool {
        backup.present().any(|(name, _)| *name == self.own_name)
            && !backup.survives(&self.own_name, live)
    }

    /// Lists the records, restores them if they are lost, and gives the version to watch from.
    async fn reconcile(&self, is_lost: impl Fn(&Backup, &PeerRecords) -> bool) -> Result<String> {
        let (mut live, mut version) = self.records.list_with_version().await?;
        if is_lost(&self.backup(), &live) {
            self.state.send_modify(|state| state.unavailable = true);
            (live, version) = self.restore().await?;
        }
        let now = Timestamp::now();
        self.backup.send_modify(|backup| {
            backup.update(&live, now);
            backup.end_quarantines(self.config.current().quarantine, now);
        });
        self.peers.replace_all(&live);
        if self.state.send_replace(SyncState::default()).unavailable {
            self.recovered.send_replace(());
        }
        Ok(version)
    }

    /// Gives the records as they are afterwards, with their version.
    async fn restore(&self) -> Result<(PeerRecords, String)> {
        let own = self.backup().peers.get(&self.own_name).cloned();
        self.state_dir.check_cluster().await?;
        let live = self.merge_config_map().await?;
        let backup = self.backup().clone();
        let restorer = self.restorer(&backup);
        restorer.restore(&live).await?;
        let (live, version) = self.list_once_restored(&backup).await?;
        match own {
            // A newer backup, from which another replica has restored, may lack this hub.
            Some(own) if !live.contains_key(&self.own_name) => {
                restorer.create(&self.own_name, &own.peer).await?;
                self.records.list_with_version().await
            }
            _ => Ok((live, version)),
        }
    }

    /// A replica with a newer backup may still be writing, and what it has not reached yet would look
    /// deleted. So while something is missing, this waits for the records to stop coming.
    async fn list_once_restored(&self, backup: &Backup) -> Result<(PeerRecords, String)> {
        let mut earlier_count = None;
        loop {
            let (live, version) = self.records.list_with_version().await?;
            let is_whole = backup.present().all(|(name, _)| live.contains_key(name));
            if is_whole || earlier_count.replace(live.len()) >= Some(live.len()) {
                return Ok((live, version));
            }
            sleep(RESTORE_PAUSE).await;
        }
    }

    /// Returns when the records are to be listed again.
    async fn watch(&self, version: &str) -> Result<()> {
        let has_deletions = self.backup().peers.values().any(|entry| entry.deleted_at.is_some());
        let length = if has_deletions { DELETION_WINDOW.unsigned_abs() } else { WATCH_TIMEOUT };
        let end = Instant::now() + length;
        let params = WatchParams::default();
        let mut events = self.records.api.watch(&params, version).await.map_err(explain)?.boxed();
        let mut judge_deletions_at = None;
        while let Ok(event) = timeout_at(judge_deletions_at.unwrap_or(end), events.try_next()).await
        {
            match event.map_err(explain)? {
                Some(WatchEvent::Added(record) | WatchEvent::Modified(record)) => {
                    self.apply(&record)
                }
                Some(WatchEvent::Deleted(record)) if was_emptied_by_a_hub(&record) => {
                    let name = record.name_any();
                    self.backup.send_modify(|backup| backup.discard(&name, Timestamp::now()));
                    self.peers.remove(&name);
                }
                Some(WatchEvent::Deleted(record)) => {
                    self.state.send_modify(|state| {
                        state.pending_deletions.insert(record.name_any());
                    });
                    judge_deletions_at = Some(Instant::now() + DELETION_DEBOUNCE);
                }
                Some(WatchEvent::Bookmark(_)) => {}
                Some(WatchEvent::Error(_)) | None => break,
            }
        }
        if let Some(time) = judge_deletions_at {
            sleep_until(time).await;
        }
        Ok(())
    }

    fn apply(&self, record: &PeerRecord) {
        let name = record.name_any();
        // It replaces one that may have been lost, and must not displace that from the backup.
        if self.state.borrow().pending_deletions.contains(&name) {
            return;
        }
        self.backup.send_if_modified(|backup| backup.put(record, Timestamp::now()));
        self.peers.insert(&name, &record.spec);
    }
}

fn was_emptied_by_a_hub(record: &PeerRecord) -> bool {
    record.spec == PeerSpec::blank(record.spec.role)
}
