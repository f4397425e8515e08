//! The systems that nodegraft supports.

use std::fmt;

use crate::{Problem, Result};

const SUPPORTED: &str = "Use one of these, on amd64 or arm64: Ubuntu 20.04, 22.04, 24.04 or 26.04; \
    Debian 12 or 13; RHEL, Rocky Linux, AlmaLinux or CentOS Stream 8, 9 or 10; Amazon Linux 2023.";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Distro {
    Ubuntu,
    Debian,
    Rhel,
    /// Rocky Linux, AlmaLinux and CentOS Stream.
    RhelLike,
    AmazonLinux,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PackageManager {
    Apt,
    Dnf,
}

/// The name and version of the RPM package that has this kernel.
pub fn rpm_kernel(release: &str) -> (&'static str, &str) {
    match release.strip_suffix("+64k") {
        Some(version) => ("kernel-64k", version),
        None => ("kernel", release),
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Os {
    pub distro: Distro,
    /// The first number of the version.
    pub release: u32,
    /// The suite name in apt repositories. Empty on RPM systems.
    pub codename: &'static str,
    pub name: String,
}

impl Os {
    /// Takes `ID`, `VERSION_ID` and `PRETTY_NAME` from os-release.
    pub fn identify(id: &str, version: &str, name: &str) -> Result<Self> {
        let release = version.split('.').next().and_then(|n| n.parse().ok()).unwrap_or(0);
        let (distro, codename) = match (id, version, release) {
            ("ubuntu", "20.04", _) => (Distro::Ubuntu, "focal"),
            ("ubuntu", "22.04", _) => (Distro::Ubuntu, "jammy"),
            ("ubuntu", "24.04", _) => (Distro::Ubuntu, "noble"),
            ("ubuntu", "26.04", _) => (Distro::Ubuntu, "resolute"),
            ("debian", _, 12) => (Distro::Debian, "bookworm"),
            ("debian", _, 13) => (Distro::Debian, "trixie"),
            ("rhel", _, 8..=10) => (Distro::Rhel, ""),
            ("rocky" | "almalinux", _, 8..=10) => (Distro::RhelLike, ""),
            ("centos", _, 8..=10) if !name.starts_with("CentOS Linux") => (Distro::RhelLike, ""),
            ("amzn", _, 2023) => (Distro::AmazonLinux, ""),
            _ => {
                return Err(Problem::new(
                    "this operating system is not supported",
                    format!("os-release describes {name:?} (ID {id:?}, VERSION_ID {version:?})"),
                    SUPPORTED,
                ));
            }
        };
        Ok(Self { distro, release, codename, name: name.to_owned() })
    }

    pub fn package_manager(&self) -> PackageManager {
        match self.distro {
            Distro::Ubuntu | Distro::Debian => PackageManager::Apt,
            Distro::Rhel | Distro::RhelLike | Distro::AmazonLinux => PackageManager::Dnf,
        }
    }

    /// The same for machines that can share packages.
    pub fn system(&self) -> String {
        let family = match self.distro {
            Distro::Ubuntu => "ubuntu",
            Distro::Debian => "debian",
            Distro::Rhel => "rhel",
            // Each has release packages and keys of its own.
            Distro::RhelLike => self.name.split(' ').next().unwrap_or_default(),
            Distro::AmazonLinux => "amzn",
        };
        format!("{}-{}", family.to_lowercase(), self.release)
    }

    pub fn is_enterprise_linux(&self) -> bool {
        matches!(self.distro, Distro::Rhel | Distro::RhelLike)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Arch {
    Amd64,
    Arm64,
}

impl Arch {
    /// Takes the output of `uname -m`.
    pub fn identify(machine: &str) -> Result<Self> {
        match machine {
            "x86_64" => Ok(Self::Amd64),
            "aarch64" | "arm64" => Ok(Self::Arm64),
            _ => Err(Problem::new(
                "this processor is not supported",
                format!("the kernel reports the architecture {machine:?}"),
                SUPPORTED,
            )),
        }
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_systems_are_refused_with_the_list() {
        for (id, version, name) in [
            ("ubuntu", "18.04", "Ubuntu 18.04.6 LTS"),
            ("ubuntu", "24.10", "Ubuntu 24.10"),
            ("debian", "11", "Debian GNU/Linux 11 (bullseye)"),
            ("debian", "", "Debian GNU/Linux forky/sid"),
            ("centos", "8", "CentOS Linux 8"),
            ("rhel", "7.9", "Red Hat Enterprise Linux Server 7.9"),
            ("amzn", "2", "Amazon Linux 2"),
            ("fedora", "42", "Fedora Linux 42"),
        ] {
            let problem = Os::identify(id, version, name).unwrap_err();
            assert!(problem.cause.contains(name), "{problem}");
            assert_eq!(problem.fix, SUPPORTED);
        }
        assert_eq!(Arch::identify("riscv64").unwrap_err().fix, SUPPORTED);
    }
}
