//! The bounds of the cache, and of the copies of overwritten files.

use std::collections::BTreeSet;
use std::time::Duration;

use nodegraft_model::Digest;
use nodegraft_model::retention::{self, Backup, UnusedDownload};

const MIB: u64 = 1 << 20;

fn download(name: &str, mebibytes: u64, days: u64) -> UnusedDownload {
    UnusedDownload {
        path: name.into(),
        bytes: mebibytes * MIB,
        age: Duration::from_secs(days * 24 * 3600),
        is_partial: name.starts_with("partial"),
    }
}

fn expired(downloads: &[UnusedDownload], upgrade_failed: bool) -> Vec<String> {
    let expired = retention::expired_downloads(downloads.to_vec(), upgrade_failed);
    expired.iter().map(|download| download.path.display().to_string()).collect()
}

#[test]
fn spare_downloads_go_unless_an_upgrade_may_be_tried_again() {
    let downloads = [download("new", 60, 0), download("old", 60, 8)];
    assert_eq!(expired(&downloads, false), ["new", "old"]);
    assert_eq!(expired(&downloads, true), ["old"]);
}

#[test]
fn an_unfinished_download_keeps_the_other_downloads_for_a_week() {
    assert!(expired(&[download("kubectl", 60, 1), download("partial", 5, 1)], false).is_empty());
    let abandoned = [download("kubectl", 60, 1), download("partial", 5, 8)];
    assert_eq!(expired(&abandoned, false), ["kubectl", "partial"]);
}

#[test]
fn failed_upgrades_cannot_fill_the_disk() {
    let downloads =
        [download("third", 400, 3), download("first", 400, 1), download("second", 400, 2)];
    assert_eq!(expired(&downloads, true), ["third"]);
}

fn digest(number: usize) -> Digest {
    Digest::of(number.to_string())
}

/// The positions of the copies that expire.
fn expired_backups(files: &[(&str, u64)], needed: &[usize]) -> Vec<usize> {
    let backup = |(number, &(path, bytes)): (usize, &(&str, u64))| Backup {
        path: path.into(),
        digest: digest(number),
        bytes,
    };
    let backups: Vec<_> = files.iter().enumerate().map(backup).collect();
    let needed: BTreeSet<_> = needed.iter().copied().map(digest).collect();
    let expired = retention::expired_backups(&backups, &needed);
    (0..backups.len()).filter(|&number| expired.contains(&&backups[number])).collect()
}

#[test]
fn a_path_keeps_its_first_copy_its_last_ten_and_what_uninstall_restores() {
    let files = [vec![("/a", 1); 15], vec![("/b", 1); 11]].concat();
    assert_eq!(expired_backups(&files, &[]), [1, 2, 3, 4]);
    assert_eq!(expired_backups(&files, &[3]), [1, 2, 4]);
}

#[test]
fn large_copies_go_sooner_and_do_not_push_out_small_ones() {
    let files = [vec![("/small", 100); 3], vec![("/large", 100 * MIB); 6]].concat();
    assert_eq!(expired_backups(&files, &[]), [4, 5]);
    assert!(expired_backups(&[("/huge", 999 * MIB); 2], &[]).is_empty());
}
