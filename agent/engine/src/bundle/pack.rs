//! `bundle`: it runs on any machine with a network, and changes nothing there.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use flate2::Compression;
use flate2::write::GzEncoder;
use futures::future::try_join_all;
use host::cache::Cache;
use host::download::{Downloads, Progress};
use host::files::{self, Explain, Staged};
use host::images;
use host::net::Http;
use host::packages::Packages;
use model::bundle::Index;
use model::os::{Arch, Os};
use model::recipes::Tool;
use model::runtime::UPSTREAM;
use model::{Digest, Problem, Result, VersionRequest};

use super::{INDEX, manifest, member};

pub struct Order {
    pub version: VersionRequest,
    pub arch: Arch,
    pub manifest_url: String,
    pub pause_image: String,
    /// This machine's system, if its packages are to go in.
    pub packages: Option<Os>,
    /// A static nodegraft for `arch`.
    pub program: Option<Vec<u8>>,
    pub output: PathBuf,
}

pub async fn pack(order: Order, progress: Progress) -> Result<Index> {
    let Order { version, arch, pause_image, output, .. } = &order;
    if output.metadata().is_ok_and(|meta| !meta.is_file()) {
        let what = format!("cannot write the bundle to {}", output.display());
        return Err(Problem::new(what, "it is not a regular file", "Give --output a file's name."));
    }
    let folder =
        output.parent().filter(|one| !one.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let scratch = tempfile::Builder::new().prefix(".nodegraft-").tempdir_in(folder);
    let scratch = scratch.or_explain("write in", folder)?;
    let (http, cache) = (Http::public()?, Cache::new(scratch.path()));
    let mut release = manifest(&http, &order.manifest_url).await?.release(*version, *arch)?;
    release.pause = Some(pause_image.clone());

    let (fetcher, runtime) =
        (Downloads::new(http.clone(), cache.clone(), progress), UPSTREAM.downloads(*arch));
    let downloads = release.downloads().into_iter().chain(&runtime).map(async |download| {
        Result::<_>::Ok((download.url.clone(), fetcher.fetch(download, None).await?))
    });
    let pause = async {
        let archive = images::fetch(&http, &cache, pause_image, *arch, None).await?;
        files::digest(&archive).or_explain("read", &archive)
    };
    let packages = async {
        match &order.packages {
            Some(os) => packages(os, scratch.path(), &cache).await,
            None => Ok(BTreeMap::new()),
        }
    };
    let (downloads, pause, packages) = tokio::try_join!(try_join_all(downloads), pause, packages)?;
    let index = Index {
        format: Index::FORMAT,
        arch: arch.to_string(),
        containerd: UPSTREAM,
        downloads: downloads.into_iter().collect(),
        system: order.packages.as_ref().map(Os::system),
        release,
        pause,
        packages,
    };
    let fill = |file: &mut File| write(file, &index, &cache, order.program.as_deref());
    Staged::file(output, 0o644, fill)?.0.commit().map(|()| index)
}

async fn packages(
    os: &Os,
    scratch: &Path,
    cache: &Cache,
) -> Result<BTreeMap<String, BTreeMap<String, Digest>>> {
    let (manager, mut all) = (Packages::new(os.package_manager(), Duration::ZERO), BTreeMap::new());
    for (name, _) in Tool::ALL.map(|tool| tool.package(os)) {
        let found = manager.download(name, scratch).await.map_err(|problem| {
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

fn write(file: &mut File, index: &Index, cache: &Cache, program: Option<&[u8]>) -> io::Result<()> {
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
    if let Some(mut bytes) = program {
        add("nodegraft", 0o755, bytes.len() as u64, &mut bytes)?;
    }
    tar.into_inner()?.finish().map(drop)
}
