//! The stack's private bucket, which has a binary for each architecture.

use aws::s3::Bucket;
use aws::workstation::Session;
use model::os::Arch;
use model::{Digest, Problem, Result};
use net::{Http, USER_AGENT};

use super::settings::{StoredBinary, VERSION, object_key};
use crate::access::explain;
use crate::binaries::Binaries;

/// A static Linux build on this workstation.
pub struct Binary<'a> {
    pub arch: Arch,
    pub bytes: &'a [u8],
    pub digest: Digest,
}

impl<'a> Binary<'a> {
    /// One of another release would be given settings and a manifest that are not its own.
    pub fn at_hand(binaries: &'a Binaries) -> Result<Vec<Self>> {
        let mut found = Vec::new();
        for arch in [Arch::Amd64, Arch::Arm64] {
            let Ok(bytes) = binaries.for_arch(arch) else { continue };
            if memchr::memmem::find(bytes, USER_AGENT.as_bytes()).is_none() {
                return Err(Problem::new(
                    format!("cannot store the binary for {arch}"),
                    format!("it is not nodegraft {VERSION}, as this one is"),
                    format!(
                        "Name a build of this release with --binary, or replace nodegraft-linux-{arch}."
                    ),
                ));
            }
            found.push(Self { arch, bytes, digest: Digest::of(bytes) });
        }
        Ok(found)
    }

    pub fn record(&self) -> (String, StoredBinary) {
        (
            self.arch.to_string(),
            StoredBinary { digest: self.digest.clone(), version: VERSION.into() },
        )
    }
}

/// Uploads those that the bucket lacks.
pub async fn fill(session: &Session, name: &str, binaries: &[Binary<'_>]) -> Result<()> {
    let http = Http::for_uploads(session.http.proxy())?;
    let credentials = session.credentials().await?;
    let bucket = Bucket::new(&http, &credentials, name, &session.region)?;
    let present = bucket.keys().await.map_err(explain)?;
    for Binary { arch, bytes, digest } in binaries {
        let key = object_key(*arch, digest);
        if !present.contains(&key) {
            tracing::info!("uploading nodegraft for {arch} ({:.1} MB)", bytes.len() as f64 / 1e6);
            bucket.put(&key, bytes, false).await?;
        }
    }
    Ok(())
}

/// CloudFormation deletes only an empty bucket.
pub async fn empty(session: &Session, name: &str) -> Result<()> {
    let credentials = session.credentials().await?;
    let bucket = Bucket::new(&session.http, &credentials, name, &session.region)?;
    loop {
        let keys = match bucket.keys().await {
            Err(aws::Error::Refused(refusal)) if refusal.status == 404 => Vec::new(),
            listed => listed.map_err(explain)?,
        };
        if keys.is_empty() {
            return Ok(());
        }
        for key in keys {
            bucket.delete(&key).await.map_err(explain)?;
        }
    }
}
