//! A copy of the records as a hub last saw them, and how it shows that the cluster has lost some.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ipnet::Ipv4Net;
use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use mesh::map::Role;
use serde::{Deserialize, Serialize};

use super::restored::{last_restore, restored_from};
use crate::overlay_peers::peer::{PeerRecord, PeerRecords, PeerSpec};

/// A deletion that a loss follows within this time was the start of that loss.
pub const DELETION_WINDOW: SignedDuration = SignedDuration::from_secs(60);

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Backup {
    /// The time of its last change.
    pub taken_at: Timestamp,
    pub peers: BTreeMap<String, BackupEntry>,
    /// Addresses that no peer has now, and that their last owner's pods may still use.
    pub quarantined: BTreeMap<Ipv4Net, Quarantined>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BackupEntry {
    pub uid: String,
    /// An etcd snapshot brings an object back with its UID, and with a lower generation.
    #[serde(default)]
    pub generation: i64,
    pub peer: PeerSpec,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deleted_at: Option<Timestamp>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Quarantined {
    pub owner: String,
    pub since: Timestamp,
}

impl BackupEntry {
    /// Whether it is a copy of this very object, and not of an earlier one with its name.
    pub fn is_of(&self, record: &PeerRecord) -> bool {
        record.metadata.uid.as_ref() == Some(&self.uid)
    }

    pub fn is_later_than(&self, record: &PeerRecord) -> bool {
        self.is_of(record) && record.metadata.generation.unwrap_or_default() < self.generation
    }
}

impl Backup {
    /// Without those that have lately been deleted.
    pub fn present(&self) -> impl Iterator<Item = (&String, &BackupEntry)> {
        self.peers.iter().filter(|(_, entry)| entry.deleted_at.is_none())
    }

    /// A deleted record is an administrator's decision. That none is left is a loss.
    pub fn is_lost(&self, live: &PeerRecords) -> bool {
        self.present().next().is_some()
            && !self.present().any(|(name, _)| self.survives(name, live))
    }

    /// Whether etcd has been restored from a snapshot. `live` must have been listed after this
    /// backup was taken.
    pub fn is_rolled_back(&self, live: &PeerRecords) -> bool {
        self.present()
            .any(|(name, entry)| live.get(name).is_some_and(|record| entry.is_later_than(record)))
    }

    /// Whether the cluster has lost something that this backup has.
    pub fn is_ahead_of(&self, live: &PeerRecords) -> bool {
        self.is_lost(live)
            || self.is_rolled_back(live)
            || live.values().any(|record| self.missed_restore_of_hub(record))
    }

    pub fn awaits_restore(&self, live: &PeerRecords) -> bool {
        self.is_ahead_of(live) && last_restore(live) < Some(self.taken_at)
    }

    /// Whether it is a hub's record that another replica has restored from an older backup.
    pub fn missed_restore_of_hub(&self, record: &PeerRecord) -> bool {
        record.spec.role == Role::Hub
            && restored_from(record).is_some_and(|from| from < self.taken_at)
            && self.peers.get(&record.name_any()).is_some_and(|entry| !entry.is_of(record))
    }

    /// Changes whenever a node's record does.
    pub fn node_versions(&self) -> Vec<(String, i64)> {
        let nodes = self.present().filter(|(_, entry)| entry.peer.role == Role::Node);
        nodes.map(|(_, entry)| (entry.uid.clone(), entry.generation)).collect()
    }

    /// Whether the very object that was backed up is still there.
    pub fn survives(&self, name: &str, live: &PeerRecords) -> bool {
        self.peers.get(name).zip(live.get(name)).is_some_and(|(entry, record)| entry.is_of(record))
    }

    /// Whether it has all that `other` has, apart from times, in which replicas differ.
    pub fn covers(&self, other: &Self) -> bool {
        let same =
            |((name, ours), (other_name, theirs)): ((_, &BackupEntry), (_, &BackupEntry))| {
                name == other_name
                    && ours.uid == theirs.uid
                    && ours.generation == theirs.generation
                    && ours.peer == theirs.peer
                    && ours.deleted_at.is_some() == theirs.deleted_at.is_some()
            };
        self.peers.len() == other.peers.len()
            && self.peers.iter().zip(&other.peers).all(same)
            && other.quarantined.keys().all(|cidr| self.quarantined.contains_key(cidr))
    }

    /// Takes the records of the newer of the two. Either may have missed the start of a quarantine.
    ///
    /// A backup that agrees with a cluster which has lost records was taken after the loss. However
    /// new it is, it says nothing of what was lost.
    pub fn merge(&mut self, mut other: Self, live: &PeerRecords) {
        let is_from_after_loss = self.is_ahead_of(live) && !other.is_ahead_of(live);
        if other.taken_at > self.taken_at && !is_from_after_loss {
            std::mem::swap(self, &mut other);
        }
        let in_use = self
            .present()
            .flat_map(|(_, entry)| entry.peer.cidrs_in_use())
            .collect::<BTreeSet<_>>();
        for (cidr, quarantined) in other.quarantined {
            if !in_use.contains(&cidr) {
                self.quarantined.entry(cidr).or_insert(quarantined);
            }
        }
    }

    /// Says whether that changed anything.
    pub fn put(&mut self, record: &PeerRecord, now: Timestamp) -> bool {
        let name = record.name_any();
        let uid = record.uid().unwrap_or_default();
        let generation = record.metadata.generation.unwrap_or_default();
        let entry = BackupEntry { uid, generation, peer: record.spec.clone(), deleted_at: None };
        if self.peers.get(&name) == Some(&entry) {
            return false;
        }
        self.start_quarantine(&name, now);
        for cidr in entry.peer.cidrs_in_use() {
            self.quarantined.remove(&cidr);
        }
        self.peers.insert(name, entry);
        self.touch(now);
        true
    }

    /// For a record that a hub has emptied and deleted, which is never restored.
    pub fn discard(&mut self, name: &str, now: Timestamp) {
        self.start_quarantine(name, now);
        self.peers.remove(name);
        self.touch(now);
    }

    /// Follows the cluster. The caller has made sure that it is not a loss.
    pub fn update(&mut self, live: &PeerRecords, now: Timestamp) {
        let deleted: Vec<String> = self
            .present()
            .filter(|(name, _)| !live.contains_key(*name))
            .map(|(name, _)| name.clone())
            .collect();
        for name in deleted {
            self.start_quarantine(&name, now);
            self.peers.entry(name).and_modify(|entry| entry.deleted_at = Some(now));
            self.touch(now);
        }
        for record in live.values() {
            self.put(record, now);
        }
        self.peers.retain(|_, entry| entry.deleted_at.is_none_or(|at| now < at + DELETION_WINDOW));
    }

    pub fn end_quarantines(&mut self, length: Duration, now: Timestamp) {
        self.quarantined.retain(|_, entry| now < entry.since + length);
    }

    fn start_quarantine(&mut self, name: &str, now: Timestamp) {
        let Some(entry) = self.peers.get(name).filter(|entry| entry.deleted_at.is_none()) else {
            return;
        };
        for cidr in entry.peer.cidrs_in_use() {
            self.quarantined.insert(cidr, Quarantined { owner: name.to_owned(), since: now });
        }
    }

    /// A clock that is behind must not make a newer backup look older.
    fn touch(&mut self, now: Timestamp) {
        self.taken_at = now.max(self.taken_at + Duration::from_millis(1));
    }

    pub fn is_revoked(&self, name: &str) -> bool {
        self.peers.get(name).is_some_and(|entry| entry.deleted_at.is_none() && entry.peer.revoked)
    }

    /// The CIDRs of all enrolled peers but one.
    pub fn cidrs_of_others(&self, name: &str) -> BTreeSet<Ipv4Net> {
        let others = self.present().filter(|(other, _)| *other != name);
        others.flat_map(|(_, entry)| entry.peer.cidrs_in_use()).collect()
    }
}
