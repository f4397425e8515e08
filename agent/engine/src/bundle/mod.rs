//! A bundle is a `.tar.gz`: its index, then each file under its digest, then nodegraft itself. A node
//! empties it into its cache, where every verb finds what it would otherwise download.

mod manifest;
mod pack;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use flate2::read::MultiGzDecoder;
use host::cache::Cache;
use host::files::Explain;
use model::bundle::Index;
use model::os::Arch;
use model::{Digest, Problem, Result};

pub(crate) use self::manifest::manifest;
pub use self::pack::{Order, pack};

const INDEX: &str = "bundle.json";
const MAX_INDEX: u64 = 1 << 20;

fn member(digest: &Digest) -> String {
    format!("sha256/{digest}")
}

/// A dry run reads only the index.
pub(crate) async fn open(cache: &Cache, arch: Arch, path: &str, dry_run: bool) -> Result<Index> {
    let path = path.to_owned();
    let cache = cache.clone();
    host::blocking(move || unpack(Path::new(&path), arch, (!dry_run).then_some(&cache))).await
}

fn unpack(path: &Path, arch: Arch, cache: Option<&Cache>) -> Result<Index> {
    let unusable = |cause: String| {
        Problem::new(
            format!("cannot use the bundle {}", path.display()),
            cause,
            format!("Copy it again, or make one with `nodegraft bundle VERSION --arch {arch}`."),
        )
    };
    let damaged =
        |error: std::io::Error| unusable(format!("it is damaged, or no bundle ({error})"));
    let file = File::open(path).or_explain("read the bundle", path)?;
    let mut tar = tar::Archive::new(MultiGzDecoder::new(file));
    // Otherwise a long name is read into memory, whatever its size.
    let mut entries = tar.entries().map_err(damaged)?.raw(true);
    let first = entries.next().transpose().map_err(damaged)?;
    let first = first.filter(|entry| *entry.path_bytes() == *INDEX.as_bytes());
    let mut text = Vec::new();
    let first = first.ok_or_else(|| unusable(format!("it does not begin with {INDEX}")))?;
    first.take(MAX_INDEX).read_to_end(&mut text).map_err(damaged)?;
    let index = Index::parse(&text).map_err(unusable)?;
    index.check_arch(arch).map_err(unusable)?;
    let Some(cache) = cache else { return Ok(index) };

    let lacking = index.digests().filter(|digest| !cache.holds(digest));
    let mut lacking: BTreeMap<String, &Digest> = lacking.map(|one| (member(one), one)).collect();
    while !lacking.is_empty() {
        let entry =
            entries.next().ok_or_else(|| unusable("it lacks files that it lists".into()))?;
        let entry = entry.map_err(damaged)?;
        let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        if entry.size() > host::download::MAX_BYTES {
            return Err(unusable(format!("{name:?} is larger than 1 GiB")));
        }
        // A stream that breaks off must not look like a disk that cannot be written.
        if let Some(digest) = lacking.remove(&name)
            && !cache.receive(UntilDamage(entry), digest)?
        {
            return Err(unusable(format!("it is damaged: {name} fails its checksum")));
        }
    }
    for (url, digest) in &index.downloads {
        cache.vouch(url, digest)?;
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
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        Ok(self.0.read(buffer).unwrap_or(0))
    }
}

pub(crate) fn last_index(cache: &Cache) -> Option<Index> {
    Index::parse(&std::fs::read(cache.find_named(INDEX)?).ok()?).ok()
}
