//! `sync-artifacts`: copies a release into a bucket. All is verified before anything is uploaded, and
//! the manifest is written last.

use std::path::{Path, PathBuf};

use aws::s3::Bucket;
use futures::future::{join_all, try_join_all};
use host::cache::Cache;
use host::download::{Downloads, Progress};
use host::files::{Explain, Staged};
use host::net::Http;
use jiff::Timestamp;
use model::mirror::SSM_INSTALLER;
use model::os::Arch;
use model::{Problem, Result, VersionRequest};

use crate::bundle;

pub struct Order {
    pub version: VersionRequest,
    pub arch: Arch,
    pub region: String,
    pub manifest: String,
    pub bucket: String,
    pub prefix: String,
    pub profile: Option<String>,
    pub public: bool,
}

/// Gives the new manifest, which is in the current directory.
pub async fn fill(order: &Order, progress: Progress) -> Result<PathBuf> {
    let Order { version, arch, region, public, .. } = order;
    let (time, here) = (Timestamp::now().as_second(), Path::new("."));
    let folder = folder(&order.prefix, time)?;
    let scratch = tempfile::Builder::new().prefix(".nodegraft-").tempdir_in(here);
    let scratch = scratch.or_explain("write in", here)?;
    let (http, uploads) = (Http::public()?, Http::for_uploads()?);
    let credentials =
        aws::workstation::credentials(&http, region, order.profile.as_deref()).await?;
    let bucket = Bucket::open(&uploads, &credentials, &order.bucket, region).await?;

    let contents =
        bundle::manifest(&http, &order.manifest).await?.contents(*version, *arch, region)?;
    let cache = Cache::new(scratch.path());
    let fetcher = Downloads::new(http.clone(), cache.clone(), progress);
    // All must have ended before their folder is removed.
    let digests = join_all(contents.files().map(|(_, one)| fetcher.fetch(one, None))).await;
    let digests = digests.into_iter().collect::<Result<Vec<_>>>()?;

    let put = async |place: &str, bytes: &[u8]| {
        bucket.put(&format!("{folder}/{place}"), bytes, *public).await?;
        tracing::info!("uploaded {folder}/{place}");
        Result::<()>::Ok(())
    };
    let mut last = String::new();
    for ((place, download), digest) in contents.files().zip(digests) {
        let file = cache.path(&digest);
        put(&place, &std::fs::read(&file).or_explain("read", &file)?).await?;
        last = format!("{place}.sha256");
        put(&last, format!("{digest}  {}\n", download.name).as_bytes()).await?;
    }
    let installer = ssm_installer(&http, &contents.ssm_installer_url()).await;
    for (ending, bytes) in installer.iter().flatten() {
        put(&format!("{SSM_INSTALLER}{ending}"), bytes).await?;
    }
    let sample = bucket.url(&format!("{folder}/{last}"));
    if http.fetch(|| http.get(&sample), 1 << 10).await.is_err() {
        tracing::warn!(
            "this machine cannot read the files without credentials, and nodes download with none; allow them s3:GetObject in the bucket's policy"
        );
    }
    let path = PathBuf::from(format!("./manifest-{}-{arch}-linux-{time}.yaml", contents.version));
    let text = contents.manifest(&bucket.url(&folder), installer.is_some());
    Staged::bytes(&path, 0o644, text.as_bytes())?.commit().map(|()| path)
}

fn folder(prefix: &str, time: i64) -> Result<String> {
    let parts: Vec<&str> = prefix.split('/').filter(|part| !part.is_empty()).collect();
    if parts.iter().any(|part| matches!(*part, "." | "..")) {
        let (cause, fix) = ("no URL can have . or .. as a folder", "Write it like mirrors/eks.");
        return Err(Problem::new("cannot use --s3-prefix", cause, fix));
    }
    Ok([parts, vec![&time.to_string()]].concat().join("/"))
}

/// With its signature. Only nodeadm uses it, and checks that signature itself.
async fn ssm_installer(http: &Http, url: &str) -> Option<Vec<(&'static str, Vec<u8>)>> {
    let fetches = ["", ".sig"].map(async |ending| {
        let bytes = http.fetch(|| http.get(&format!("{url}{ending}")), 1 << 28).await?;
        Result::<_>::Ok((ending, bytes.into()))
    });
    let warn = |problem: &Problem| {
        tracing::warn!(
            "leaving out ssm-setup-cli, which nodegraft does not need: {}: {}",
            problem.what,
            problem.cause
        )
    };
    try_join_all(fetches).await.inspect_err(warn).ok()
}
