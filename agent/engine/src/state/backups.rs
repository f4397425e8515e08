//! Copies of the files that nodegraft has overwritten, and their index.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use artifacts::cache::Cache;
use artifacts::files;
use host::remove_tree;
use jiff::Timestamp;
use model::retention::{self, Backup};
use model::{Digest, Result, paths};

/// Covers the index, which changes of one pass write side by side.
static TURN: Mutex<()> = Mutex::new(());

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
    let _turn = TURN.lock();
    let (mut lines, record) = (lines()?, record(path, digest));
    let is_of_path = |line: &&String| parse(line).is_some_and(|copy| Path::new(&copy.path) == path);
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

/// The copies that are kept of one file.
pub fn copies_of(path: &Path) -> Result<Vec<Digest>> {
    let lines = lines()?;
    let copies = lines.iter().filter_map(|line| parse(line));
    Ok(copies.filter(|copy| Path::new(&copy.path) == path).map(|copy| copy.digest).collect())
}

/// Keeps `text` as a copy of `path`.
pub fn keep_text(path: &Path, digest: &Digest, text: &[u8]) -> Result<()> {
    files::write(&path_of(digest), 0o600, text)?;
    keep(path, digest)
}

/// Deletes the copies beyond the bound. One that the index does not list is never deleted.
pub fn prune(needed: &BTreeSet<Digest>) -> Result<()> {
    let _turn = TURN.lock();
    let mut lines = lines()?;
    let copies: Vec<Backup> = lines.iter().filter_map(|line| parse(line)).collect();
    let expired = retention::expired_backups(&copies, needed);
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

/// Notes that a file is back in its place.
pub fn returned(path: &Path, digest: &Digest) -> Result<()> {
    let _turn = TURN.lock();
    let (mut lines, record) = (lines()?, record(path, digest));
    lines.retain(|line| !line.ends_with(&record));
    write(&lines)
}

/// Deletes the copies of files that are back in their places, and says whether others remain.
pub fn tidy() -> Result<bool> {
    let (directory, lines) = (Path::new(paths::ORIGINALS), lines()?);
    if index().exists() {
        remove_tree::clear(&directory.join("sha256"), |name| {
            !lines.iter().any(|line| line.contains(name))
        })?;
        remove_tree::clear(directory, |name| name == "index" && lines.is_empty())?;
    }
    Ok(directory.exists())
}
