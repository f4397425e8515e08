//! Follows the records, keeps their backup, and tells a loss of them from a deletion. Nodes hear
//! nothing of a loss: the switchboard goes on with what it has until the records are back.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use ipnet::Ipv4Net;
use jiff::Timestamp;
use kube::ResourceExt;
use kube::api::{WatchEvent, WatchParams};
use model::{Problem, Result};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use crate::api::{Pauses, explain};
use crate::claims::Claims;
use crate::restore::Restorer;
use crate::storage::{Disk, RECORDS_FILE};
use crate::switchboard::Switchboard;
use cluster::overlay_peers::backup::{Backup, BackupConfigMap, DELETION_WINDOW};
use cluster::overlay_peers::{PeerRecord, PeerRecords, PeerSpec, Records};

/// Records are lost one by one, so a deletion is judged once no other has come for this long.
const QUIET: Duration = Duration::from_secs(3);
/// The server ends a watch after 290 s, so one that lasts longer has lost its connection.
const LONGEST_WATCH: Duration = Duration::from_secs(300);
/// How often the ConfigMap is written at most, and looked at at least.
const SHARING_PAUSE: Duration = Duration::from_secs(2);
const SHARING_PERIOD: Duration = Duration::from_secs(30);

pub struct Keeper<'a> {
    own_name: &'a str,
    records: &'a Records,
    claims: &'a Claims,
    board: &'a Switchboard,
    quarantine: Duration,
    disk: Disk,
    shared: BackupConfigMap,
    backup: watch::Sender<Backup>,
    doubts: watch::Sender<Doubts>,
    /// Marked when the records can be followed again after a loss or an outage.
    recovered: watch::Sender<()>,
}

#[derive(Default)]
struct Doubts {
    /// The records are lost, or cannot be seen.
    about_all: bool,
    /// Deletions that have not been judged yet.
    deleted: BTreeSet<String>,
}

impl<'a> Keeper<'a> {
    /// Restores the records if they were lost while this hub was not running.
    pub async fn start(
        own_name: &'a str,
        records: &'a Records,
        claims: &'a Claims,
        board: &'a Switchboard,
        quarantine: Duration,
        disk: Disk,
    ) -> Result<Self> {
        let keeper = Self {
            own_name,
            records,
            claims,
            board,
            quarantine,
            shared: BackupConfigMap::new(records.client.clone()),
            backup: watch::Sender::new(disk.load(RECORDS_FILE).unwrap_or_default()),
            disk,
            doubts: watch::Sender::default(),
            recovered: watch::Sender::default(),
        };
        keeper.merge_shared_backup().await?;
        keeper.refresh().await?;
        Ok(keeper)
    }

    /// For a hub that is starting. Its own record may be gone because it had been retired.
    pub async fn refresh(&self) -> Result<()> {
        self.reconcile(Backup::is_ahead_of).await.map(drop)
    }

    pub async fn serve(&self) {
        tokio::join!(self.follow(), self.save_to_disk(), self.save_to_cluster(), self.checkpoint());
    }

    /// Runs a task that watches the cluster, and starts it anew after each recovery. If etcd has been
    /// restored, its watch would wait in silence at a resource version that lies in the future.
    pub async fn restarting(&self, task: impl AsyncFn()) {
        let mut recovered = self.recovered.subscribe();
        loop {
            tokio::select! {
                () = task() => return,
                _ = recovered.changed() => {}
            }
        }
    }

    pub fn is_certain(&self) -> bool {
        let doubts = self.doubts.borrow();
        !doubts.about_all && doubts.deleted.is_empty()
    }

    /// An enrolment during a loss could give out an address twice, or overlook a revocation.
    pub async fn until_certain_of(&self, name: &str) -> Result<()> {
        let mut doubts = self.doubts.subscribe();
        let certain = doubts.wait_for(|doubts| {
            !doubts.about_all
                && !doubts.deleted.contains(name)
                && !doubts.deleted.contains(self.own_name)
        });
        timeout(Duration::from_secs(60), certain).await.map(drop).map_err(|_| {
            Problem::new(
                "the hub enrols nobody for now",
                "its records are lost, or cannot be read",
                "`nodegraft hub check` says what to do.",
            )
        })
    }

    pub fn knows_as_revoked(&self, name: &str) -> bool {
        let backup = self.backup.borrow();
        backup.peers.get(name).is_some_and(|entry| entry.deleted_at.is_none() && entry.peer.revoked)
    }

    /// These are taken even if their claims are lost.
    pub fn cidrs_of_others(&self, name: &str) -> BTreeSet<Ipv4Net> {
        self.backup.borrow().cidrs_of_others(name)
    }

    pub async fn restore_quarantine(&self) -> Result<()> {
        let backup = self.backup.borrow().clone();
        self.restorer(&backup).restore_quarantine().await
    }

    fn restorer<'b>(&'b self, backup: &'b Backup) -> Restorer<'b> {
        Restorer { records: self.records, claims: self.claims, backup }
    }

    /// Gives the records too. They are listed last, so that no backup is newer than the list.
    async fn merge_shared_backup(&self) -> Result<PeerRecords> {
        let shared = self.shared.load().await?;
        let live = self.records.list().await?;
        if let Some(shared) = shared {
            self.backup.send_modify(|backup| backup.merge(shared, &live));
        }
        let now = Timestamp::now();
        self.backup.send_modify(|backup| backup.end_quarantines(self.quarantine, now));
        Ok(live)
    }

    /// Nobody deletes the record of a hub that is running, except along with all the others.
    fn lacks_own_record(&self, backup: &Backup, live: &PeerRecords) -> bool {
        backup.present().any(|(name, _)| name == self.own_name)
            && !backup.survives(self.own_name, live)
    }

    /// Lists the records, restores them if they are lost, and gives the version to watch from.
    async fn reconcile(&self, is_lost: impl Fn(&Backup, &PeerRecords) -> bool) -> Result<String> {
        let (mut live, mut version) = self.records.list_with_version().await?;
        if is_lost(&self.backup.borrow(), &live) {
            self.doubts.send_modify(|doubts| doubts.about_all = true);
            let own = self.backup.borrow().peers.get(self.own_name).cloned();
            self.disk.check_cluster().await?;
            live = self.merge_shared_backup().await?;
            let backup = self.backup.borrow().clone();
            self.restorer(&backup).restore(&live).await?;
            (live, version) = self.records.list_with_version().await?;
            // A newer backup, from which another replica has restored, may lack this hub.
            if let Some(own) = own
                && !live.contains_key(self.own_name)
            {
                self.restorer(&backup).create(self.own_name, &own.peer).await?;
                (live, version) = self.records.list_with_version().await?;
            }
        }
        let now = Timestamp::now();
        self.backup.send_modify(|backup| {
            backup.update(&live, now);
            backup.end_quarantines(self.quarantine, now);
        });
        for name in self.board.known_names().iter().filter(|name| !live.contains_key(*name)) {
            self.board.record(name, None);
        }
        for (name, record) in &live {
            self.board.record(name, Some(&record.spec));
        }
        if self.doubts.send_replace(Doubts::default()).about_all {
            self.recovered.send_replace(());
        }
        Ok(version)
    }

    async fn follow(&self) {
        let mut pauses = Pauses::default();
        let mut failing = false;
        loop {
            let followed = async {
                let is_lost = |backup: &Backup, live: &PeerRecords| {
                    self.lacks_own_record(backup, live) || backup.is_rolled_back(live)
                };
                let version = self.reconcile(is_lost).await?;
                failing = false;
                self.watch(&version).await
            };
            if let Err(problem) = followed.await {
                self.doubts.send_modify(|doubts| doubts.about_all = true);
                if !std::mem::replace(&mut failing, true) {
                    let what = "cannot follow the cluster's records, and going on with the last";
                    tracing::warn!("{}", problem.during(what).one_line());
                }
            }
            sleep(pauses.next().unwrap_or_default()).await;
        }
    }

    /// Returns when the records are to be listed again.
    async fn watch(&self, version: &str) -> Result<()> {
        let has_deletions =
            self.backup.borrow().peers.values().any(|entry| entry.deleted_at.is_some());
        let length = if has_deletions { DELETION_WINDOW.unsigned_abs() } else { LONGEST_WATCH };
        let end = Instant::now() + length;
        let options = WatchParams::default();
        let mut events = self.records.api.watch(&options, version).await.map_err(explain)?.boxed();
        let mut quiet_at = None;
        while let Ok(event) = timeout_at(quiet_at.unwrap_or(end), events.try_next()).await {
            match event.map_err(explain)? {
                Some(WatchEvent::Added(record) | WatchEvent::Modified(record)) => {
                    self.take(&record)
                }
                Some(WatchEvent::Deleted(record))
                    if record.spec == PeerSpec::blank(record.spec.role) =>
                {
                    let name = record.name_any();
                    self.backup.send_modify(|backup| backup.discard(&name, Timestamp::now()));
                    self.board.record(&name, None);
                }
                Some(WatchEvent::Deleted(record)) => {
                    self.doubts.send_modify(|doubts| _ = doubts.deleted.insert(record.name_any()));
                    quiet_at = Some(Instant::now() + QUIET);
                }
                Some(WatchEvent::Bookmark(_)) => {}
                Some(WatchEvent::Error(_)) | None => break,
            }
        }
        if let Some(quiet_at) = quiet_at {
            sleep_until(quiet_at).await;
        }
        Ok(())
    }

    fn take(&self, record: &PeerRecord) {
        let name = record.name_any();
        // It replaces one that may have been lost, and must not displace that from the backup.
        if self.doubts.borrow().deleted.contains(&name) {
            return;
        }
        self.backup.send_if_modified(|backup| backup.put(record, Timestamp::now()));
        self.board.record(&name, Some(&record.spec));
    }

    /// Raises the generation of this hub's record after each change to the nodes'. Otherwise a
    /// record that is younger than a restored etcd snapshot would look as if it had been deleted.
    async fn checkpoint(&self) {
        let mut changes = self.backup.subscribe();
        let mut covered = changes.borrow_and_update().node_versions();
        loop {
            let _ = timeout(SHARING_PERIOD, changes.changed()).await;
            let versions = changes.borrow_and_update().node_versions();
            if versions == covered || !self.is_certain() {
                continue;
            }
            let checkpoint = Some(Timestamp::now());
            match self.records.update(self.own_name, |hub| PeerSpec { checkpoint, ..hub }).await {
                Ok(()) => covered = versions,
                Err(problem) => tracing::debug!("{}", problem.one_line()),
            }
            sleep(SHARING_PAUSE).await;
        }
    }

    async fn save_to_disk(&self) {
        let mut changes = self.backup.subscribe();
        let mut saved = None;
        let mut knew_cluster = false;
        loop {
            let backup = changes.borrow_and_update().clone();
            let knows_cluster = self.disk.knows_cluster();
            if saved.as_ref() != Some(&backup) || knew_cluster != knows_cluster {
                knew_cluster = knows_cluster;
                let disk = self.disk.clone();
                let save = move || disk.save(RECORDS_FILE, &backup).map(|()| backup);
                match artifacts::blocking(save).await {
                    Ok(backup) => saved = Some(backup),
                    Err(problem) => tracing::warn!("{}", problem.one_line()),
                }
                // Changes come in bursts.
                sleep(Duration::from_millis(200)).await;
            }
            let _ = changes.changed().await;
        }
    }

    /// For a hub that stops, so that the last moment's changes are not missed.
    pub fn save_now(&self) -> Result<()> {
        self.disk.save(RECORDS_FILE, &*self.backup.borrow())
    }

    async fn save_to_cluster(&self) {
        let mut changes = self.backup.subscribe();
        let mut failing = false;
        loop {
            let backup = changes.borrow_and_update().clone();
            if !self.doubts.borrow().about_all {
                let saved = self.shared.save(&backup).await;
                let was_failing = std::mem::replace(&mut failing, saved.is_err());
                if let Err(problem) = saved
                    && !was_failing
                {
                    let what = "the records are backed up on this hub's disk alone";
                    tracing::warn!("{}", problem.during(what).one_line());
                }
            }
            sleep(SHARING_PAUSE).await;
            let _ = timeout(SHARING_PERIOD, changes.changed()).await;
        }
    }
}
