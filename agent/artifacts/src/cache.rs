//! A directory of files named by their SHA-256. Downloads and the copies of replaced files each
//! have one.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::{Path, PathBuf};

use model::retention::UnusedDownload;
use model::{Digest, Result};

use crate::files::{self, Staged, copy_and_digest};

#[derive(Debug, Clone)]
pub struct Cache {
    directory: PathBuf,
}

impl Cache {
    pub fn new(directory: impl Into<PathBuf>) -> Self {
        Self { directory: directory.into() }
    }

    pub fn path(&self, digest: &Digest) -> PathBuf {
        self.directory.join("sha256").join(digest.as_str())
    }

    /// Reads the whole file, so a damaged one does not count.
    pub fn holds(&self, digest: &Digest) -> bool {
        files::digest(&self.path(digest)).is_ok_and(|actual| actual == *digest)
    }

    pub fn keep(&self, source: &Path, digest: &Digest) -> Result<()> {
        // Two files with the same content may be kept at the same moment.
        static WRITING: std::sync::Mutex<()> = std::sync::Mutex::new(());
        let _guard = WRITING.lock();
        if self.holds(digest) {
            return Ok(());
        }
        Staged::copy(&self.path(digest), 0o600, None, source)?.commit()
    }

    /// Keeps bytes under a name too, for things whose digest is not known beforehand.
    pub fn keep_named(&self, name: &str, bytes: &[u8]) -> Result<PathBuf> {
        let digest = Digest::of(bytes);
        files::write(&self.path(&digest), 0o600, bytes)?;
        self.name(name, &digest)?;
        Ok(self.path(&digest))
    }

    pub fn name(&self, name: &str, digest: &Digest) -> Result<()> {
        files::write(&self.pointer(name), 0o600, digest.as_str().as_bytes())
    }

    /// Takes a file from a stream. Says whether it had the digest, and was therefore kept.
    pub fn receive(&self, stream: impl Read, digest: &Digest) -> Result<bool> {
        let (staged, found) =
            Staged::file(&self.path(digest), 0o600, |file| copy_and_digest(stream, file))?;
        if found != *digest {
            return Ok(false);
        }
        staged.commit()?;
        Ok(true)
    }

    /// Notes what a URL would give, so that nobody has to ask its publisher.
    pub fn record_url(&self, url: &str, digest: &Digest) -> Result<()> {
        files::write(&self.url_record(url), 0o600, digest.as_str().as_bytes())
    }

    pub(crate) fn digest_of_url(&self, url: &str) -> Option<Digest> {
        let digest = digest_in(&self.url_record(url))?;
        Some(digest).filter(|digest| self.path(digest).exists())
    }

    fn url_record(&self, url: &str) -> PathBuf {
        self.directory.join("urls").join(Digest::of(url).as_str())
    }

    pub fn find_named(&self, name: &str) -> Option<PathBuf> {
        let digest = digest_in(&self.pointer(name))?;
        self.holds(&digest).then(|| self.path(&digest))
    }

    /// The unfinished downloads, and the files that are neither `needed` nor kept under a name.
    pub fn spares(&self, needed: &BTreeSet<Digest>) -> Vec<UnusedDownload> {
        let named = files::list(&self.directory.join("names"));
        let named: Vec<Digest> = named.iter().filter_map(|path| digest_in(path)).collect();
        let is_spare = |path: &PathBuf| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            match Digest::parse(&name) {
                Some(digest) => !needed.contains(&digest) && !named.contains(&digest),
                None => name.ends_with(".nodegraft-new"),
            }
        };
        let complete = files::list(&self.directory.join("sha256")).into_iter().filter(is_spare);
        let partial = files::list(&self.directory.join("partial")).into_iter();
        let complete = complete.filter_map(|path| spare(path, false));
        complete.chain(partial.filter_map(|path| spare(path, true))).collect()
    }

    /// Also forgets the URLs whose files are gone.
    pub fn delete(&self, spares: &[UnusedDownload]) -> Result<()> {
        spares.iter().try_for_each(|spare| files::remove(&spare.path))?;
        for url_record in files::list(&self.directory.join("urls")) {
            if !digest_in(&url_record).is_some_and(|digest| self.path(&digest).exists()) {
                files::remove(&url_record)?;
            }
        }
        Ok(())
    }

    fn pointer(&self, name: &str) -> PathBuf {
        self.directory.join("names").join(Digest::of(name).as_str())
    }

    pub(crate) fn partial(&self, name: &str) -> PathBuf {
        self.directory.join("partial").join(name)
    }
}

fn digest_in(file: &Path) -> Option<Digest> {
    Digest::parse(&std::fs::read_to_string(file).ok()?)
}

fn spare(path: PathBuf, is_partial: bool) -> Option<UnusedDownload> {
    let meta = path.metadata().ok()?;
    // A file from the future was written before the clock was set back.
    let age = meta.modified().ok()?.elapsed().unwrap_or_else(|ahead| ahead.duration());
    Some(UnusedDownload { path, bytes: meta.len(), age, is_partial })
}
