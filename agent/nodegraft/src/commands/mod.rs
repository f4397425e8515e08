pub mod bundle;
pub mod cloud_init;
pub mod cni;
pub mod config;
pub mod credentials;
pub mod debug;
pub mod hosts;
pub mod hub;
pub mod init;
pub mod install;
pub mod manual;
pub mod overlay;
pub mod policy;
pub mod remove;
pub mod repair;
mod rollout;
pub mod shutdown;
pub mod sync_artifacts;
pub mod uninstall;
pub mod upgrade;

use std::path::PathBuf;
use std::time::Duration;

use engine::linux::Linux;
use engine::resources::HostOptions;
use fleet::binaries::BinaryPaths;
use model::os::Arch;
use model::{Digest, Problem, Result, partition};

pub fn this_machine(package_lock_timeout: Duration) -> Linux {
    let progress = crate::console::download_progress();
    Linux::new(HostOptions { package_lock_timeout, progress, in_daemon: false })
}

fn region(text: &str) -> Result<&str> {
    if !partition::is_region(text) {
        let what = format!("cannot install for the region {text:?}");
        return Err(Problem::new(what, "it is not an AWS region", "Give one like us-west-2."));
    }
    Ok(text)
}

/// `named` are the files of `--binary`.
fn binaries(named: Vec<PathBuf>) -> BinaryPaths {
    BinaryPaths { named, own: host::detect::own_binary() }
}

/// The one that `--arch` names, or else this machine's.
fn architecture(named: Option<&str>) -> Result<Arch> {
    match named {
        Some("amd64") => Ok(Arch::Amd64),
        Some(_) => Ok(Arch::Arm64),
        None => Arch::identify(std::env::consts::ARCH),
    }
}

/// The manifest that is named, or else AWS's for the region.
fn manifest(named: Option<&str>, region: &str) -> Result<String> {
    let published = partition::manifest_url(self::region(region)?);
    crate::cli::nodeadm::manifest_location(named.unwrap_or(published))
}

async fn within<T>(limit: Duration, job: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(limit, work).await.map_err(|_| {
        Problem::new(
            format!("the {job} has timed out"),
            format!("it did not finish in {}", humantime::format_duration(limit)),
            "Run it again with a longer --timeout.",
        )
    })?
}

const SHA256_FIX: &str = "Give --sha256 with what `sha256sum` prints for the binary.";

fn sha256(text: &str) -> Result<Digest> {
    Digest::parse(&text.trim().to_lowercase())
        .ok_or_else(|| Problem::new("cannot use --sha256", "it is not 64 hex digits", SHA256_FIX))
}
