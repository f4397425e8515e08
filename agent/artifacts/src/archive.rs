//! Takes binaries out of a `.tar.gz`.

use std::fs::File;
use std::path::{Component, Path};

use flate2::read::MultiGzDecoder;
use model::{Digest, Problem, Result};

use crate::download::MAX_BYTES;
use crate::files::{Explain, Staged, copy_and_digest};

const MAX_ENTRIES: usize = 256;

pub struct Member {
    pub staged: Staged,
    pub digest: Digest,
    pub mode: u32,
}

/// Stages the regular files that lie directly in `folder` of the archive for `directory`. Links,
/// devices and other paths are skipped, so nothing can land elsewhere.
pub fn stage(archive: &Path, folder: &str, skip: &[&str], directory: &Path) -> Result<Vec<Member>> {
    let unusable = |cause: String| {
        let what = format!("cannot unpack the archive for {}", directory.display());
        Problem::new(what, cause, "It matches its checksum, so report it to its publisher.")
    };
    let damaged = |error: std::io::Error| unusable(error.to_string());
    let plain = MultiGzDecoder::new(File::open(archive).or_explain("read", archive)?);
    let mut tar = tar::Archive::new(plain);
    let mut members = Vec::<Member>::new();
    let mut total = 0u64;
    // Otherwise a long name is read into memory, whatever its size.
    for (number, entry) in tar.entries().map_err(damaged)?.raw(true).enumerate() {
        let entry = entry.map_err(damaged)?;
        total = total.saturating_add(entry.size());
        if total > MAX_BYTES || number == MAX_ENTRIES {
            return Err(unusable(format!("it holds more than 1 GiB or {MAX_ENTRIES} entries")));
        }
        let Some(name) = name_within(&entry.path().map_err(damaged)?, folder) else { continue };
        if !entry.header().entry_type().is_file() || skip.contains(&name.as_str()) {
            continue;
        }
        let path = directory.join(name);
        members.retain(|earlier| earlier.staged.path() != path);
        let mode = if entry.header().mode().map_err(damaged)? & 0o111 == 0 { 0o644 } else { 0o755 };
        let (staged, digest) = Staged::file(&path, mode, |file| copy_and_digest(entry, file))?;
        members.push(Member { staged, digest, mode });
    }
    if members.is_empty() {
        return Err(unusable(format!("it has no files in ./{folder}")));
    }
    Ok(members)
}

fn name_within(path: &Path, folder: &str) -> Option<String> {
    let path: std::path::PathBuf =
        path.components().filter(|part| *part != Component::CurDir).collect();
    match path.strip_prefix(folder).ok()?.components().collect::<Vec<_>>()[..] {
        [Component::Normal(name)] => name.to_str().map(str::to_owned),
        _ => None,
    }
}
