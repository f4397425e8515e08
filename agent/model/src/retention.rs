//! What may be deleted from the download cache, and from the copies of overwritten files.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::Digest;
use crate::ledger::{Ledger, Origin};

/// How long the downloads of an upgrade that failed or was cut off wait for the next try.
pub const RETRY_WINDOW: Duration = Duration::from_secs(7 * 24 * 3600);
/// About three upgrades' worth.
pub const RETRY_BYTES: u64 = 1 << 30;
pub const COPIES_PER_PATH: usize = 10;
pub const COPIES_BYTES: u64 = 256 << 20;

/// A file in the cache that the node does not need.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Spare {
    pub path: std::path::PathBuf,
    pub bytes: u64,
    /// Since it was last written.
    pub age: Duration,
    /// It is the beginning of a download, which can be resumed.
    pub is_partial: bool,
}

/// What repair restores from the cache, and both sides of an unfinished upgrade.
pub fn needed_downloads(ledger: &Ledger) -> BTreeSet<Digest> {
    let installed = ledger.entries.values().filter_map(|entry| entry.digest.as_ref());
    let upgrading = ledger.upgrade().into_iter().flat_map(|upgrade| upgrade.digests.values());
    installed.chain(upgrading).cloned().collect()
}

/// All spares, except the newest while an upgrade may be tried again. An upgrade that ran out of
/// time in its downloads leaves no record, only a partial file.
pub fn expired_downloads(mut spares: Vec<Spare>, upgrade_failed: bool) -> Vec<Spare> {
    let is_recent = |spare: &Spare| spare.age < RETRY_WINDOW;
    if !upgrade_failed && !spares.iter().any(|spare| spare.is_partial && is_recent(spare)) {
        return spares;
    }
    spares.sort_by_key(|spare| spare.age);
    let mut bytes = 0;
    spares.retain(|spare| {
        bytes += spare.bytes;
        !is_recent(spare) || bytes > RETRY_BYTES
    });
    spares
}

/// A copy of a file that was overwritten.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct KeptCopy {
    pub path: String,
    pub digest: Digest,
    pub bytes: u64,
}

/// The copies that `uninstall` puts back.
pub fn needed_originals(ledger: &Ledger) -> BTreeSet<Digest> {
    let digests = ledger.entries.values().filter_map(|entry| match &entry.origin {
        Origin::File { digest, .. } => Some(digest.clone()),
        _ => None,
    });
    digests.collect()
}

/// `copies` are in the order in which they were made. A path's latest copy always stays. So does
/// its first, which is the owner's original even if the ledger has been lost since.
pub fn expired_copies<'a>(copies: &'a [KeptCopy], needed: &BTreeSet<Digest>) -> Vec<&'a KeptCopy> {
    let mut expired = Vec::new();
    let mut bytes = 0;
    for (position, copy) in copies.iter().enumerate().rev() {
        let of_path = |other: &&KeptCopy| other.path == copy.path;
        let earlier = copies[..position].iter().filter(of_path).count();
        let later = copies[position + 1..].iter().filter(of_path).count();
        if earlier == 0 || later == 0 || needed.contains(&copy.digest) {
            continue;
        }
        if later < COPIES_PER_PATH && bytes + copy.bytes <= COPIES_BYTES {
            bytes += copy.bytes;
        } else {
            expired.push(copy);
        }
    }
    expired
}
