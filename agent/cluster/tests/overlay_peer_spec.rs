use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use mesh::frame::Exclusion;
use mesh::map::{Key, Role};
use model::Digest;
use nodegraft_cluster::overlay_peers::backup::{RESTORED_FROM, exclusion_by};
use nodegraft_cluster::overlay_peers::{PeerSpec, RecordSpec};

fn enrolled(key: &str, before: PeerSpec) -> PeerSpec {
    let allowed = PeerSpec { revoked: false, revocation: None, ..before };
    PeerSpec { key: Some(Key([1; 32])), tls_key: Some(Digest::of(key)), ..allowed }
}

fn first() -> PeerSpec {
    enrolled("first", PeerSpec::blank(Role::Node))
}

fn told(peer: &PeerSpec, key: &str) -> Option<Exclusion> {
    peer.exclusion(&Digest::of(key))
}

#[test]
fn only_an_administrator_excludes_a_machine() {
    assert_eq!(told(&PeerSpec::blank(Role::Node), "first"), None);
    let revoked = first().into_tombstone(None, Exclusion::Revoked);
    assert_eq!(told(&revoked, "first"), Some(Exclusion::Revoked));
    assert_eq!(told(&enrolled("first", revoked), "first"), None);
    assert_eq!(
        told(&first().into_tombstone(None, Exclusion::Removed), "first"),
        Some(Exclusion::Removed)
    );
}

#[test]
fn every_removed_machine_stays_out_when_its_name_passes_on() {
    let revoked_then_removed =
        first().into_tombstone(None, Exclusion::Revoked).into_tombstone(None, Exclusion::Removed);
    let second = enrolled("second", revoked_then_removed);
    let third = enrolled(
        "third",
        second.into_tombstone(None, Exclusion::Removed).into_tombstone(None, Exclusion::Removed),
    );
    assert_eq!(told(&third, "first"), Some(Exclusion::Removed));
    assert_eq!(told(&third, "second"), Some(Exclusion::Removed));
    assert_eq!(told(&third, "third"), None);
    assert_eq!(third.earlier_retired_keys.len(), 1);
}

#[test]
fn an_old_tombstone_does_not_put_a_replacement_out() {
    for exclusion in [Exclusion::Revoked, Exclusion::Removed] {
        assert_eq!(told(&first().into_tombstone(None, exclusion), "replacement"), None);
    }
    let now = Timestamp::now();
    let of_unknown_key = PeerSpec::blank(Role::Node).into_tombstone(None, Exclusion::Removed);
    let mut record = of_unknown_key.into_record("a");
    record.metadata.generation = Some(1);
    record.metadata.creation_timestamp = Some(Time(now));
    assert_eq!(exclusion_by(&record, &Digest::of("any"), now), Some(Exclusion::Removed));
    record.annotations_mut().insert(RESTORED_FROM.into(), now.to_string());
    assert_eq!(exclusion_by(&record, &Digest::of("any"), now), None);
    record.spec = first().into_tombstone(None, Exclusion::Removed);
    assert_eq!(exclusion_by(&record, &Digest::of("first"), now), Some(Exclusion::Removed));
}

#[test]
fn only_an_enrolled_peer_uses_its_cidr() {
    let peer = PeerSpec { pod_cidr: "10.0.0.0/22".parse().ok(), ..first() };
    let inside = "10.0.1.0/24".parse().unwrap();
    assert!(peer.uses_part_of(inside));
    assert!(!peer.uses_part_of("10.0.4.0/24".parse().unwrap()));
    assert!(!peer.into_tombstone(None, Exclusion::Revoked).uses_part_of(inside));
}
