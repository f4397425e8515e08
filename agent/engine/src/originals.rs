//! Copies of the files that nodegraft has overwritten, and their index.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use host::cache::Cache;
use host::{files, tree};
use jiff::Timestamp;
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

pub fn place_of(digest: &Digest) -> PathBuf {
    Cache::new(paths::ORIGINALS).path(digest)
}

pub fn keep(path: &Path, digest: &Digest) -> Result<()> {
    let _turn = TURN.lock();
    let (mut lines, record) = (lines()?, record(path, digest));
    if !lines.iter().any(|line| line.ends_with(&record)) {
        lines.push(format!("{:.0}{record}", Timestamp::now()));
        write(&lines)?;
    }
    Cache::new(paths::ORIGINALS).keep(path, digest)?;
    tracing::info!("kept a copy of {} as {}", path.display(), place_of(digest).display());
    Ok(())
}

/// The copies that are kept of one file.
pub fn copies_of(path: &Path) -> Result<Vec<Digest>> {
    let digest = |line: &String| {
        let (_, rest) = line.split_once(" sha256/")?;
        let (digest, of) = rest.split_once(' ')?;
        if Path::new(of) == path { Digest::parse(digest) } else { None }
    };
    Ok(lines()?.iter().filter_map(digest).collect())
}

/// Keeps `text` as a copy of `path`.
pub fn keep_text(path: &Path, digest: &Digest, text: &[u8]) -> Result<()> {
    files::write(&place_of(digest), 0o600, text)?;
    keep(path, digest)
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
        tree::clear(&directory.join("sha256"), |name| {
            !lines.iter().any(|line| line.contains(name))
        })?;
        tree::clear(directory, |name| name == "index" && lines.is_empty())?;
    }
    Ok(directory.exists())
}
