//! What may be deleted from the download cache, and from the backups of overwritten files.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::Digest;
use crate::ledger::{Ledger, Prior};

/// How long the downloads of an upgrade that failed or was cut off wait for the next try.
pub const RETRY_WINDOW: Duration = Duration::from_secs(7 * 24 * 3600);
/// About three upgrades' worth.
pub const RETRY_BYTES: u64 = 1 << 30;
pub const BACKUPS_PER_PATH: usize = 10;
pub const BACKUPS_BYTES: u64 = 256 << 20;

/// A file in the cache that the node does not need.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct UnusedDownload {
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

/// All unused downloads, except the newest while an upgrade may be tried again. An upgrade that ran out of
/// time in its downloads leaves no record, only a partial file.
pub fn expired_downloads(
    mut downloads: Vec<UnusedDownload>,
    upgrade_failed: bool,
) -> Vec<UnusedDownload> {
    let is_recent = |download: &UnusedDownload| download.age < RETRY_WINDOW;
    if !upgrade_failed
        && !downloads.iter().any(|download| download.is_partial && is_recent(download))
    {
        return downloads;
    }
    downloads.sort_by_key(|download| download.age);
    let mut bytes = 0;
    downloads.retain(|download| {
        bytes += download.bytes;
        !is_recent(download) || bytes > RETRY_BYTES
    });
    downloads
}

/// A backup of a file that was overwritten.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Backup {
    pub path: String,
    pub digest: Digest,
    pub bytes: u64,
}

/// The backups that `uninstall` puts back.
pub fn needed_originals(ledger: &Ledger) -> BTreeSet<Digest> {
    let digests = ledger.entries.values().filter_map(|entry| match &entry.prior {
        Prior::File { digest, .. } => Some(digest.clone()),
        _ => None,
    });
    digests.collect()
}

/// `backups` are in the order in which they were made. A path's latest backup always stays. So does
/// its first, which is the owner's original even if the ledger has been lost since.
pub fn expired_backups<'a>(backups: &'a [Backup], needed: &BTreeSet<Digest>) -> Vec<&'a Backup> {
    let mut expired = Vec::new();
    let mut bytes = 0;
    for (position, backup) in backups.iter().enumerate().rev() {
        let of_path = |other: &&Backup| other.path == backup.path;
        let earlier = backups[..position].iter().filter(of_path).count();
        let later = backups[position + 1..].iter().filter(of_path).count();
        if earlier == 0 || later == 0 || needed.contains(&backup.digest) {
            continue;
        }
        if later < BACKUPS_PER_PATH && bytes + backup.bytes <= BACKUPS_BYTES {
            bytes += backup.bytes;
        } else {
            expired.push(backup);
        }
    }
    expired
}
