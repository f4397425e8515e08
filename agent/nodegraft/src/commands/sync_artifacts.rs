use fleet::sync_artifacts::{self, SyncOptions};
use model::Problem;

use crate::cli::SyncArtifacts;
use crate::failure::Failure;
use crate::{console, output};

pub async fn run(arguments: SyncArtifacts) -> Result<(), Failure> {
    let options = SyncOptions {
        version: arguments.version.parse()?,
        arch: super::architecture(arguments.arch.as_deref())?,
        manifest: super::manifest(arguments.manifest.as_deref(), &arguments.region)?,
        region: arguments.region,
        bucket: arguments.s3_bucket,
        prefix: arguments.s3_prefix,
        profile: arguments.profile,
        public_read: arguments.public_read,
    };
    let proxy = crate::platform::proxy();
    let copy = sync_artifacts::run(&options, &proxy, console::download_progress());
    // Dropping the copy removes its downloads.
    let stop = artifacts::signals::stop_requested()?;
    let manifest = tokio::select! {
        done = super::within(arguments.timeout, "copy", copy) => done?,
        () = stop => Err(Problem::new("the copy is incomplete", "it was interrupted", "Run it again."))?,
    };
    console::finish();
    Ok(output::line(&manifest.display().to_string())?)
}
