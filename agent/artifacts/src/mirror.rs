//! Copies a release into a mirror. All is verified before anything is uploaded, and the manifest is
//! written last.

use std::path::{Path, PathBuf};

use bytes::Bytes;
use futures::future::join_all;
use model::mirror::SSM_INSTALLER;
use model::os::Arch;
use model::{Result, VersionRequest};
use net::Http;

use crate::cache::Cache;
use crate::download::{Downloads, Progress};
use crate::files::{self, Explain};
use crate::manifest;

/// The folder that a release is copied to. Keys are paths below it.
pub trait Destination {
    fn put(&self, key: &str, bytes: &[u8]) -> impl Future<Output = Result<()>>;

    /// Of the folder itself, with no slash at its end.
    fn url(&self) -> String;
}

pub struct MirrorOptions<'a> {
    pub version: VersionRequest,
    pub arch: Arch,
    pub region: &'a str,
    /// The manifest to copy from: a URL or an absolute path.
    pub manifest: &'a str,
    /// Takes the downloads for a while, and the new manifest.
    pub directory: &'a Path,
    /// In seconds since 1970, for the new manifest's name.
    pub time: i64,
}

/// Gives the path of the new manifest.
pub async fn fill(
    http: &Http,
    options: &MirrorOptions<'_>,
    destination: &impl Destination,
    progress: Progress,
) -> Result<PathBuf> {
    let MirrorOptions { version, arch, region, directory, time, .. } = *options;
    let scratch = files::scratch_directory(directory)?;
    let contents =
        manifest::fetch(http, options.manifest).await?.contents(version, arch, region)?;
    let cache = Cache::new(scratch.path());
    let fetcher = Downloads::new(http.clone(), cache.clone(), progress);
    // All must have ended before their folder is removed.
    let digests = join_all(contents.files().map(|(_, download)| fetcher.fetch(download, None)));
    let digests = digests.await.into_iter().collect::<Result<Vec<_>>>()?;

    let mut checksum_key = String::new();
    for ((key, download), digest) in contents.files().zip(digests) {
        let file = cache.path(&digest);
        destination.put(&key, &std::fs::read(&file).or_explain("read", &file)?).await?;
        checksum_key = format!("{key}.sha256");
        destination.put(&checksum_key, format!("{digest}  {}\n", download.name).as_bytes()).await?;
    }
    let installer = ssm_installer(http, &contents.ssm_installer_url()).await;
    if let Some((binary, signature)) = &installer {
        destination.put(SSM_INSTALLER, binary).await?;
        destination.put(&format!("{SSM_INSTALLER}.sig"), signature).await?;
    }
    let sample = format!("{}/{checksum_key}", destination.url());
    if http.fetch(|| http.get(&sample), 1 << 10).await.is_err() {
        tracing::warn!(
            "this machine cannot read the files without credentials, and nodes download with none; allow them s3:GetObject in the bucket's policy"
        );
    }
    let path = directory.join(format!("manifest-{}-{arch}-linux-{time}.yaml", contents.version));
    let text = contents.manifest(&destination.url(), installer.is_some());
    files::write(&path, 0o644, text.as_bytes())?;
    Ok(path)
}

/// With its signature. Only nodeadm uses it, and checks that signature itself.
async fn ssm_installer(http: &Http, url: &str) -> Option<(Bytes, Bytes)> {
    let fetch = async |url: String| http.fetch(|| http.get(&url), 1 << 28).await;
    match tokio::try_join!(fetch(url.to_owned()), fetch(format!("{url}.sig"))) {
        Ok(both) => Some(both),
        Err(problem) => {
            tracing::warn!(
                "leaving out ssm-setup-cli, which nodegraft does not need: {}: {}",
                problem.what,
                problem.cause
            );
            None
        }
    }
}
