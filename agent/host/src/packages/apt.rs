use std::path::{Path, PathBuf};
use std::time::Duration;

use model::{Result, Version};
use net::ProxyConfig;

use crate::process::{Command, Output};
use artifacts::files::Explain;

pub const LISTS_LOCK: &str = "/var/lib/apt/lists/lock";
pub const INSTALL_LOCKS: [&str; 3] =
    ["/var/lib/dpkg/lock-frontend", "/var/lib/dpkg/lock", "/var/cache/apt/archives/lock"];

fn apt(tool: &str, options: &[String], arguments: &[&str]) -> Command {
    let options = options
        .iter()
        .map(String::as_str)
        .chain(["Acquire::http::Timeout=15", "Acquire::Retries=1"]);
    Command::new(tool, options.flat_map(|option| ["-o", option]).chain(arguments.iter().copied()))
        .env("DEBIAN_FRONTEND", "noninteractive")
        // needrestart would otherwise restart other people's services.
        .env("NEEDRESTART_SUSPEND", "1")
}

/// For the calls that go to the network, or change the machine.
async fn apt_get(
    proxy: &ProxyConfig,
    options: &[String],
    arguments: &[&str],
    lifetime: fn(Command) -> Command,
) -> Result<Output> {
    crate::proxy::run_through(proxy, |trusted| {
        let mut options = options.to_vec();
        options.extend(trusted.map(|file| format!("Acquire::https::CAInfo={}", file.display())));
        lifetime(apt("apt-get", &options, arguments))
    })
    .await
}

pub fn scratch_options(directory: &Path) -> std::io::Result<Vec<String>> {
    std::fs::create_dir_all(directory.join("partial"))?;
    let directory = directory.display();
    Ok(vec![
        format!("Dir::State::Lists={directory}"),
        format!("Dir::Cache={directory}"),
        "APT::Sandbox::User=root".into(),
    ])
}

pub async fn is_installed(name: &str) -> bool {
    let query =
        Command::new("dpkg-query", ["--show", "--showformat=${db:Status-Status}", "--", name]);
    query.answer().await.is_some_and(|status| status == "installed")
}

/// Its name and version. A diverted path is its administrator's, and has none.
pub async fn owner(path: &str) -> Option<String> {
    let found = Command::new("dpkg-query", ["--search", "--", path]).answer().await?;
    let name = found.split(':').next().filter(|name| !name.contains(' '))?;
    Command::new("dpkg-query", ["--show", "--showformat=${Package} ${Version}", "--", name])
        .answer()
        .await
}

/// Gives apt's error message if a repository failed. One dead repository need not stop an install.
pub async fn update(proxy: &ProxyConfig, options: &[String]) -> Result<Option<String>> {
    let output = apt_get(proxy, options, &["update", "-qq"], Command::long_running).await?;
    // apt succeeds with a warning where it can fall back on old lists.
    if output.succeeded && !output.stderr.contains("Failed to fetch") {
        return Ok(None);
    }
    Ok(Some(output.error_message()))
}

/// After an `update_error` the lists may be old, so the package counts only if it can be fetched.
pub async fn offer(
    proxy: &ProxyConfig,
    name: &str,
    options: &[String],
    update_error: Option<String>,
) -> Option<Version> {
    let version = candidate(name, options).await;
    let Some(update_error) = update_error else { return version };
    if version.is_some() && can_fetch(proxy, name, options).await.unwrap_or(false) {
        return version;
    }
    tracing::info!("the system's {name} is out of reach: {update_error}");
    None
}

async fn can_fetch(proxy: &ProxyConfig, name: &str, options: &[String]) -> Option<bool> {
    let folder = tempfile::tempdir().ok()?;
    let options = [options, &archive_options(folder.path()).ok()?].concat();
    Some(fetch(proxy, name, &options).await.ok()?.succeeded)
}

pub async fn candidate(name: &str, options: &[String]) -> Option<Version> {
    let policy = apt("apt-cache", options, &["policy", "--", name]).answer().await?;
    Version::find(policy.lines().find_map(|line| line.trim().strip_prefix("Candidate:"))?)
}

/// apt does nothing more once dpkg has been cut off. What this cannot fix, apt goes on to report.
pub async fn finish_interrupted() -> Result<()> {
    let arguments = ["--force-confdef", "--force-confold", "--configure", "--pending"];
    let dpkg = Command::new("dpkg", arguments).env("DEBIAN_FRONTEND", "noninteractive");
    dpkg.uninterruptible().output().await.map(drop)
}

/// With `files`, apt picks from those and asks no repository.
pub async fn install(
    proxy: &ProxyConfig,
    names: &[String],
    files: &[PathBuf],
    lock_timeout: Duration,
) -> Result<Output> {
    let mut options = vec![
        format!("DPkg::Lock::Timeout={}", lock_timeout.as_secs()),
        "DPkg::Options::=--force-confdef".into(),
        "DPkg::Options::=--force-confold".into(),
    ];
    if !files.is_empty() {
        let unset = ["Dir::Etc::SourceList=/dev/null", "Dir::Etc::SourceParts=/dev/null"];
        let unsaved =
            ["Dir::Cache::pkgcache=", "Dir::Cache::srcpkgcache=", "APT::Sandbox::User=root"];
        options.extend(unset.into_iter().chain(unsaved).map(String::from));
        options.extend(files.iter().map(|file| format!("APT::Sources::With::={}", file.display())));
    }
    apt_get(proxy, &options, &installing(names), Command::uninterruptible).await
}

/// Succeeds if apt can install them.
pub async fn simulate_install(
    proxy: &ProxyConfig,
    names: &[String],
    mut options: Vec<String>,
) -> Result<Output> {
    options.push("APT::Get::Simulate=true".into());
    apt_get(proxy, &options, &installing(names), Command::long_running).await
}

/// Succeeds if apt's own cache has all that their install needs, or can get it.
pub async fn download_only(proxy: &ProxyConfig, names: &[String]) -> Result<Output> {
    let options = ["APT::Get::Download-Only=true".into()];
    apt_get(proxy, &options, &installing(names), Command::long_running).await
}

/// The newest revision of that version, as apt spells it.
pub async fn listed_version(name: &str, version: Version) -> Option<String> {
    let table = apt("apt-cache", &[], &["madison", "--", name]).answer().await?;
    let mut listed = table.lines().filter_map(|line| Some(line.split('|').nth(1)?.trim()));
    listed.find(|listed| Version::find(listed) == Some(version)).map(str::to_owned)
}

pub enum Extent {
    Download,
    Install,
}

/// `exact` is `NAME=VERSION`, and may be older than what is installed.
pub async fn change_version(proxy: &ProxyConfig, exact: &str, extent: Extent) -> Result<Output> {
    let mut options = vec!["APT::Get::allow-downgrades=true".to_owned()];
    let lifetime = match extent {
        Extent::Download => {
            options.push("APT::Get::Download-Only=true".into());
            Command::long_running
        }
        Extent::Install => Command::uninterruptible,
    };
    apt_get(proxy, &options, &installing(&[exact.to_owned()]), lifetime).await
}

pub async fn download_installed(proxy: &ProxyConfig, name: &str, folder: &Path) -> Result<Output> {
    let query = Command::new("dpkg-query", ["--show", "--showformat=${Version}", "--", name]);
    let version = query.answer().await.unwrap_or_default();
    let mut options = archive_options(folder).or_explain("write in", folder)?.to_vec();
    options.push("APT::Get::ReInstall=true".into());
    fetch(proxy, &format!("{name}={version}"), &options).await
}

/// For downloads that go to `folder`, and leave apt's own cache and its locks alone.
fn archive_options(folder: &Path) -> std::io::Result<[String; 3]> {
    std::fs::create_dir_all(folder.join("partial"))?;
    Ok([
        format!("Dir::Cache::Archives={}", folder.display()),
        "APT::Sandbox::User=root".into(),
        "Debug::NoLocking=1".into(),
    ])
}

fn installing(names: &[String]) -> Vec<&str> {
    let verb = ["install", "-y", "-q", "--no-install-recommends", "--no-remove", "--"];
    verb.into_iter().chain(names.iter().map(String::as_str)).collect()
}

/// Fetches a package and all that it needs, as for a machine that has nothing, into `folder`.
pub async fn download(
    proxy: &ProxyConfig,
    name: &str,
    scratch: &Path,
    folder: &Path,
) -> Result<Output> {
    let is_new = !scratch.join("partial").exists();
    let mut options = scratch_options(scratch).or_explain("write in", scratch)?;
    if is_new {
        update(proxy, &options).await?;
    }
    options.extend(archive_options(folder).or_explain("write in", folder)?);
    options.push("Dir::State::status=/dev/null".into());
    fetch(proxy, name, &options).await
}

async fn fetch(proxy: &ProxyConfig, name: &str, options: &[String]) -> Result<Output> {
    apt_get(
        proxy,
        options,
        &["install", "-y", "-q", "--download-only", "--no-install-recommends", "--", name],
        Command::long_running,
    )
    .await
}
