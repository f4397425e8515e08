//! Empties a bundle into the cache.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use flate2::read::MultiGzDecoder;
use model::bundle::Index;
use model::os::Arch;
use model::{Digest, Problem, Result};

use super::layout::{INDEX, member};
use crate::cache::Cache;
use crate::download::MAX_BYTES;
use crate::files::Explain;

const MAX_INDEX_BYTES: u64 = 1 << 20;

/// With no `cache`, as in a dry run, only the index is read.
pub fn unpack(path: &Path, arch: Arch, cache: Option<&Cache>) -> Result<Index> {
    let unusable = |cause: String| {
        Problem::new(
            format!("cannot use the bundle {}", path.display()),
            cause,
            format!("Copy it again, or make one with `nodegraft bundle VERSION --arch {arch}`."),
        )
    };
    let damaged = |error: io::Error| unusable(format!("it is damaged, or no bundle ({error})"));
    let file = File::open(path).or_explain("read the bundle", path)?;
    let mut tar = tar::Archive::new(MultiGzDecoder::new(file));
    // Otherwise a long name is read into memory, whatever its size.
    let mut entries = tar.entries().map_err(damaged)?.raw(true);
    let first = entries.next().transpose().map_err(damaged)?;
    let first = first
        .filter(|entry| *entry.path_bytes() == *INDEX.as_bytes())
        .ok_or_else(|| unusable(format!("it does not begin with {INDEX}")))?;
    let mut text = Vec::new();
    first.take(MAX_INDEX_BYTES).read_to_end(&mut text).map_err(damaged)?;
    let index = Index::parse(&text).map_err(unusable)?;
    index.check_arch(arch).map_err(unusable)?;
    let Some(cache) = cache else { return Ok(index) };

    let missing = index.digests().filter(|digest| !cache.holds(digest));
    let mut missing: BTreeMap<String, &Digest> =
        missing.map(|digest| (member(digest), digest)).collect();
    while !missing.is_empty() {
        let entry =
            entries.next().ok_or_else(|| unusable("it lacks files that it lists".into()))?;
        let entry = entry.map_err(damaged)?;
        let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        if entry.size() > MAX_BYTES {
            return Err(unusable(format!("{name:?} is larger than 1 GiB")));
        }
        // A stream that breaks off must not look like a disk that cannot be written.
        if let Some(digest) = missing.remove(&name)
            && !cache.receive(UntilDamage(entry), digest)?
        {
            return Err(unusable(format!("it is damaged: {name} fails its checksum")));
        }
    }
    for (url, digest) in &index.downloads {
        cache.record_url(url, digest)?;
    }
    if let Some(name) = &index.release.pause {
        cache.name(name, &index.pause)?;
    }
    cache.keep_named(INDEX, &text)?;
    tracing::info!("took Kubernetes {} from the bundle {}", index.release.version, path.display());
    Ok(index)
}

/// Ends where its source fails.
struct UntilDamage<R>(R);

impl<R: Read> Read for UntilDamage<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(self.0.read(buffer).unwrap_or(0))
    }
}

/// The index of the bundle that was last emptied into the cache.
pub fn last_index(cache: &Cache) -> Option<Index> {
    Index::parse(&std::fs::read(cache.find_named(INDEX)?).ok()?).ok()
}
