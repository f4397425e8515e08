//! The commands of a workstation. Nothing here needs Linux.

pub mod bundle;
pub mod cloud_init;
pub mod config;
mod dispatch;
pub mod hosts;
pub mod hub;
mod interrupts;
mod joining;
pub mod manual;
mod nodes;
pub mod policy;
pub mod remove;
mod rollout;
mod setup;
pub mod sync_artifacts;

use std::path::PathBuf;
use std::time::Duration;

use fleet::binaries::BinaryPaths;
use model::os::Arch;
use model::{Digest, Problem, Result, partition};

pub use self::dispatch::dispatch;
use crate::failure::Failure;

const RUN_IT_THERE: &str = "Log in to that machine, and run it there.";

fn needs_linux(fix: &str) -> Failure {
    let cause = "it runs on the Linux machine itself that is, or is to be, a node or a hub";
    Problem::new("this command cannot run on this system", cause, fix).into()
}

pub fn region(text: &str) -> Result<&str> {
    if !partition::is_region(text) {
        let what = format!("cannot install for the region {text:?}");
        return Err(Problem::new(what, "it is not an AWS region", "Give one like us-west-2."));
    }
    Ok(text)
}

/// `named` are the files of `--binary`.
fn binaries(named: Vec<PathBuf>) -> BinaryPaths {
    BinaryPaths { named, own: crate::platform::own_binary() }
}

/// The one that `--arch` names, or else the likeliest.
fn architecture(named: Option<&str>) -> Result<Arch> {
    match named {
        Some("amd64") => Ok(Arch::Amd64),
        Some(_) => Ok(Arch::Arm64),
        None => crate::platform::node_architecture(),
    }
}

/// The manifest that is named, or else AWS's for the region.
fn manifest(named: Option<&str>, region: &str) -> Result<String> {
    let published = partition::manifest_url(self::region(region)?);
    crate::cli::nodeadm::manifest_location(named.unwrap_or(published))
}

pub async fn within<T>(
    limit: Duration,
    job: &str,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::time::timeout(limit, work).await.map_err(|_| {
        Problem::new(
            format!("the {job} has timed out"),
            format!("it did not finish in {}", humantime::format_duration(limit)),
            "Run it again with a longer --timeout.",
        )
    })?
}

const SHA256_FIX: &str = "Give --sha256 with what `sha256sum` prints for the binary.";

pub fn sha256(text: &str) -> Result<Digest> {
    Digest::parse(&text.trim().to_lowercase())
        .ok_or_else(|| Problem::new("cannot use --sha256", "it is not 64 hex digits", SHA256_FIX))
}
