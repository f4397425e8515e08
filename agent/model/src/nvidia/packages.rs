//! The packages of the driver and the container toolkit on each system.

use super::cards::{self, Choice, DEBIANS_OWN, Modules, Switches};
use super::repositories::{self, RepositoryFile};
use super::{NvidiaFacts, Signing};
use crate::os::{Arch, Distro, Os, rpm_kernel};
use crate::{Problem, Result};

pub const DRIVER: &str = "nvidia-driver";
pub const TOOLKIT: &str = "nvidia-container-toolkit";

/// `spec.nvidia`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Nvidia {
    /// The driver and the toolkit may be installed if they are missing.
    pub install: bool,
    pub device_plugin: bool,
    /// `None` leaves the kind to the cards.
    pub kernel_modules: Option<Modules>,
}

/// Packages that come and go together, apart from those that the node itself needs.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PackageSet {
    pub name: &'static str,
    /// The first that the repositories can satisfy is taken, and any one is enough.
    pub alternatives: Vec<Alternative>,
    /// It does its job now, whichever of its packages are there.
    pub works: bool,
    /// What to do if no alternative can be installed.
    pub fix: &'static str,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Alternative {
    pub packages: Vec<String>,
    /// Metapackages that bring the same for future kernels. They are left out if they do not fit.
    pub metapackages: Vec<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Setup {
    /// `None` where a driver is kept.
    pub choice: Option<Choice>,
    pub sources: Vec<RepositoryFile>,
    pub toolkit: Option<PackageSet>,
    pub driver: Option<PackageSet>,
}

/// Whether a package that came with a package set is part of it. Compilers and headers are not, and
/// neither is Ubuntu's kernel of the flavour `nvidia`.
pub fn is_nvidias(package: &str) -> bool {
    if ["linux-", "kernel", "libnvme"].iter().any(|prefix| package.starts_with(prefix)) {
        return follows_kernel(package);
    }
    package.contains("nvidia")
        || ["libcuda", "libnv", "nvlsm"].iter().any(|prefix| package.starts_with(prefix))
}

/// Whether a package holds modules for one kernel. Those for later kernels come by themselves.
pub fn follows_kernel(package: &str) -> bool {
    let kinds = ["linux-modules", "linux-objects", "linux-signatures", "kmod"];
    package.split_once("-nvidia-").is_some_and(|(kind, branch)| {
        kinds.contains(&kind) && branch.starts_with(|c: char| c.is_ascii_digit())
    })
}

/// What to install, or why nothing can be.
pub fn setup(
    os: &Os,
    arch: Arch,
    kernel: &str,
    found: &NvidiaFacts,
    Nvidia { install, kernel_modules, .. }: Nvidia,
) -> Result<Setup> {
    cards::require_any(&found.cards)?;
    if let Some(loaded) = &found.loaded
        && found.library.is_none()
        && !found.ours
    {
        return Err(Problem::new(
            "cannot set the GPUs up",
            format!("NVIDIA's module {loaded} is loaded, and the machine lacks its libraries"),
            "Reboot if that driver has been removed. If it runs in a container, leave the GPUs to its operator.",
        ));
    }
    if !install {
        return require_installed(found).map(|()| Setup::default());
    }
    let alternative = Alternative { packages: vec![TOOLKIT.into()], metapackages: Vec::new() };
    let fix = "Check that this machine can reach nvidia.github.io.";
    let mut setup = Setup::default();
    if found.toolkit_is_ours || !found.toolkit {
        setup.sources = repositories::toolkit(os, &found.apt_sources);
        setup.toolkit = Some(PackageSet {
            name: TOOLKIT,
            alternatives: vec![alternative],
            works: found.toolkit,
            fix,
        });
    }
    if found.foreign_driver().is_some() {
        return Ok(setup);
    }
    let modules = kernel_modules.or(found.avoids_gsp().then_some(Modules::Proprietary));
    let choice = cards::choose(&found.cards, os, modules)?;
    let system = System { os, arch, kernel, found, choice };
    let (sources, mut alternatives) = match os.distro {
        Distro::Ubuntu => system.ubuntu(),
        Distro::Debian => system.debian()?,
        Distro::Rhel | Distro::RhelLike | Distro::AmazonLinux => system.rpm(),
    };
    if found.signing == Signing::VendorKey {
        // Canonical signs its precompiled modules for amd64 alone.
        if (os.distro, arch) != (Distro::Ubuntu, Arch::Amd64) {
            return Err(secure_boot());
        }
        alternatives.remove(0);
    }
    let fix = "Check that the repositories can be reached, and that Ubuntu's restricted and multiverse, \
        Debian's non-free, or Enterprise Linux's CRB, are among them. They drop the headers and \
        modules of old kernels: if this is one, update the system, reboot, and run the command again.";
    setup.sources.extend(sources);
    let works = found.driver_works() && (found.fabric_manager || found.switches.is_none());
    let driver = PackageSet { name: DRIVER, alternatives, works, fix };
    Ok(Setup { choice: Some(choice), driver: Some(driver), ..setup })
}

fn require_installed(found: &NvidiaFacts) -> Result<()> {
    let missing = if found.library.is_none() {
        "driver"
    } else if !found.toolkit {
        "container toolkit"
    } else {
        return Ok(());
    };
    Err(Problem::new(
        "cannot offer the GPUs to pods",
        format!("NVIDIA's {missing} is not installed"),
        "Add --install-nvidia-drivers, or set spec.nvidia.install.",
    ))
}

fn secure_boot() -> Problem {
    Problem::new(
        "Secure Boot would reject NVIDIA's kernel module",
        "the module has to be built here, and the kernel does not trust the key that DKMS signs with",
        "Switch Secure Boot off. Or install dkms, run `dkms generate_mok` and `mokutil --import \
         /var/lib/dkms/mok.pub`, reboot, and confirm the key at the console.",
    )
}

struct System<'a> {
    os: &'a Os,
    arch: Arch,
    kernel: &'a str,
    found: &'a NvidiaFacts,
    choice: Choice,
}

impl System<'_> {
    fn open(&self, suffix: &'static str) -> &'static str {
        if self.choice.modules == Modules::Open { suffix } else { "" }
    }

    /// The branch until a driver is there, and from then on its exact version.
    fn version(&self, after_whole: &str) -> String {
        let NvidiaFacts { library, loaded, .. } = self.found;
        let whole = library.as_ref().or(loaded.as_ref());
        whole.map_or(format!("{}.*", self.choice.branch), |version| {
            format!("{version}{after_whole}")
        })
    }

    /// `suffix` is what this system adds to the names.
    fn fabric(&self, suffix: &str) -> Vec<String> {
        let Some(switches) = self.found.switches else { return Vec::new() };
        let mut names =
            vec![format!("nvidia-fabricmanager{suffix}"), format!("libnvidia-nscq{suffix}")];
        if switches == Switches::InfiniBand {
            names.extend(["nvlsm", "infiniband-diags"].map(String::from));
        }
        names
    }

    fn with_headers(&self, mut packages: Vec<String>) -> Alternative {
        packages.push(format!("linux-headers-{}", self.kernel));
        let series = self.found.kernel_series.iter();
        Alternative {
            packages,
            metapackages: series.map(|series| format!("linux-headers-{series}")).collect(),
        }
    }

    fn ubuntu(&self) -> (Vec<RepositoryFile>, Vec<Alternative>) {
        let server = format!("{}-server", self.choice.branch);
        let kind = format!("{server}{}", self.open("-open"));
        let with = |modules: String| {
            let mut packages = vec![
                modules,
                format!("nvidia-headless-no-dkms-{kind}"),
                format!("nvidia-utils-{server}"),
                format!("libnvidia-encode-{server}"),
            ];
            packages.extend(self.fabric(&format!("-{}", self.choice.branch)));
            packages
        };
        let modules = |kernel: &String| {
            format!("linux-modules-nvidia-{kind}-{}", kernel.replace("virtual", "generic"))
        };
        let precompiled = Alternative {
            packages: with(modules(&self.kernel.into())),
            metapackages: self.found.kernel_series.iter().map(modules).collect(),
        };
        let built = self.with_headers(with(format!("nvidia-dkms-{kind}")));
        let mut sources = vec![repositories::apt_hold(&self.version("-*"))];
        if self.found.switches == Some(Switches::InfiniBand) {
            let known = &self.found.apt_sources;
            sources.extend(repositories::nvlsm_for_ubuntu(self.os, self.arch, known));
        }
        if self.found.needs_kernel_hold() {
            sources.push(repositories::apt_kernel_hold(&self.found.kernel_series));
        }
        (sources, vec![built, precompiled])
    }

    fn debian(&self) -> Result<(Vec<RepositoryFile>, Vec<Alternative>)> {
        let known = &self.found.apt_sources;
        let modules = format!("nvidia-kernel{}-dkms", self.open("-open"));
        let (mut sources, rest): (_, &[&str]) = match self.choice.branch {
            DEBIANS_OWN if self.found.switches.is_some() => {
                return Err(Problem::new(
                    "cannot install Fabric Manager, which this machine's NVSwitches need",
                    "Debian 13 has none for a driver that serves Volta",
                    "Use Debian 12, or another system.",
                ));
            }
            DEBIANS_OWN => (
                repositories::debians_non_free(self.os, known),
                &["nvidia-smi", "libcuda1", "libnvidia-encode1", "nvidia-persistenced"],
            ),
            _ => (
                repositories::nvidias_for_debian(self.os, self.arch, known),
                &["nvidia-driver-cuda"],
            ),
        };
        sources.push(repositories::apt_hold(&self.version("-*")));
        let packages = [modules].into_iter().chain(rest.iter().map(|&name| name.into()));
        Ok((sources, vec![self.with_headers(packages.chain(self.fabric("")).collect())]))
    }

    fn rpm(&self) -> (Vec<RepositoryFile>, Vec<Alternative>) {
        let Self { os, kernel, .. } = *self;
        let alternative = |modules: Vec<String>| Alternative {
            packages: [modules, vec!["nvidia-driver-cuda".into()], self.fabric("")].concat(),
            metapackages: Vec::new(),
        };
        let mut alternatives = Vec::new();
        // NVIDIA precompiles only the proprietary modules, and only for Red Hat's own kernels.
        if (os.distro, self.arch, self.choice.modules)
            == (Distro::Rhel, Arch::Amd64, Modules::Proprietary)
            && let Some((build, _)) = kernel.split_once(".el")
        {
            alternatives
                .push(alternative(vec![format!("kmod-nvidia-{}-{build}", self.version(""))]));
        }
        let kind = if self.choice.modules == Modules::Open { "open" } else { "latest" };
        let mut built = vec![format!("kmod-nvidia-{kind}-dkms")];
        if os.distro == Distro::AmazonLinux {
            let line = kernel.split('.').take(2).collect::<Vec<_>>().join(".");
            let name = if line == "6.1" { "kernel".into() } else { format!("kernel{line}") };
            built.extend(["devel", "modules-extra"].map(|part| format!("{name}-{part}-{kernel}")));
        } else {
            let (name, kernel) = rpm_kernel(kernel);
            built.push(format!("{name}-devel-{kernel}"));
            // dkms needs one of these, and dnf would take the newest, with its kernel.
            if os.release >= 9 {
                built.push(format!("{name}-devel-matched-{kernel}"));
            }
        }
        alternatives.push(alternative(built));
        (vec![repositories::nvidias_for_dnf(os, self.arch, &self.version(""))], alternatives)
    }
}
