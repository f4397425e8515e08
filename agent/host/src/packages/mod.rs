//! The machine's package manager. It upgrades nothing but nodegraft, and never removes more than it is told.

mod apt;
mod busy;
mod dnf;
mod reason;
mod sets;
mod versions;

use std::path::{Path, PathBuf};
use std::time::Duration;

use artifacts::files::Explain;
use model::os::PackageManager;
use model::resource::Package;
use model::{Problem, Result, Version};
use net::ProxyConfig;
use tokio::sync::OnceCell;

use crate::process;

pub struct Packages {
    manager: PackageManager,
    /// How long to wait for another process that is using the package manager.
    lock_timeout: Duration,
    proxy: ProxyConfig,
    /// apt's lists are refreshed once. The inner value is its error message, if any.
    refreshed: OnceCell<Result<Option<String>>>,
}

/// Which lists of packages a question goes by.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lists {
    /// The machine's own, after an update that the install then need not repeat.
    Own,
    /// Copies that are thrown away, so that the machine stays as it is.
    Scratch,
}

/// A package as it is installed.
pub struct Installed {
    name: String,
    version: String,
}

impl std::fmt::Display for Installed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}", self.name, self.version)
    }
}

impl Packages {
    pub fn new(manager: PackageManager, lock_timeout: Duration, proxy: &ProxyConfig) -> Self {
        Self { manager, lock_timeout, proxy: proxy.clone(), refreshed: OnceCell::new() }
    }

    async fn is_installed(&self, name: &str) -> bool {
        match self.manager {
            PackageManager::Apt => apt::is_installed(name).await,
            PackageManager::Dnf => dnf::is_installed(name).await,
        }
    }

    pub async fn missing(&self, packages: &[Package]) -> Vec<String> {
        let mut missing = Vec::new();
        for package in packages {
            let present = match package.unless_binary {
                Some(program) => process::find(program).is_some(),
                None => self.is_installed(&package.name).await,
            };
            if !present {
                missing.push(package.name.clone());
            }
        }
        missing
    }

    /// The package that has this path, whether or not the file is there.
    pub async fn owner(&self, path: &str) -> Option<Installed> {
        let line = match self.manager {
            PackageManager::Apt => apt::owner(path).await,
            PackageManager::Dnf => dnf::owner(path).await,
        }?;
        let (name, version) = line.lines().next()?.split_once(' ')?;
        Some(Installed { name: name.into(), version: version.into() })
    }

    /// Whether the file has the content that its package gave it. Both tools flag another with a 5.
    pub async fn is_intact(&self, package: &Installed, path: &str) -> bool {
        let command = match self.manager {
            PackageManager::Apt => process::Command::new("dpkg", ["--verify", "--", &package.name]),
            PackageManager::Dnf => {
                process::Command::new("rpm", ["--verify", "--noscripts", "--nodeps", &package.name])
            }
        };
        let differs =
            |line: &str| line.ends_with(&format!(" {path}")) && line.get(2..3) == Some("5");
        command.output().await.is_ok_and(|output| !output.stdout.lines().any(differs))
    }

    pub fn reinstall_command(&self, Installed { name, .. }: &Installed) -> String {
        match self.manager {
            PackageManager::Apt => format!("apt-get install --reinstall {name}"),
            PackageManager::Dnf => format!("dnf reinstall {name}"),
        }
    }

    /// The version that the repositories offer, if they can be reached.
    pub async fn offer(&self, name: &str) -> Result<Option<Version>> {
        Ok(match self.manager {
            PackageManager::Apt => apt::offer(&self.proxy, name, &[], self.refresh().await?).await,
            PackageManager::Dnf => {
                self.wait_until_free().await?;
                dnf::candidate(&self.proxy, name, None).await
            }
        })
    }

    /// Like [`Self::offer`], with lists that are thrown away, so that the machine stays as it is.
    pub async fn peek_offer(&self, name: &str) -> Option<Version> {
        let scratch = tempfile::tempdir().ok()?;
        match self.manager {
            PackageManager::Apt => {
                let options = apt::scratch_options(scratch.path()).ok()?;
                apt::offer(
                    &self.proxy,
                    name,
                    &options,
                    apt::update(&self.proxy, &options).await.ok()?,
                )
                .await
            }
            PackageManager::Dnf => dnf::candidate(&self.proxy, name, Some(scratch.path())).await,
        }
    }

    /// Fails unless the repositories can be reached, and have the packages with all that they need.
    pub async fn check_installable(&self, names: &[String], lists: Lists) -> Result<()> {
        // In the middle of another's transaction, dependencies look unmet.
        match lists {
            Lists::Own => self.wait_until_free().await?,
            Lists::Scratch if self.check_is_free().await.is_err() => return Ok(()),
            Lists::Scratch => {}
        }
        let scratch = tempfile::tempdir().or_explain("write in", &std::env::temp_dir())?;
        let scratch = scratch.path();
        let mut update_error = None;
        let output = match (self.manager, lists) {
            (PackageManager::Dnf, Lists::Own) => dnf::simulate_install(&self.proxy, names).await?,
            (PackageManager::Dnf, Lists::Scratch) => {
                dnf::try_in(&self.proxy, names, scratch).await?
            }
            (PackageManager::Apt, _) => {
                let mut options = Vec::new();
                if lists == Lists::Own {
                    update_error = self.refresh().await?;
                } else {
                    options = apt::scratch_options(scratch).or_explain("write in", scratch)?;
                    update_error = apt::update(&self.proxy, &options).await?;
                }
                // Old lists may promise what can no longer be fetched.
                if update_error.is_some() && lists == Lists::Own {
                    apt::download_only(&self.proxy, names).await?
                } else {
                    apt::simulate_install(&self.proxy, names, options).await?
                }
            }
        };
        if output.succeeded { Ok(()) } else { Err(not_installed(names, &output, update_error)) }
    }

    async fn refresh(&self) -> Result<Option<String>> {
        self.refreshed.get_or_init(|| self.update_lists()).await.clone()
    }

    async fn update_lists(&self) -> Result<Option<String>> {
        busy::wait(&[apt::LISTS_LOCK], self.lock_timeout).await?;
        apt::update(&self.proxy, &[]).await
    }

    fn locks(&self) -> &[&str] {
        match self.manager {
            PackageManager::Apt => &apt::INSTALL_LOCKS,
            PackageManager::Dnf => &dnf::LOCKS,
        }
    }

    pub fn waits_for_lock(&self) -> bool {
        !self.lock_timeout.is_zero()
    }

    pub async fn wait_until_free(&self) -> Result<()> {
        busy::wait(self.locks(), self.lock_timeout).await
    }

    /// Fails at once if the package manager is in use, be it by a transaction of an earlier reconcile.
    pub async fn check_is_free(&self) -> Result<()> {
        busy::wait(self.locks(), Duration::ZERO).await
    }

    /// Says whether it is gone. A package that another one needs stays.
    pub async fn remove(&self, name: &str) -> Result<bool> {
        // dpkg may have been cut off halfway, and takes a name that it does not know.
        if self.manager == PackageManager::Dnf && !dnf::is_installed(name).await {
            return Ok(true);
        }
        self.wait_until_free().await?;
        let command = match self.manager {
            PackageManager::Apt => process::Command::new("dpkg", ["--purge", "--", name]),
            PackageManager::Dnf => process::Command::new("rpm", ["--erase", name]),
        };
        Ok(command.uninterruptible().output().await?.succeeded)
    }

    /// For after an install of ours that did not end. rpm needs nothing of the kind.
    pub async fn finish_interrupted(&self) -> Result<()> {
        self.wait_until_free().await?;
        match self.manager {
            PackageManager::Apt => apt::finish_interrupted().await,
            PackageManager::Dnf => Ok(()),
        }
    }

    /// Fetches a package with all that it needs on a bare system, and changes nothing on this one.
    pub async fn download(&self, name: &str, scratch: &Path) -> Result<Vec<PathBuf>> {
        let state = scratch.join("state");
        let folder = scratch.join(format!("package-{name}"));
        let (output, ending) = match self.manager {
            PackageManager::Apt => {
                (apt::download(&self.proxy, name, &state, &folder).await?, "deb")
            }
            PackageManager::Dnf => {
                (dnf::download(&self.proxy, name, &state, &folder).await?, "rpm")
            }
        };
        if !output.succeeded {
            let what = format!("cannot download the package {name}");
            return Err(Problem::new(
                what,
                reason::of(&output),
                "Check this machine's repositories.",
            ));
        }
        let mut found = artifacts::files::list(&folder);
        found.retain(|file| file.extension() == Some(ending.as_ref()));
        Ok(found)
    }

    /// Installs from what [`Self::download`] has fetched, with no network. Each of the `files` is the
    /// name that it was fetched under, and its path now.
    pub async fn install_from(&self, names: &[String], files: &[(&str, PathBuf)]) -> Result<()> {
        // The package managers go by a file's name.
        let mut folder = tempfile::tempdir().or_explain("write in", &std::env::temp_dir())?;
        let mut links = Vec::new();
        for (name, path) in files {
            let link = folder.path().join(name);
            std::os::unix::fs::symlink(path, &link).or_explain("write", &link)?;
            links.push(link);
        }
        self.wait_until_free().await?;
        // A transaction that outlives the wait for it still needs the links.
        folder.disable_cleanup(true);
        let output = self.run_install(names, &links).await?;
        folder.disable_cleanup(false);
        if output.succeeded {
            return Ok(());
        }
        Err(Problem::new(
            format!("cannot install the packages {} from the bundle", names.join(", ")),
            reason::of(&output),
            "Make the bundle on a machine at this one's patch level, or install them by hand.",
        ))
    }

    /// `new_sources` says that a repository was added since this run began.
    pub async fn install(&self, names: &[String], new_sources: bool) -> Result<()> {
        let update_error = match self.manager {
            PackageManager::Apt if new_sources => self.update_lists().await?,
            PackageManager::Apt => self.refresh().await?,
            PackageManager::Dnf => None,
        };
        self.wait_until_free().await?;
        let output = self.run_install(names, &[]).await?;
        if output.succeeded { Ok(()) } else { Err(not_installed(names, &output, update_error)) }
    }

    async fn run_install(&self, names: &[String], files: &[PathBuf]) -> Result<process::Output> {
        match self.manager {
            PackageManager::Apt => apt::install(&self.proxy, names, files, self.lock_timeout).await,
            PackageManager::Dnf => dnf::install(&self.proxy, names, files).await,
        }
    }
}

fn not_installed(
    names: &[String],
    output: &process::Output,
    update_error: Option<String>,
) -> Problem {
    let mut cause = reason::of(output);
    cause.extend(update_error.map(|error| format!("\nBefore that, {error}")));
    let mut fix = "Correct what the package manager reports, or install them by hand. Then run the command again.".to_owned();
    if names.iter().any(|name| name.starts_with("kernel")) {
        fix += " Repositories drop the modules of old kernels: if this is one, update the system and reboot.";
    }
    Problem::new(format!("cannot install the packages {}", names.join(", ")), cause, fix)
}
