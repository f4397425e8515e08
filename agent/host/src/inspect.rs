//! What is at a path.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use artifacts::files::{Explain, unless_missing};
use model::Result;
use model::resource::Observed;
use nix::libc;

use crate::digest_cache;

/// Looks at the path itself, never at what a link there leads to.
pub fn observe(path: &Path) -> Result<Observed> {
    stat(path).or_explain("read", path)
}

fn stat(path: &Path) -> io::Result<Observed> {
    let Some(meta) = unless_missing(fs::symlink_metadata(path))? else {
        return Ok(Observed::Absent);
    };
    let mode = meta.mode() & 0o7777;
    if meta.is_symlink() {
        Ok(Observed::Link(fs::read_link(path)?.to_string_lossy().into_owned()))
    } else if meta.is_dir() {
        Ok(Observed::Directory { mode })
    } else if meta.is_file() {
        match digest_cache::digest(path) {
            Ok(digest) => Ok(Observed::File { digest, mode, owner: meta.uid() }),
            Err(error) if error.raw_os_error() == Some(libc::EIO) => Ok(Observed::Obstacle),
            Err(error) => Err(error),
        }
    } else {
        Ok(Observed::Obstacle)
    }
}

/// What keeps a file from being put at `path`: a directory there, or something else above it.
pub fn obstacle(path: &Path) -> Result<Option<PathBuf>> {
    let mut ancestors = path.ancestors().skip(1);
    if let Some(above) = ancestors.find(|above| above.symlink_metadata().is_ok() && !above.is_dir())
    {
        return Ok(Some(above.to_owned()));
    }
    Ok(match observe(path)? {
        Observed::Directory { .. } | Observed::Obstacle => Some(path.to_owned()),
        _ => None,
    })
}
