//! A hub's backup of the `OverlayPeer` records, and the decision of what to restore from it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ipnet::Ipv4Net;
use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use mesh::map::Role;
use serde::{Deserialize, Serialize};

use crate::api::Record;
use crate::records::Peer;

/// On a restored record: when the backup that it came from was taken.
pub const RESTORED_FROM: &str = "nodegraft.io/restored-from";
/// A deletion that a loss follows within this time was the start of that loss.
pub const DELETION_WINDOW: SignedDuration = SignedDuration::from_secs(60);

/// The records in the cluster, by name.
pub type Live = BTreeMap<String, Record<Peer>>;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Backup {
    /// The time of its last change.
    pub taken_at: Timestamp,
    pub peers: BTreeMap<String, Entry>,
    /// Addresses that no peer has now, and that their last owner's pods may still use.
    pub quarantined: BTreeMap<Ipv4Net, Quarantined>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    pub uid: String,
    pub peer: Peer,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deleted_at: Option<Timestamp>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Quarantined {
    pub owner: String,
    pub since: Timestamp,
}

#[derive(Debug, Default, PartialEq)]
pub struct Restoration {
    /// Records that a hub has restored from an older backup, and that this one does not have.
    pub obsolete: Vec<String>,
    pub nodes: Vec<(String, Peer)>,
    /// These are written last, and so show that a restoration was finished.
    pub hubs: Vec<(String, Peer)>,
}

impl Entry {
    pub fn is(&self, record: &Record<Peer>) -> bool {
        record.metadata.uid.as_ref() == Some(&self.uid)
    }
}

fn restored_from(record: &Record<Peer>) -> Option<Timestamp> {
    record.annotations().get(RESTORED_FROM)?.parse().ok()
}

pub fn ends_a_restoration(record: &Record<Peer>) -> bool {
    record.spec.role == Role::Hub && restored_from(record).is_some()
}

impl Backup {
    /// Without those that have lately been deleted.
    pub fn present(&self) -> impl Iterator<Item = (&String, &Entry)> {
        self.peers.iter().filter(|(_, entry)| entry.deleted_at.is_none())
    }

    /// A deleted record is an administrator's decision. That none is left is a loss.
    pub fn is_lost(&self, live: &Live) -> bool {
        self.present().next().is_some()
            && !self.present().any(|(name, _)| self.survives(name, live))
    }

    /// Whether the very object that was backed up is still there.
    pub fn survives(&self, name: &str, live: &Live) -> bool {
        self.peers.get(name).zip(live.get(name)).is_some_and(|(entry, record)| entry.is(record))
    }

    /// Whether it has all that `other` has, apart from times, in which replicas differ.
    pub fn covers(&self, other: &Self) -> bool {
        let same = |((name, ours), (other_name, theirs)): ((_, &Entry), (_, &Entry))| {
            name == other_name
                && ours.uid == theirs.uid
                && ours.peer == theirs.peer
                && ours.deleted_at.is_some() == theirs.deleted_at.is_some()
        };
        self.peers.len() == other.peers.len()
            && self.peers.iter().zip(&other.peers).all(same)
            && other.quarantined.keys().all(|range| self.quarantined.contains_key(range))
    }

    /// Takes the records of the newer of the two. Either may have missed the start of a quarantine.
    pub fn merge(&mut self, mut other: Self) {
        if other.taken_at > self.taken_at {
            std::mem::swap(self, &mut other);
        }
        let in_use = self
            .present()
            .flat_map(|(_, entry)| entry.peer.ranges_in_use())
            .collect::<BTreeSet<_>>();
        for (range, quarantined) in other.quarantined {
            if !in_use.contains(&range) {
                self.quarantined.entry(range).or_insert(quarantined);
            }
        }
    }

    /// Says whether that changed anything.
    pub fn put(&mut self, record: &Record<Peer>, now: Timestamp) -> bool {
        let name = record.name_any();
        let uid = record.uid().unwrap_or_default();
        let entry = Entry { uid, peer: record.spec.clone(), deleted_at: None };
        if self.peers.get(&name) == Some(&entry) {
            return false;
        }
        self.start_quarantine(&name, now);
        for range in entry.peer.ranges_in_use() {
            self.quarantined.remove(&range);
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

    /// Takes the cluster's word. The caller has made sure that it is not a loss.
    pub fn update(&mut self, live: &Live, now: Timestamp) {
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
        self.quarantined.retain(|_, range| now < range.since + length);
    }

    fn start_quarantine(&mut self, name: &str, now: Timestamp) {
        let Some(entry) = self.peers.get(name).filter(|entry| entry.deleted_at.is_none()) else {
            return;
        };
        for range in entry.peer.ranges_in_use() {
            self.quarantined.insert(range, Quarantined { owner: name.to_owned(), since: now });
        }
    }

    /// A clock that is behind must not make a newer backup look older.
    fn touch(&mut self, now: Timestamp) {
        self.taken_at = now.max(self.taken_at + Duration::from_millis(1));
    }

    /// What to write after a loss. Replicas may do so side by side or days apart, and the one with
    /// the newest backup has the last word.
    pub fn restoration(&self, live: &Live) -> Restoration {
        let finished_from_newer = |record: &Record<Peer>| {
            ends_a_restoration(record) && restored_from(record) > Some(self.taken_at)
        };
        if live.values().any(finished_from_newer) {
            return Restoration::default();
        }
        let is_outdated = |record: &Record<Peer>| {
            let unchanged_since = record.metadata.generation == Some(1);
            unchanged_since && restored_from(record).is_some_and(|from| from < self.taken_at)
        };
        let is_needed = |name: &String, entry: &Entry| match live.get(name) {
            None => true,
            Some(record) if entry.is(record) || record.spec == entry.peer => false,
            Some(record) if restored_from(record).is_some() => is_outdated(record),
            // A hub with no backup has enrolled it.
            Some(record) => entry.peer.revoked && !record.spec.revoked,
        };
        let (hubs, nodes) = self
            .peers
            .iter()
            .filter(|(name, entry)| is_needed(name, entry))
            .map(|(name, entry)| (name.clone(), entry.peer.clone()))
            .partition(|(_, peer)| peer.role == Role::Hub);
        let obsolete = live
            .iter()
            .filter(|(name, record)| !self.peers.contains_key(*name) && is_outdated(record))
            .map(|(name, _)| name.clone())
            .collect();
        Restoration { obsolete, nodes, hubs }
    }

    /// The ranges of all enrolled peers but one.
    pub fn ranges_of_others(&self, name: &str) -> BTreeSet<Ipv4Net> {
        let others = self.present().filter(|(other, _)| *other != name);
        others.flat_map(|(_, entry)| entry.peer.ranges_in_use()).collect()
    }
}

#[cfg(test)]
mod tests {
    use mesh::map::Key;

    use super::*;
    use crate::api::resource;

    fn second(number: i64) -> Timestamp {
        Timestamp::from_second(number).unwrap()
    }

    fn record(name: &str, uid: &str, number: u8) -> Record<Peer> {
        let role = if name.starts_with("hub.") { Role::Hub } else { Role::Node };
        let peer = Peer {
            key: Some(Key([number; 32])),
            address: Some([10, 0, 0, number].into()),
            ..Peer::blank(role)
        };
        let mut record = Record::new(name, &resource("OverlayPeer"), peer);
        record.metadata.uid = Some(uid.into());
        record.metadata.generation = Some(1);
        record
    }

    fn revoked(mut record: Record<Peer>) -> Record<Peer> {
        record.spec.revoked = true;
        record.spec.key = None;
        record
    }

    fn restored(mut record: Record<Peer>, from: i64) -> Record<Peer> {
        record.annotations_mut().insert(RESTORED_FROM.into(), second(from).to_string());
        record
    }

    fn live(records: impl IntoIterator<Item = Record<Peer>>) -> Live {
        records.into_iter().map(|record| (record.name_any(), record)).collect()
    }

    /// Taken at about second 100.
    fn backup() -> Backup {
        let mut backup = Backup::default();
        let records = [record("a", "1", 1), revoked(record("b", "2", 2)), record("hub.x", "3", 3)];
        backup.update(&live(records), second(100));
        backup
    }

    fn names(records: &[(String, Peer)]) -> Vec<&str> {
        records.iter().map(|(name, _)| name.as_str()).collect()
    }

    #[test]
    fn it_is_a_loss_only_when_no_object_is_left() {
        assert!(backup().is_lost(&Live::new()));
        assert!(backup().is_lost(&live([record("a", "new", 1), record("c", "4", 4)])));
        assert!(!backup().is_lost(&live([record("hub.x", "3", 3)])));
        assert!(!Backup::default().is_lost(&Live::new()));
    }

    #[test]
    fn a_deletion_is_undone_only_if_a_loss_follows_soon() {
        let mut backup = backup();
        let rest = live([record("hub.x", "3", 3)]);
        backup.update(&rest, second(200));
        assert_eq!(names(&backup.restoration(&Live::new()).nodes), ["a", "b"]);
        backup.update(&rest, second(260));
        let restoration = backup.restoration(&Live::new());
        assert!(restoration.nodes.is_empty());
        assert_eq!(names(&restoration.hubs), ["hub.x"]);
    }

    #[test]
    fn a_revocation_beats_an_enrolment_by_a_hub_that_knew_nothing() {
        let restoration = backup().restoration(&live([record("a", "8", 8), record("b", "9", 9)]));
        assert_eq!(names(&restoration.nodes), ["b"]);
        assert!(restoration.nodes[0].1.revoked);
    }

    #[test]
    fn an_older_backup_adds_nothing_to_a_finished_restoration() {
        let finished = live([restored(record("hub.y", "7", 7), 500)]);
        assert_eq!(backup().restoration(&finished), Restoration::default());
        let unfinished = live([restored(record("a", "8", 8), 500)]);
        assert_eq!(names(&backup().restoration(&unfinished).nodes), ["b"]);
    }

    #[test]
    fn a_newer_backup_corrects_what_an_older_one_restored() {
        let mut changed_since = restored(record("a", "7", 7), 50);
        changed_since.metadata.generation = Some(2);
        let stale = [record("b", "8", 2), record("c", "9", 9)].map(|record| restored(record, 50));
        let restoration = backup().restoration(&live(stale.into_iter().chain([changed_since])));
        assert_eq!(names(&restoration.nodes), ["b"]);
        assert_eq!(restoration.obsolete, ["c"]);
    }

    #[test]
    fn the_addresses_of_a_revoked_node_stay_in_quarantine_for_their_time() {
        let mut backup = backup();
        assert!(backup.quarantined.is_empty());
        backup.put(&revoked(record("a", "1", 1)), second(200));
        let range: Ipv4Net = "10.0.0.1/32".parse().unwrap();
        backup.end_quarantines(Duration::from_secs(60), second(259));
        assert_eq!(backup.quarantined[&range].owner, "a");
        backup.end_quarantines(Duration::from_secs(60), second(260));
        assert!(backup.quarantined.is_empty());
    }

    #[test]
    fn a_merge_keeps_the_newer_records_and_the_quarantines_of_both() {
        let mut older = backup();
        older.put(&record("c", "4", 4), second(150));
        older.put(&revoked(record("c", "4", 4)), second(151));
        let mut newer = backup();
        newer.put(&revoked(record("c", "4", 4)), second(152));
        assert!(!newer.covers(&older));
        for (mut merged, other) in [(older.clone(), newer.clone()), (newer.clone(), older.clone())]
        {
            merged.merge(other);
            assert_eq!(merged.taken_at, newer.taken_at);
            assert!(merged.covers(&older));
        }
    }

    #[test]
    fn a_change_is_newer_even_by_a_clock_that_is_behind() {
        let mut changed = backup();
        changed.put(&revoked(record("a", "1", 1)), second(5));
        assert!(changed.taken_at > backup().taken_at);
    }
}
