//! Chooses where containerd comes from.

use serde::{Deserialize, Serialize};

use super::inherited::{self, Layer};
use crate::facts::Facts;

use crate::os::{Arch, Distro, Os, PackageManager};
use crate::release::Download;

use crate::{Minor, Problem, Result, Version, paths};

/// containerd's long-term line, with the runc that it is tested with.
pub const UPSTREAM: Provision =
    Provision::Upstream { containerd: Version(2, 3, 4), runc: Version(1, 4, 3) };

/// The source of containerd that the user names.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    Distro,
    Docker,
    Upstream,
    None,
}

impl Source {
    pub const NAMES: [&str; 4] = ["distro", "docker", "upstream", "none"];
    const ALL: [Self; 4] = [Self::Distro, Self::Docker, Self::Upstream, Self::None];

    pub fn parse(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|source| source.name() == name)
    }

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}

/// The choice, pinned at first install so that our own containerd is never taken for the host's.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Runtime {
    pub provision: Provision,
    /// The source that the user had named, if any.
    pub asked: Option<Source>,
    /// Where and how a containerd that was there first keeps its data. A change would hide its
    /// images and containers.
    pub root: Option<String>,
    pub state: Option<String>,
    pub snapshotter: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "source", rename_all = "lowercase")]
pub enum Provision {
    /// The host's own, which we configure but never install or remove.
    None,
    Distro {
        version: Option<Version>,
    },
    /// `key` signs Docker's apt repository.
    Docker {
        key: Option<String>,
    },
    Upstream {
        containerd: Version,
        runc: Version,
    },
}

/// What had to be asked over the network before choosing.
#[derive(Debug, Clone, Default)]
pub struct Offers {
    /// The version of the distribution's package, if its repository answered and has one.
    pub distro: Option<Version>,
    pub docker_key: Option<String>,
    /// A bundle's containerd, which stands in for [`UPSTREAM`].
    pub bundled: Option<Provision>,
}

impl Provision {
    pub fn downloads(&self, arch: Arch) -> Vec<Download> {
        match *self {
            Self::Upstream { containerd, runc } => {
                vec![containerd_download(containerd, arch), runc_download(runc, arch)]
            }
            _ => Vec::new(),
        }
    }
}

impl Runtime {
    pub fn source(&self) -> Source {
        match self.provision {
            Provision::None => Source::None,
            Provision::Distro { .. } => Source::Distro,
            Provision::Docker { .. } => Source::Docker,
            Provision::Upstream { .. } => Source::Upstream,
        }
    }

    /// The version that runs once the plan is applied, where it can be known beforehand.
    pub fn version(&self, facts: &Facts) -> Option<Version> {
        let installed = facts.containerd.as_ref().map(|containerd| containerd.version);
        match self.provision {
            Provision::Upstream { containerd, .. } => Some(containerd),
            Provision::Distro { version } => installed.max(version),
            Provision::None | Provision::Docker { .. } => installed,
        }
    }

    /// Takes the location of containerd's data from the settings that are in force now.
    #[must_use]
    pub fn with_storage_of(self, facts: &Facts) -> Self {
        let [root, state, snapshotter] = storage(facts);
        Self { root, state, snapshotter, ..self }
    }
}

/// The root directory, state directory and snapshotter that the machine's settings name.
pub fn storage(facts: &Facts) -> [Option<String>; 3] {
    let main = facts.containerd_config.clone();
    let main = main.map(|text| (paths::CONTAINERD_CONFIG.to_owned(), text));
    let files = main.iter().chain(&facts.containerd_imports);
    let layers = files.filter_map(|file| Layer::parse(file).ok()).collect();
    inherited::storage(layers, facts.containerd.as_ref().map(|containerd| containerd.version))
}

/// Whether the containerd project recommends this version for this Kubernetes.
pub fn suits(containerd: Version, kubernetes: Minor) -> bool {
    // The oldest good patch of each line. Every line after the last one listed is good too.
    let oldest: &[Version] = match kubernetes.1 {
        ..=31 => &[Version(1, 6, 34), Version(1, 7, 20)],
        32 => &[Version(1, 6, 36), Version(1, 7, 24), Version(2, 0, 1)],
        33 => &[Version(1, 6, 36), Version(1, 7, 24), Version(2, 0, 4)],
        34 => &[Version(1, 6, 39), Version(1, 7, 28), Version(2, 0, 6), Version(2, 1, 3)],
        35 => &[Version(1, 7, 28), Version(2, 1, 5)],
        36.. => &[Version(2, 2, 0)],
    };
    oldest.iter().any(|&first| first.minor() == containerd.minor() && containerd >= first)
        || oldest.last().is_some_and(|&last| containerd >= last)
}

/// From Linux 6.17 on, AppArmor mediates Unix sockets, and stacks the labels of processes that enter a container.
pub fn has_newer_apparmor(facts: &Facts) -> bool {
    facts.apparmor && Version::find(&facts.kernel) >= Some(Version(6, 17, 0))
}

/// There, containerd's earlier profiles deny Unix sockets to pods.
pub fn breaks_unix_sockets(containerd: Version, facts: &Facts) -> bool {
    let is_mended = match containerd.minor() {
        Minor(1, 7) => containerd >= Version(1, 7, 31),
        Minor(2, 1) => containerd >= Version(2, 1, 7),
        _ => containerd >= Version(2, 2, 2),
    };
    has_newer_apparmor(facts) && !is_mended
}

fn fits(containerd: Version, kubernetes: Minor, facts: &Facts) -> bool {
    suits(containerd, kubernetes) && !breaks_unix_sockets(containerd, facts)
}

/// Whether the choice depends on what the distribution's repository offers.
pub fn asks_distro(source: Option<Source>, facts: &Facts) -> bool {
    let open = source.is_none() && facts.containerd.is_none();
    (open || source == Some(Source::Distro)) && !facts.os.is_enterprise_linux()
}

/// The address of the key of Docker's apt repository, if the choice needs that key.
pub fn docker_key_url(source: Option<Source>, facts: &Facts) -> Option<String> {
    let needed = source == Some(Source::Docker)
        && facts.os.package_manager() == PackageManager::Apt
        && !facts.docker_repository;
    if needed { Some(format!("{}/gpg", docker_repository(&facts.os))) } else { None }
}

pub(crate) fn docker_repository(os: &Os) -> String {
    let folder = match os.distro {
        Distro::Ubuntu => "ubuntu",
        Distro::Debian => "debian",
        Distro::Rhel => "rhel",
        Distro::RhelLike | Distro::AmazonLinux => "centos",
    };
    format!("https://download.docker.com/linux/{folder}")
}

/// Refuses a source that this system does not have.
pub fn check_source(source: Option<Source>, os: &Os) -> Result<()> {
    let (name, cause, other) = match source {
        Some(Source::Distro) if os.is_enterprise_linux() => {
            ("distro", format!("{} has no containerd package", os.name), "docker")
        }
        Some(Source::Docker) if os.distro == Distro::AmazonLinux => {
            ("docker", format!("Docker publishes no packages for {}", os.name), "distro")
        }
        _ => return Ok(()),
    };
    Err(Problem::new(
        format!("cannot install containerd from the source \"{name}\""),
        cause,
        format!("Name the source \"upstream\" or \"{other}\", or leave the source out."),
    ))
}

pub fn choose(
    source: Option<Source>,
    facts: &Facts,
    kubernetes: Minor,
    offers: &Offers,
) -> Runtime {
    let good = |version| fits(version, kubernetes, facts);
    let present = facts.containerd.as_ref().filter(|found| found.has_runc && found.has_unit);
    let upstream = offers.bundled.clone().unwrap_or(UPSTREAM);
    let provision = match source {
        Some(Source::None) => Provision::None,
        Some(Source::Distro) => Provision::Distro { version: offers.distro },
        Some(Source::Docker) => Provision::Docker { key: offers.docker_key.clone() },
        Some(Source::Upstream) => upstream,
        None if present.is_some_and(|found| good(found.version)) => Provision::None,
        // With another containerd in place, the package would clash with it or be shadowed by it.
        None if facts.containerd.is_none() && offers.distro.is_some_and(good) => {
            Provision::Distro { version: offers.distro }
        }
        None => upstream,
    };
    Runtime { provision, asked: source, root: None, state: None, snapshotter: None }
        .with_storage_of(facts)
}

/// containerd for a node that moves to `kubernetes`. Only upstream's files can be rolled back, so a
/// package is never upgraded. If the choice was ours, upstream replaces a package that is too old.
pub fn upgraded(runtime: &Runtime, facts: &Facts, kubernetes: Minor, newest: Provision) -> Runtime {
    let upstream = Runtime { provision: newest, ..runtime.clone() };
    let version = runtime.version(facts);
    let moves = match runtime.provision {
        Provision::Upstream { .. } => version <= upstream.version(facts),
        _ => {
            runtime.asked.is_none()
                && !version.is_some_and(|version| fits(version, kubernetes, facts))
        }
    };
    if moves { upstream } else { runtime.clone() }
}

/// How far an upgrade may move containerd.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum UpgradeLimit {
    Any,
    SameMajor,
    None,
}

impl UpgradeLimit {
    pub fn allows(self, from: Option<Version>, to: Option<Version>) -> bool {
        match self {
            Self::Any => true,
            Self::SameMajor => from.map(|version| version.0) == to.map(|version| version.0),
            Self::None => false,
        }
    }
}

/// Refuses to put upstream's containerd and runc, unasked, in front of those that `users` run on.
pub fn check_not_shared(users: &[String], facts: &Facts, kubernetes: Minor) -> Result<()> {
    if users.is_empty() {
        return Ok(());
    }
    let need = match &facts.containerd {
        Some(found) if !suits(found.version, kubernetes) => {
            format!("containerd {} is too old for Kubernetes {kubernetes}", found.version)
        }
        Some(found) if breaks_unix_sockets(found.version, facts) => {
            format!("containerd {} is too old for this kernel's AppArmor", found.version)
        }
        Some(_) => "this machine's containerd lacks runc or a systemd unit".into(),
        None => "this machine has runc and no containerd".into(),
    };
    Err(Problem::new(
        "cannot choose a containerd",
        format!(
            "{need}. Upstream's containerd and runc would then also serve {}, and the system's updates would not patch them",
            users.join(", ")
        ),
        "Update the machine's containerd, or name a source in spec.containerd.source or with `install --containerd-source`: \
         \"none\" keeps the machine's own, and \"upstream\" puts ours in front of it.",
    ))
}

/// Downloads that are all but sure to be needed, and can start before the cluster has answered.
pub fn likely_downloads(source: Option<Source>, facts: &Facts) -> Vec<Download> {
    let has_fresh_package = matches!(facts.os.distro, Distro::Ubuntu | Distro::AmazonLinux);
    let likely = source == Some(Source::Upstream)
        || (source.is_none() && facts.containerd.is_none() && !has_fresh_package);
    if likely { UPSTREAM.downloads(facts.arch) } else { Vec::new() }
}

pub(crate) fn containerd_download(version: Version, arch: Arch) -> Download {
    let url = format!(
        "https://github.com/containerd/containerd/releases/download/v{version}/\
         containerd-static-{version}-linux-{arch}.tar.gz"
    );
    let checksum_url = format!("{url}.sha256sum");
    Download { name: "containerd".into(), url, gzip_url: None, checksum_url }
}

pub(crate) fn runc_download(version: Version, arch: Arch) -> Download {
    let folder = format!("https://github.com/opencontainers/runc/releases/download/v{version}");
    Download {
        name: "runc".into(),
        url: format!("{folder}/runc.{arch}"),
        gzip_url: None,
        checksum_url: format!("{folder}/runc.sha256sum"),
    }
}
