//! How a backup follows the records, and what is restored from it.

use std::time::Duration;

use cluster::overlay_peers::backup::{Backup, RESTORED_FROM, is_provisional};
use cluster::overlay_peers::{PeerRecord, PeerRecords, PeerSpec, RecordSpec};
use ipnet::Ipv4Net;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use mesh::map::{Key, Role};
use nodegraft_hub::control::backup::RestorePlan;

fn second(number: i64) -> Timestamp {
    Timestamp::from_second(number).unwrap()
}

fn record(name: &str, uid: &str, number: u8) -> PeerRecord {
    let role = if name.starts_with("hub.") { Role::Hub } else { Role::Node };
    let peer = PeerSpec {
        key: Some(Key([number; 32])),
        address: Some([10, 0, 0, number].into()),
        ..PeerSpec::blank(role)
    };
    let mut record = peer.into_record(name);
    record.metadata.uid = Some(uid.into());
    record.metadata.generation = Some(1);
    created_at(record, 10)
}

fn created_at(mut record: PeerRecord, number: i64) -> PeerRecord {
    record.metadata.creation_timestamp = Some(Time(second(number)));
    record
}

fn changed(mut record: PeerRecord) -> PeerRecord {
    record.metadata.generation = Some(2);
    record
}

fn revoked(mut record: PeerRecord) -> PeerRecord {
    record.spec.revoked = true;
    record.spec.key = None;
    record
}

fn restored(mut record: PeerRecord, from: i64) -> PeerRecord {
    record.annotations_mut().insert(RESTORED_FROM.into(), second(from).to_string());
    record
}

fn live(records: impl IntoIterator<Item = PeerRecord>) -> PeerRecords {
    records.into_iter().map(|record| (record.name_any(), record)).collect()
}

/// Taken at about second 100.
fn backup() -> Backup {
    let mut backup = Backup::default();
    let records = [record("a", "1", 1), revoked(record("b", "2", 2)), record("hub.x", "3", 3)];
    backup.update(&live(records), second(100));
    backup
}

fn names(records: &[(String, PeerSpec)]) -> Vec<&str> {
    records.iter().map(|(name, _)| name.as_str()).collect()
}

#[test]
fn it_is_a_loss_only_when_no_object_is_left() {
    assert!(backup().is_lost(&PeerRecords::new()));
    assert!(backup().is_lost(&live([record("a", "new", 1), record("c", "4", 4)])));
    assert!(!backup().is_lost(&live([record("hub.x", "3", 3)])));
    assert!(!Backup::default().is_lost(&PeerRecords::new()));
}

#[test]
fn a_deletion_is_undone_only_if_a_loss_follows_soon() {
    let mut backup = backup();
    let rest = live([record("hub.x", "3", 3)]);
    backup.update(&rest, second(200));
    assert_eq!(names(&RestorePlan::new(&backup, &PeerRecords::new()).nodes), ["a", "b"]);
    backup.update(&rest, second(260));
    let plan = RestorePlan::new(&backup, &PeerRecords::new());
    assert!(plan.nodes.is_empty());
    assert_eq!(names(&plan.hubs), ["hub.x"]);
}

#[test]
fn a_revocation_beats_an_enrolment_by_a_hub_that_knew_nothing() {
    let plan = RestorePlan::new(&backup(), &live([record("a", "8", 8), record("b", "9", 9)]));
    assert_eq!(names(&plan.nodes), ["b"]);
    assert!(plan.nodes[0].1.revoked);
}

#[test]
fn an_older_backup_adds_nothing_to_a_finished_restore() {
    let finished = live([restored(record("hub.y", "7", 7), 500)]);
    assert_eq!(RestorePlan::new(&backup(), &finished), RestorePlan::default());
    let unfinished = live([restored(record("a", "8", 8), 500)]);
    assert_eq!(names(&RestorePlan::new(&backup(), &unfinished).nodes), ["b"]);
}

#[test]
fn a_newer_backup_corrects_what_an_older_one_restored() {
    let mut changed_since = restored(record("a", "7", 7), 50);
    changed_since.metadata.generation = Some(2);
    let stale = [record("b", "8", 2), record("c", "9", 9)].map(|record| restored(record, 50));
    let plan = RestorePlan::new(&backup(), &live(stale.into_iter().chain([changed_since])));
    assert_eq!(names(&plan.nodes), ["b"]);
    assert_eq!(plan.obsolete, ["c"]);
}

#[test]
fn the_addresses_of_a_revoked_node_stay_in_quarantine_for_their_time() {
    let mut backup = backup();
    assert!(backup.quarantined.is_empty());
    backup.put(&revoked(record("a", "1", 1)), second(200));
    let cidr: Ipv4Net = "10.0.0.1/32".parse().unwrap();
    backup.end_quarantines(Duration::from_secs(60), second(259));
    assert_eq!(backup.quarantined[&cidr].owner, "a");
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
    for (mut merged, other) in [(older.clone(), newer.clone()), (newer.clone(), older.clone())] {
        merged.merge(other, &PeerRecords::new());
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
        live([record("b", "8", 2), record("hub.x", "9", 3)].map(|record| restored(record, 50)));
    for cluster in [by_empty_replica, by_stale_replica] {
        let mut shared = Backup::default();
        shared.update(&cluster, second(500));
        let mut own = backup();
        own.merge(shared, &cluster);
        assert_eq!(own, backup());
        assert!(own.awaits_restore(&cluster));
        let plan = RestorePlan::new(&own, &cluster);
        assert_eq!(names(&plan.nodes), ["a", "b"]);
        assert_eq!(names(&plan.hubs), ["hub.x"]);
    }
}

#[test]
fn a_running_hubs_record_is_never_obsolete() {
    let cluster = live([restored(record("hub.y", "7", 7), 50)]);
    assert!(RestorePlan::new(&backup(), &cluster).obsolete.is_empty());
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
    assert!(backup.awaits_restore(&cluster));
    let plan = RestorePlan::new(&backup, &cluster);
    assert_eq!(names(&plan.nodes), ["late", "revoked"]);
    assert_eq!(plan.obsolete, ["gone"]);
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
