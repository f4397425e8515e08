//! Makes a bundle. It runs on any machine with a network, and changes nothing there.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::write::GzEncoder;
use futures::future::{LocalBoxFuture, try_join_all};
use model::bundle::Index;
use model::components::Tool;
use model::os::{Arch, Os};
use model::runtime::UPSTREAM;
use model::{Digest, Problem, Result, VersionRequest};
use net::Http;

use super::layout::{INDEX, member};
use crate::cache::Cache;
use crate::download::{Downloads, Progress};
use crate::files::{self, Explain, Staged};
use crate::{manifest, registry};

pub type PackageFiles<'a> = LocalBoxFuture<'a, Result<Vec<PathBuf>>>;

/// The package manager of a system that nodes run too.
pub trait PackageSource {
    fn os(&self) -> &Os;

    /// Fetches a package with all that it needs on a bare system, into a folder below `scratch`.
    fn download<'a>(&'a self, name: &'a str, scratch: &'a Path) -> PackageFiles<'a>;
}

pub struct PackOptions<'a> {
    pub version: VersionRequest,
    pub arch: Arch,
    /// A URL or an absolute path.
    pub manifest: &'a str,
    pub pause_image: &'a str,
    /// Without one, the bundle gets no packages.
    pub packages: Option<&'a dyn PackageSource>,
    /// A static nodegraft for `arch`.
    pub binary: Option<&'a [u8]>,
    pub output: &'a Path,
}

pub async fn pack(http: &Http, options: &PackOptions<'_>, progress: Progress) -> Result<Index> {
    let PackOptions { version, arch, pause_image, output, .. } = *options;
    if output.metadata().is_ok_and(|meta| !meta.is_file()) {
        let what = format!("cannot write the bundle to {}", output.display());
        return Err(Problem::new(what, "it is not a regular file", "Give --output a file's name."));
    }
    let scratch = files::scratch_directory(files::parent(output))?;
    let cache = Cache::new(scratch.path());
    let mut release = manifest::fetch(http, options.manifest).await?.release(version, arch)?;
    release.pause = Some(pause_image.to_owned());

    let fetcher = Downloads::new(http.clone(), cache.clone(), progress);
    let runtime = UPSTREAM.downloads(arch);
    let downloads = release.downloads().into_iter().chain(&runtime).map(async |download| {
        Result::<_>::Ok((download.url.clone(), fetcher.fetch(download, None).await?))
    });
    let pause = async {
        let archive = registry::fetch(http, &cache, pause_image, arch, None).await?;
        files::digest(&archive).or_explain("read", &archive)
    };
    let packages = async {
        match options.packages {
            Some(source) => packages(source, scratch.path(), &cache).await,
            None => Ok(BTreeMap::new()),
        }
    };
    let (downloads, pause, packages) = tokio::try_join!(try_join_all(downloads), pause, packages)?;
    let index = Index {
        format: Index::FORMAT,
        arch: arch.to_string(),
        containerd: UPSTREAM,
        downloads: downloads.into_iter().collect(),
        system: options.packages.map(|source| source.os().system()),
        release,
        pause,
        packages,
    };
    let (staged, ()) =
        Staged::file(output, 0o644, |file| write(file, &index, &cache, options.binary))?;
    staged.commit()?;
    Ok(index)
}

/// For each package, the names and digests of its files.
async fn packages(
    source: &dyn PackageSource,
    scratch: &Path,
    cache: &Cache,
) -> Result<BTreeMap<String, BTreeMap<String, Digest>>> {
    let mut all = BTreeMap::new();
    for (name, _) in Tool::ALL.map(|tool| tool.package(source.os())) {
        let found = source.download(name, scratch).await.map_err(|problem| {
            problem.fixed_by(
                "Check this machine's repositories; dnf also needs root. Or pass --no-packages.",
            )
        })?;
        let keep = |file: &PathBuf| {
            let digest = files::digest(file).or_explain("read", file)?;
            cache.keep(file, &digest)?;
            Ok((file.file_name().unwrap_or_default().to_string_lossy().into_owned(), digest))
        };
        all.insert(name.to_owned(), found.iter().map(keep).collect::<Result<_>>()?);
    }
    Ok(all)
}

fn write(file: &mut File, index: &Index, cache: &Cache, binary: Option<&[u8]>) -> io::Result<()> {
    let mut tar = tar::Builder::new(GzEncoder::new(file, Compression::new(3)));
    let mut add = |name: &str, mode, size, bytes: &mut dyn Read| {
        let mut header = tar::Header::new_ustar();
        header.set_size(size);
        header.set_mode(mode);
        tar.append_data(&mut header, name, bytes)
    };
    let text = serde_json::to_vec_pretty(index)?;
    add(INDEX, 0o644, text.len() as u64, &mut &text[..])?;
    for digest in index.digests().collect::<BTreeSet<_>>() {
        let mut source = File::open(cache.path(digest))?;
        add(&member(digest), 0o644, source.metadata()?.len(), &mut source)?;
    }
    if let Some(mut bytes) = binary {
        add("nodegraft", 0o755, bytes.len() as u64, &mut bytes)?;
    }
    tar.into_inner()?.finish().map(drop)
}
