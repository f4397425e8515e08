//! Backups of the files that nodegraft has overwritten, and their index.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use artifacts::cache::Cache;
use artifacts::files;
use host::remove_tree;
use jiff::Timestamp;
use model::retention::{self, Backup};
use model::{Digest, Result, paths};

/// Covers the index, which changes of one reconcile write side by side.
static INDEX_LOCK: Mutex<()> = Mutex::new(());

fn index() -> PathBuf {
    Path::new(paths::ORIGINALS).join("index")
}

fn lines() -> Result<Vec<String>> {
    let text = files::read(&index())?.unwrap_or_default();
    Ok(String::from_utf8_lossy(&text).lines().map(str::to_owned).collect())
}

fn write(lines: &[String]) -> Result<()> {
    files::write(
        &index(),
        0o600,
        lines.iter().flat_map(|line| [line, "\n"]).collect::<String>().as_bytes(),
    )
}

/// A line of the index is a time and this.
fn record(path: &Path, digest: &Digest) -> String {
    format!(" sha256/{digest} {}", path.display())
}

fn parse(line: &str) -> Option<Backup> {
    let (digest, path) = line.split_once(" sha256/")?.1.split_once(' ')?;
    let digest = Digest::parse(digest)?;
    let bytes = path_of(&digest).metadata().map_or(0, |meta| meta.len());
    Some(Backup { path: path.to_owned(), digest, bytes })
}

pub fn path_of(digest: &Digest) -> PathBuf {
    Cache::new(paths::ORIGINALS).path(digest)
}

pub fn keep(path: &Path, digest: &Digest) -> Result<()> {
    let _index = INDEX_LOCK.lock();
    let mut lines = lines()?;
    let record = record(path, digest);
    let is_of_path =
        |line: &&String| parse(line).is_some_and(|backup| Path::new(&backup.path) == path);
    let ends = [lines.iter().find(is_of_path), lines.iter().rfind(is_of_path)];
    // Content that comes back counts as the latest again, unless it was the first.
    if !ends.into_iter().flatten().any(|line| line.ends_with(&record)) {
        lines.retain(|line| !line.ends_with(&record));
        lines.push(format!("{:.0}{record}", Timestamp::now()));
        write(&lines)?;
    }
    Cache::new(paths::ORIGINALS).keep(path, digest)?;
    tracing::info!("kept a copy of {} as {}", path.display(), path_of(digest).display());
    Ok(())
}

/// The backups that are kept of one file.
pub fn digests_of(path: &Path) -> Result<Vec<Digest>> {
    let lines = lines()?;
    let backups = lines.iter().filter_map(|line| parse(line));
    Ok(backups
        .filter(|backup| Path::new(&backup.path) == path)
        .map(|backup| backup.digest)
        .collect())
}

/// Keeps `text` as a backup of `path`.
pub fn keep_text(path: &Path, digest: &Digest, text: &[u8]) -> Result<()> {
    files::write(&path_of(digest), 0o600, text)?;
    keep(path, digest)
}

/// Deletes the backups beyond the bound. One that the index does not list is never deleted.
pub fn prune(needed: &BTreeSet<Digest>) -> Result<()> {
    let _index = INDEX_LOCK.lock();
    let mut lines = lines()?;
    let backups: Vec<Backup> = lines.iter().filter_map(|line| parse(line)).collect();
    let expired = retention::expired_backups(&backups, needed);
    if expired.is_empty() {
        return Ok(());
    }
    for Backup { path, digest, .. } in expired {
        let record = record(Path::new(path), digest);
        lines.retain(|line| !line.ends_with(&record));
        // Another path may have had the same content.
        if !lines.iter().any(|line| line.contains(digest.as_str())) {
            files::remove(&path_of(digest))?;
            tracing::info!("deleted an old copy of {path}, {}", path_of(digest).display());
        }
    }
    write(&lines)
}

/// Drops a backup from the index, since its file is back.
pub fn forget(path: &Path, digest: &Digest) -> Result<()> {
    let _index = INDEX_LOCK.lock();
    let mut lines = lines()?;
    let record = record(path, digest);
    lines.retain(|line| !line.ends_with(&record));
    write(&lines)
}

/// Deletes the backups of files that are back, and says whether others remain.
pub fn delete_restored() -> Result<bool> {
    let directory = Path::new(paths::ORIGINALS);
    let lines = lines()?;
    if index().exists() {
        remove_tree::clear(&directory.join("sha256"), |name| {
            !lines.iter().any(|line| line.contains(name))
        })?;
        remove_tree::clear(directory, |name| name == "index" && lines.is_empty())?;
    }
    Ok(directory.exists())
}
