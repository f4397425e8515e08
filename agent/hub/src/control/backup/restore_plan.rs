//! The decision of what to restore from a backup.

use cluster::overlay_peers::backup::{Backup, BackupEntry, last_restore, restored_from};
use cluster::overlay_peers::{PeerRecord, PeerRecords, PeerSpec};
use kube::ResourceExt;
use mesh::map::Role;

#[derive(Debug, Default, PartialEq)]
pub struct RestorePlan {
    /// Nodes' records from an older backup or an etcd snapshot, which have been deleted since.
    pub obsolete: Vec<String>,
    pub nodes: Vec<(String, PeerSpec)>,
    /// These are written last, and so show that a restore was finished.
    pub hubs: Vec<(String, PeerSpec)>,
}

impl RestorePlan {
    /// What to write after a loss. Replicas may do so side by side or days apart, and the one with
    /// the newest backup prevails.
    pub fn new(backup: &Backup, live: &PeerRecords) -> Self {
        let mut plan = Self::default();
        if last_restore(live) > Some(backup.taken_at) {
            return plan;
        }
        let comparison = Comparison { backup, is_rolled_back: backup.is_rolled_back(live) };
        for (name, entry) in &backup.peers {
            let Some(spec) = comparison.spec_to_write(entry, live.get(name)) else { continue };
            let list = if spec.role == Role::Hub { &mut plan.hubs } else { &mut plan.nodes };
            list.push((name.clone(), spec.clone()));
        }
        for (name, record) in live {
            let is_node = record.spec.role == Role::Node;
            if is_node && !backup.peers.contains_key(name) && comparison.is_outdated(record) {
                plan.obsolete.push(name.clone());
            }
        }
        plan
    }
}

struct Comparison<'a> {
    backup: &'a Backup,
    is_rolled_back: bool,
}

impl Comparison<'_> {
    /// Whether the record has come from an older backup or from an etcd snapshot.
    fn is_outdated(&self, record: &PeerRecord) -> bool {
        let taken_at = self.backup.taken_at;
        let is_unchanged = record.metadata.generation == Some(1);
        let is_from_older_backup =
            is_unchanged && restored_from(record).is_some_and(|from| from < taken_at);
        let is_from_snapshot = self.is_rolled_back
            && record.creation_timestamp().is_some_and(|created| created.0 < taken_at);
        is_from_older_backup || is_from_snapshot
    }

    fn spec_to_write<'a>(
        &self,
        entry: &'a BackupEntry,
        record: Option<&'a PeerRecord>,
    ) -> Option<&'a PeerSpec> {
        let Some(record) = record else { return Some(&entry.peer) };
        let is_needed = if entry.is_of(record) {
            entry.is_later_than(record)
        } else if self.backup.missed_restore_of_hub(record) {
            // A hub keeps its own record current, so only the backup's time is corrected.
            return Some(&record.spec);
        } else if record.spec.role == Role::Hub {
            false
        } else if self.is_outdated(record) {
            record.spec != entry.peer
        } else {
            // A hub with no backup has enrolled it.
            restored_from(record).is_none() && entry.peer.revoked && !record.spec.revoked
        };
        if is_needed { Some(&entry.peer) } else { None }
    }
}
