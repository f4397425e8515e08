use std::path::{Path, PathBuf};

use model::{Result, Version};
use net::ProxyConfig;

use crate::process::{Command, Output};

/// rpm's, then dnf's own, for which dnf would wait in silence and without end.
pub const LOCKS: [&str; 5] = [
    "/var/lib/rpm/.rpm.lock",
    "/usr/lib/sysimage/rpm/.rpm.lock",
    "/var/cache/dnf/metadata_lock.pid",
    "/var/cache/dnf/download_lock.pid",
    "/var/lib/dnf/rpmdb_lock.pid",
];

async fn dnf(
    proxy: &ProxyConfig,
    mut arguments: Vec<String>,
    lifetime: fn(Command) -> Command,
) -> Result<Output> {
    crate::proxy::run_through(proxy, |trusted| {
        arguments.extend(trusted.map(|file| format!("--setopt=sslcacert={}", file.display())));
        lifetime(Command::new("dnf", arguments))
    })
    .await
}

pub async fn is_installed(name: &str) -> bool {
    Command::new("rpm", ["--query", "--quiet", name]).answer().await.is_some()
}

/// Its name and version.
pub async fn owner(path: &str) -> Option<String> {
    Command::new("rpm", ["--query", "--queryformat=%{NAME} %{EVR}\n", "--file", path])
        .answer()
        .await
}

fn scratch_options(directory: &Path) -> [String; 3] {
    ["cachedir", "logdir", "persistdir"]
        .map(|option| format!("--setopt={option}={}", directory.display()))
}

pub async fn candidate(proxy: &ProxyConfig, name: &str, scratch: Option<&Path>) -> Option<Version> {
    let mut arguments = ["repoquery", "--quiet", "--assumeyes", "--queryformat=%{version}\n", name]
        .map(String::from)
        .to_vec();
    arguments.extend(scratch.into_iter().flat_map(scratch_options));
    dnf(proxy, arguments, Command::long_running)
        .await
        .ok()
        .filter(|output| output.succeeded)?
        .stdout
        .lines()
        .filter_map(Version::find)
        .max()
}

const INSTALL: [&str; 3] = ["install", "--assumeyes", "--setopt=install_weak_deps=False"];

/// With `files`, dnf asks no repository, and installs those that the machine has no version of.
pub async fn install(proxy: &ProxyConfig, names: &[String], files: &[PathBuf]) -> Result<Output> {
    let mut arguments = INSTALL.map(String::from).to_vec();
    if files.is_empty() {
        arguments.extend_from_slice(names);
    } else {
        // The machine may meet a need with another package, which that file would clash with.
        arguments.extend(["--disablerepo=*", "--skip-broken"].map(String::from));
    }
    for file in files.iter().map(|file| file.to_string_lossy()) {
        let query = ["--query", "--nosignature", "--queryformat=%{NAME}", "--package", &file];
        if !is_installed(&Command::new("rpm", query).answer().await.unwrap_or_default()).await {
            arguments.push(file.into());
        }
    }
    dnf(proxy, arguments, Command::uninterruptible).await
}

/// Succeeds if dnf can install them. What it downloads serves the install.
pub async fn simulate_install(proxy: &ProxyConfig, names: &[String]) -> Result<Output> {
    let arguments = [&INSTALL.map(String::from), &["--downloadonly".into()][..], names].concat();
    // It may import a signing key into rpm's database.
    dnf(proxy, arguments, Command::uninterruptible).await
}

/// Like [`simulate_install`], for a package that may be newer than dnf's lists.
pub async fn download_fresh(proxy: &ProxyConfig, exact: &str) -> Result<Output> {
    simulate_install(proxy, &["--refresh".into(), exact.into()]).await
}

pub async fn download_installed(proxy: &ProxyConfig, name: &str, folder: &Path) -> Result<Output> {
    let mut arguments =
        ["reinstall", "--assumeyes", "--downloadonly", name].map(String::from).to_vec();
    arguments.push(format!("--downloaddir={}", folder.display()));
    dnf(proxy, arguments, Command::uninterruptible).await
}

/// Like [`simulate_install`], and writes only in `scratch`. It imports no key, and installs nothing.
pub async fn try_in(proxy: &ProxyConfig, names: &[String], scratch: &Path) -> Result<Output> {
    let mut arguments = INSTALL.map(String::from).to_vec();
    arguments.extend(["--downloadonly", "--nogpgcheck"].map(String::from));
    arguments.extend(scratch_options(scratch));
    arguments.extend_from_slice(names);
    dnf(proxy, arguments, Command::long_running).await
}

/// Fetches a package and all that it needs, as for a machine that has nothing, into `folder`.
pub async fn download(
    proxy: &ProxyConfig,
    name: &str,
    scratch: &Path,
    folder: &Path,
) -> Result<Output> {
    let mut arguments = INSTALL.map(String::from).to_vec();
    arguments.extend(["--downloadonly", "--releasever=/", name].map(String::from));
    arguments.push(format!("--installroot={}", scratch.display()));
    arguments.push(format!("--downloaddir={}", folder.display()));
    dnf(proxy, arguments, Command::long_running).await
}
