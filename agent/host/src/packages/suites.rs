//! Packages that come and go as a set.

use std::collections::BTreeSet;

use model::nvidia::{Alternative, PackageSet};
use model::os::PackageManager;
use model::{Problem, Result};

use super::{Packages, apt, busy, dnf};
use crate::process::{Command, Output};

/// For a line of apt's rehearsal, or of dnf's table.
fn brings_kernel(line: &str) -> bool {
    line.starts_with("Inst linux-image-")
        || [" kernel-core", " kernel-64k-core"].iter().any(|name| line.starts_with(name))
}

impl Packages {
    pub async fn has_suite(&self, suite: &PackageSet) -> bool {
        'alternatives: for Alternative { packages, .. } in &suite.alternatives {
            for name in packages {
                if !self.is_installed(name).await {
                    continue 'alternatives;
                }
            }
            return true;
        }
        false
    }

    /// Every package that is installed, if only in part.
    pub async fn names(&self) -> Result<BTreeSet<String>> {
        let query = match self.manager {
            PackageManager::Apt => Command::new(
                "dpkg-query",
                ["--show", "--showformat=${db:Status-Status} ${binary:Package}\n"],
            ),
            PackageManager::Dnf => Command::new("rpm", ["-qa", "--queryformat=present %{NAME}\n"]),
        };
        let output = query.output().await?;
        if !output.succeeded {
            let fix = "Repair the package database.";
            return Err(Problem::new("cannot list the packages", output.complaint(), fix));
        }
        let lines = output.stdout.lines().filter_map(|line| line.split_once(' '));
        Ok(lines
            .filter(|(state, _)| !matches!(*state, "not-installed" | "config-files"))
            .map(|(_, name)| name.into())
            .collect())
    }

    /// Takes the first way that the repositories can satisfy.
    pub async fn install_suite(&self, suite: &PackageSet) -> Result<()> {
        let failed =
            |cause| Problem::new(format!("cannot install {}", suite.name), cause, suite.fix);
        let mut lists = None;
        if self.manager == PackageManager::Apt {
            busy::wait(&[apt::LISTS_LOCK], self.patience).await?;
            lists = apt::update(&self.proxy, &[]).await?;
        }
        self.wait_until_free().await?;
        let mut refusal = String::new();
        for Alternative { packages, metapackages } in &suite.alternatives {
            let mut tries = vec![[packages.as_slice(), metapackages].concat(), packages.clone()];
            tries.dedup();
            for names in tries {
                if let Some(complaint) = self.objection(&names).await? {
                    refusal = complaint;
                    continue;
                }
                let output = self.install_now(&names).await?;
                return output.succeeded.then_some(()).ok_or_else(|| {
                    failed(output.complaint()).fixed_by(
                        "Correct what the package manager reports. The log of a module's build is \
                         make.log under /var/lib/dkms. Then run the command again.",
                    )
                });
            }
        }
        refusal.extend(lists.map(|complaint| format!("\nBefore that, {complaint}")));
        Err(failed(refusal))
    }

    async fn objection(&self, names: &[String]) -> Result<Option<String>> {
        let output = match self.manager {
            PackageManager::Apt => apt::rehearse(&self.proxy, names).await?,
            PackageManager::Dnf => dnf::rehearse(&self.proxy, names).await?,
        };
        // It would come without the rest of its modules, and be the next to boot.
        if output.stdout.lines().any(brings_kernel) {
            return Ok(Some("another kernel would be installed along with it".into()));
        }
        Ok((!output.succeeded).then(|| output.complaint()))
    }

    async fn install_now(&self, names: &[String]) -> Result<Output> {
        match self.manager {
            PackageManager::Apt => apt::install(&self.proxy, names, &[], self.patience).await,
            PackageManager::Dnf => dnf::install(&self.proxy, names, &[]).await,
        }
    }

    /// Removes all or none. Gives the complaint if another package needs one of them.
    pub async fn remove_together(&self, names: &[String]) -> Result<Option<String>> {
        self.wait_until_free().await?;
        let steps: &[&[&str]] = match self.manager {
            PackageManager::Apt => &[&["dpkg", "--dry-run", "--purge"], &["dpkg", "--purge"]],
            PackageManager::Dnf => &[&["rpm", "--erase", "--allmatches"]],
        };
        for words in steps.iter().filter(|_| !names.is_empty()) {
            let arguments = words[1..].iter().copied().chain(names.iter().map(String::as_str));
            let command =
                Command::new(words[0], arguments).env("DEBIAN_FRONTEND", "noninteractive");
            let output = command.uninterruptible().output().await?;
            if !output.succeeded {
                return Ok(Some(output.complaint()));
            }
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_in_a_rehearsal_is_noticed_and_its_headers_are_not() {
        let kernels =
            ["Inst linux-image-6.8.0-90-generic (6.8.0-90)", " kernel-core  x86_64  5.14.0"];
        let others =
            [" kernel-devel  x86_64  5.14.0", "Package kernel-core-5.14.0 is already installed."];
        assert!(kernels.into_iter().all(brings_kernel) && !others.into_iter().any(brings_kernel));
    }
}
