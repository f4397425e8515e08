//! How far a record that came from a backup is to be believed.

use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use mesh::frame::Exclusion;
use mesh::map::Role;
use model::Digest;

use crate::overlay_peers::peer::{PeerRecord, PeerRecords};

/// On a restored record: when the backup that it came from was taken.
pub const RESTORED_FROM: &str = "nodegraft.io/restored-from";
const PROVISIONAL_FOR: SignedDuration = SignedDuration::from_hours(1);

pub fn restored_from(record: &PeerRecord) -> Option<Timestamp> {
    record.annotations().get(RESTORED_FROM)?.parse().ok()
}

/// The time of the newest backup from which a restore was finished.
pub fn last_restore(live: &PeerRecords) -> Option<Timestamp> {
    live.values().filter(|record| record.spec.role == Role::Hub).filter_map(restored_from).max()
}

/// Whether the record may be out of date: it was lately restored, and has not been changed since.
/// A replica with a newer backup, or an administrator, gets that time to correct it.
pub fn is_provisional(record: &PeerRecord, now: Timestamp) -> bool {
    restored_from(record).is_some()
        && record.metadata.generation == Some(1)
        && record.creation_timestamp().is_some_and(|created| now < created.0 + PROVISIONAL_FOR)
}

/// What a hub tells the holder of a key. A provisional record applies only to a key that it names.
pub fn exclusion_by(record: &PeerRecord, tls_key: &Digest, now: Timestamp) -> Option<Exclusion> {
    let peer = &record.spec;
    let names_key = peer.has_retired(tls_key) || peer.revoked_key() == Some(tls_key);
    if !names_key && is_provisional(record, now) {
        return None;
    }
    peer.exclusion(tls_key)
}
