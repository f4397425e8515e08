//! Packages that come and go as a set.

use std::collections::BTreeSet;

use model::nvidia::{Alternative, PackageSet};
use model::os::PackageManager;
use model::{Problem, Result};

use super::{Packages, apt, dnf};
use crate::process::Command;

/// For a line of apt's simulation, or of dnf's table.
fn brings_kernel(line: &str) -> bool {
    line.starts_with("Inst linux-image-")
        || [" kernel-core", " kernel-64k-core"].iter().any(|name| line.starts_with(name))
}

impl Packages {
    pub async fn has_set(&self, set: &PackageSet) -> bool {
        'alternatives: for Alternative { packages, .. } in &set.alternatives {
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
            return Err(Problem::new("cannot list the packages", output.error_message(), fix));
        }
        let lines = output.stdout.lines().filter_map(|line| line.split_once(' '));
        Ok(lines
            .filter(|(state, _)| !matches!(*state, "not-installed" | "config-files"))
            .map(|(_, name)| name.into())
            .collect())
    }

    /// Takes the first way that the repositories can satisfy.
    pub async fn install_set(&self, set: &PackageSet) -> Result<()> {
        let failed = |cause| Problem::new(format!("cannot install {}", set.name), cause, set.fix);
        let mut update_error = None;
        if self.manager == PackageManager::Apt {
            update_error = self.update_lists().await?;
        }
        self.wait_until_free().await?;
        let mut refusal = String::new();
        for Alternative { packages, metapackages } in &set.alternatives {
            let mut tries = vec![[packages.as_slice(), metapackages].concat(), packages.clone()];
            tries.dedup();
            for names in tries {
                if let Some(reason) = self.why_not_installable(&names).await? {
                    refusal = reason;
                    continue;
                }
                let output = self.run_install(&names, &[]).await?;
                if output.succeeded {
                    return Ok(());
                }
                return Err(failed(super::reason::of(&output)).fixed_by(
                    "Correct what the package manager reports. The log of a module's build is \
                         make.log under /var/lib/dkms. Then run the command again.",
                ));
            }
        }
        refusal.extend(update_error.map(|error| format!("\nBefore that, {error}")));
        Err(failed(refusal))
    }

    async fn why_not_installable(&self, names: &[String]) -> Result<Option<String>> {
        let output = match self.manager {
            PackageManager::Apt => apt::simulate_install(&self.proxy, names, Vec::new()).await?,
            PackageManager::Dnf => dnf::simulate_install(&self.proxy, names).await?,
        };
        // It would come without the rest of its modules, and be the next to boot.
        if output.stdout.lines().any(brings_kernel) {
            return Ok(Some("another kernel would be installed along with it".into()));
        }
        Ok(if output.succeeded { None } else { Some(super::reason::of(&output)) })
    }

    /// Removes all or none. Gives the error message if another package needs one of them.
    pub async fn remove_together(&self, names: &[String]) -> Result<Option<String>> {
        if names.is_empty() {
            return Ok(None);
        }
        self.wait_until_free().await?;
        let steps: &[&[&str]] = match self.manager {
            PackageManager::Apt => &[&["dpkg", "--dry-run", "--purge"], &["dpkg", "--purge"]],
            PackageManager::Dnf => &[&["rpm", "--erase", "--allmatches"]],
        };
        for words in steps {
            let arguments = words[1..].iter().copied().chain(names.iter().map(String::as_str));
            let command =
                Command::new(words[0], arguments).env("DEBIAN_FRONTEND", "noninteractive");
            let output = command.uninterruptible().output().await?;
            if !output.succeeded {
                return Ok(Some(super::reason::of(&output)));
            }
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_in_a_simulation_is_noticed_and_its_headers_are_not() {
        let kernels =
            ["Inst linux-image-6.8.0-90-generic (6.8.0-90)", " kernel-core  x86_64  5.14.0"];
        let others =
            [" kernel-devel  x86_64  5.14.0", "Package kernel-core-5.14.0 is already installed."];
        assert!(kernels.into_iter().all(brings_kernel) && !others.into_iter().any(brings_kernel));
    }
}
