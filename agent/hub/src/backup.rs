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
const PROVISIONAL_FOR: SignedDuration = SignedDuration::from_hours(1);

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
    /// An etcd snapshot brings an object back with its UID, and with a lower generation.
    #[serde(default)]
    pub generation: i64,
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
    /// Nodes' records from an older backup or an etcd snapshot, which have been deleted since.
    pub obsolete: Vec<String>,
    pub nodes: Vec<(String, Peer)>,
    /// These are written last, and so show that a restoration was finished.
    pub hubs: Vec<(String, Peer)>,
}

impl Entry {
    pub fn is(&self, record: &Record<Peer>) -> bool {
        record.metadata.uid.as_ref() == Some(&self.uid)
    }

    fn is_later_than(&self, record: &Record<Peer>) -> bool {
        self.is(record) && record.metadata.generation.unwrap_or_default() < self.generation
    }
}

fn restored_from(record: &Record<Peer>) -> Option<Timestamp> {
    record.annotations().get(RESTORED_FROM)?.parse().ok()
}

/// The time of the newest backup from which a restoration was finished.
fn last_restoration(live: &Live) -> Option<Timestamp> {
    live.values().filter(|record| record.spec.role == Role::Hub).filter_map(restored_from).max()
}

/// Whether the record may be out of date: it was lately restored, and has not been changed since.
/// A replica with a newer backup, or an administrator, gets that time to correct it.
pub fn is_provisional(record: &Record<Peer>, now: Timestamp) -> bool {
    restored_from(record).is_some()
        && record.metadata.generation == Some(1)
        && record.creation_timestamp().is_some_and(|created| now < created.0 + PROVISIONAL_FOR)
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

    /// Whether etcd has been restored from a snapshot. `live` must have been listed after this
    /// backup was taken.
    pub fn is_rolled_back(&self, live: &Live) -> bool {
        self.present().any(|(name, entry)| live.get(name).is_some_and(|r| entry.is_later_than(r)))
    }

    /// Whether the cluster has lost something that this backup has.
    pub fn is_ahead_of(&self, live: &Live) -> bool {
        self.is_lost(live)
            || self.is_rolled_back(live)
            || live.values().any(|record| self.missed_restoration_of_hub(record))
    }

    pub fn awaits_restoration(&self, live: &Live) -> bool {
        self.is_ahead_of(live) && last_restoration(live) < Some(self.taken_at)
    }

    /// Whether it is a hub's record that another replica has restored from an older backup.
    fn missed_restoration_of_hub(&self, record: &Record<Peer>) -> bool {
        record.spec.role == Role::Hub
            && restored_from(record).is_some_and(|from| from < self.taken_at)
            && self.peers.get(&record.name_any()).is_some_and(|entry| !entry.is(record))
    }

    /// Changes whenever a node's record does.
    pub fn node_versions(&self) -> Vec<(String, i64)> {
        let nodes = self.present().filter(|(_, entry)| entry.peer.role == Role::Node);
        nodes.map(|(_, entry)| (entry.uid.clone(), entry.generation)).collect()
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
                && ours.generation == theirs.generation
                && ours.peer == theirs.peer
                && ours.deleted_at.is_some() == theirs.deleted_at.is_some()
        };
        self.peers.len() == other.peers.len()
            && self.peers.iter().zip(&other.peers).all(same)
            && other.quarantined.keys().all(|range| self.quarantined.contains_key(range))
    }

    /// Takes the records of the newer of the two. Either may have missed the start of a quarantine.
    ///
    /// A backup that agrees with a cluster which has lost records was taken after the loss. However
    /// new it is, it says nothing of what was lost.
    pub fn merge(&mut self, mut other: Self, live: &Live) {
        let is_from_after_loss = self.is_ahead_of(live) && !other.is_ahead_of(live);
        if other.taken_at > self.taken_at && !is_from_after_loss {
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
        let generation = record.metadata.generation.unwrap_or_default();
        let entry = Entry { uid, generation, peer: record.spec.clone(), deleted_at: None };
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
        if last_restoration(live) > Some(self.taken_at) {
            return Restoration::default();
        }
        let is_rolled_back = self.is_rolled_back(live);
        let is_outdated = |record: &Record<Peer>| {
            let unchanged_since = record.metadata.generation == Some(1);
            let is_from_older_backup =
                unchanged_since && restored_from(record).is_some_and(|from| from < self.taken_at);
            let is_from_snapshot = is_rolled_back
                && record.creation_timestamp().is_some_and(|created| created.0 < self.taken_at);
            is_from_older_backup || is_from_snapshot
        };
        let needed = |entry: &Entry, record: Option<&Record<Peer>>| {
            let Some(record) = record else { return Some(entry.peer.clone()) };
            let is_needed = if entry.is(record) {
                entry.is_later_than(record)
            } else if record.spec.role == Role::Hub {
                // A hub keeps its own record current, so only the backup's time is corrected.
                return self.missed_restoration_of_hub(record).then(|| record.spec.clone());
            } else if is_outdated(record) {
                record.spec != entry.peer
            } else {
                // A hub with no backup has enrolled it.
                restored_from(record).is_none() && entry.peer.revoked && !record.spec.revoked
            };
            is_needed.then(|| entry.peer.clone())
        };
        let (hubs, nodes) = self
            .peers
            .iter()
            .filter_map(|(name, entry)| Some((name.clone(), needed(entry, live.get(name))?)))
            .partition(|(_, peer)| peer.role == Role::Hub);
        let obsolete = live
            .iter()
            .filter(|(name, record)| !self.peers.contains_key(*name) && is_outdated(record))
            .filter(|(_, record)| record.spec.role == Role::Node)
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
    use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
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
        created_at(record, 10)
    }

    fn created_at(mut record: Record<Peer>, number: i64) -> Record<Peer> {
        record.metadata.creation_timestamp = Some(Time(second(number)));
        record
    }

    fn changed(mut record: Record<Peer>) -> Record<Peer> {
        record.metadata.generation = Some(2);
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
            merged.merge(other, &Live::new());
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

    #[test]
    fn a_backup_from_after_a_loss_does_not_displace_one_from_before() {
        let by_empty_replica = live([record("hub.y", "7", 7)]);
        let by_stale_replica =
            live([record("b", "8", 2), record("hub.x", "9", 3)].map(|each| restored(each, 50)));
        for cluster in [by_empty_replica, by_stale_replica] {
            let mut shared = Backup::default();
            shared.update(&cluster, second(500));
            let mut own = backup();
            own.merge(shared, &cluster);
            assert_eq!(own, backup());
            assert!(own.awaits_restoration(&cluster));
            let restoration = own.restoration(&cluster);
            assert_eq!(names(&restoration.nodes), ["a", "b"]);
            assert_eq!(names(&restoration.hubs), ["hub.x"]);
        }
    }

    #[test]
    fn a_running_hubs_record_is_never_obsolete() {
        let cluster = live([restored(record("hub.y", "7", 7), 50)]);
        assert!(backup().restoration(&cluster).obsolete.is_empty());
    }

    #[test]
    fn what_an_etcd_snapshot_has_undone_is_restored() {
        let hub = || record("hub.x", "3", 3);
        let snapshot =
            [record("kept", "1", 1), record("revoked", "2", 2), record("gone", "4", 4), hub()];
        let later = live([
            record("kept", "1", 1),
            changed(revoked(record("revoked", "2", 2))),
            record("late", "5", 5),
            changed(hub()),
        ]);
        let mut backup = Backup::default();
        backup.update(&later, second(100));
        assert!(!backup.is_ahead_of(&later));

        let enrolled_since = created_at(record("new", "6", 6), 200);
        let cluster = live(snapshot.into_iter().chain([enrolled_since]));
        let mut shared = Backup::default();
        shared.update(&cluster, second(500));
        backup.merge(shared, &cluster);
        assert!(backup.awaits_restoration(&cluster));
        let restoration = backup.restoration(&cluster);
        assert_eq!(names(&restoration.nodes), ["late", "revoked"]);
        assert_eq!(restoration.obsolete, ["gone"]);
    }

    #[test]
    fn a_hubs_generation_tells_a_rollback_from_a_deletion() {
        let hub = || record("hub.x", "3", 3);
        let mut backup = Backup::default();
        backup.update(&live([record("late", "5", 5), changed(hub())]), second(100));
        assert!(backup.is_ahead_of(&live([hub()])));
        assert!(!backup.is_ahead_of(&live([changed(hub())])));
    }

    #[test]
    fn a_restored_record_is_provisional_until_it_changes_or_an_hour_has_passed() {
        let tombstone = || revoked(record("b", "2", 2));
        assert!(is_provisional(&restored(tombstone(), 5), second(3609)));
        assert!(!is_provisional(&restored(tombstone(), 5), second(3610)));
        assert!(!is_provisional(&changed(restored(tombstone(), 5)), second(20)));
        assert!(!is_provisional(&tombstone(), second(20)));
    }
}
