//! `sync-artifacts`: copies a release into an S3 bucket.

use std::path::{Path, PathBuf};

use artifacts::download::Progress;
use artifacts::mirror::{self, Destination, MirrorOptions};
use aws::s3::Bucket;
use jiff::Timestamp;
use model::os::Arch;
use model::{Problem, Result, VersionRequest};
use net::{Http, ProxyConfig};

pub struct SyncOptions {
    pub version: VersionRequest,
    pub arch: Arch,
    pub region: String,
    /// A URL or an absolute path.
    pub manifest: String,
    pub bucket: String,
    pub prefix: String,
    pub profile: Option<String>,
    pub public_read: bool,
}

struct S3Folder<'a> {
    bucket: Bucket<'a>,
    folder: String,
    public_read: bool,
}

impl Destination for S3Folder<'_> {
    async fn put(&self, key: &str, bytes: &[u8]) -> Result<()> {
        let key = format!("{}/{key}", self.folder);
        self.bucket.put(&key, bytes, self.public_read).await?;
        tracing::info!("uploaded {key}");
        Ok(())
    }

    fn url(&self) -> String {
        self.bucket.url(&self.folder)
    }
}

/// Gives the new manifest, which is in the current directory. Dropping the future removes its
/// downloads.
pub async fn run(
    options: &SyncOptions,
    proxy: &ProxyConfig,
    progress: Progress,
) -> Result<PathBuf> {
    let region = &options.region;
    let time = Timestamp::now().as_second();
    let folder = folder(&options.prefix, time)?;
    let http = Http::public(proxy)?;
    let uploads = Http::for_uploads(proxy)?;
    let credentials =
        aws::workstation::credentials(&http, region, options.profile.as_deref()).await?;
    let bucket = Bucket::open(&uploads, &credentials, &options.bucket, region).await?;
    let destination = S3Folder { bucket, folder, public_read: options.public_read };
    let release = MirrorOptions {
        version: options.version,
        arch: options.arch,
        region,
        manifest: &options.manifest,
        directory: Path::new("."),
        time,
    };
    mirror::fill(&http, &release, &destination, progress).await
}

fn folder(prefix: &str, time: i64) -> Result<String> {
    let parts: Vec<&str> = prefix.split('/').filter(|part| !part.is_empty()).collect();
    if parts.iter().any(|part| matches!(*part, "." | "..")) {
        return Err(Problem::new(
            "cannot use --s3-prefix",
            "no URL can have . or .. as a folder",
            "Write it like mirrors/eks.",
        ));
    }
    Ok([parts, vec![&time.to_string()]].concat().join("/"))
}

#[cfg(test)]
mod tests {
    use super::folder;

    #[test]
    fn a_prefix_loses_its_spare_slashes_and_may_not_climb() {
        assert_eq!(folder("/mirrors//eks/", 7).as_deref(), Ok("mirrors/eks/7"));
        assert_eq!(folder("", 7).as_deref(), Ok("7"));
        assert!(folder("a/../b", 7).is_err());
    }
}
