//! The things that a node is made of.

use std::collections::BTreeMap;
use std::fmt;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::config::Kubelet;
use crate::facts::{Facts, Firewall};
use crate::firewall::allow::PortRange;
use crate::firewall::chains::Chains;
use crate::nvidia::PackageSet;
use crate::release::Download;
use crate::state_file::RebuildableState;
pub use crate::tunnel::{Redirect, Snat, Tunnel};
use crate::{Digest, Secret};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    /// Anything at one path: text, a binary or a link.
    File,
    Directory,
    Archive,
    Packages,
    Package,
    #[serde(rename = "packaged-program")]
    PackagedBinary,
    #[serde(rename = "suite")]
    PackageSet,
    /// A kernel module that is kept from the hardware.
    #[serde(rename = "eviction")]
    ModuleBlacklist,
    Account,
    Module,
    Sysctl,
    Swap,
    SwapLines,
    /// A rule of ours in ufw or firewalld.
    FirewallRule,
    /// A port that release 0.1 has opened, in a form that the owner's rules share.
    FirewallPort,
    /// What release 0.1 has put into firewalld's zone `trusted`.
    FirewallTrust,
    /// Our chains in iptables, or the policy of `FORWARD`, which release 0.1 has opened.
    FirewallPolicy,
    /// The overlay's interface, routes and rules.
    Tunnel,
    Image,
    /// A unit's start at boot.
    Autostart,
    Unit,
    Label,
}

impl Kind {
    /// Whether all of a plan's changes of this kind are made in one step, so that none is seen alone.
    pub fn is_batched(self) -> bool {
        self == Self::Label
    }

    /// Whether the wait for a change may be given up. The initramfs would be rebuilt from the start, and
    /// the packages of a set are told from the owner's only as its install ends.
    pub fn is_resumable(self) -> bool {
        !matches!(self, Self::ModuleBlacklist | Self::PackageSet)
    }

    /// Whether even a failed try disturbs the node or takes long, and so counts toward a backoff.
    pub fn is_costly(self) -> bool {
        matches!(self, Self::Unit | Self::PackageSet | Self::ModuleBlacklist)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

const SYSTEM_PACKAGES: &str = "system";

/// Names one resource. The ledger stores it as `kind:name`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Id {
    pub kind: Kind,
    pub name: String,
}

impl Id {
    pub fn new(kind: Kind, name: impl Into<String>) -> Self {
        Self { kind, name: name.into() }
    }

    pub fn file(path: impl Into<String>) -> Self {
        Self::new(Kind::File, path)
    }

    pub fn unit(name: &str) -> Self {
        Self::new(Kind::Unit, name)
    }

    pub fn chains() -> Self {
        Self::new(Kind::FirewallPolicy, "NODEGRAFT")
    }

    /// What the node cannot run without is one resource, so that the package manager runs once.
    pub fn packages() -> Self {
        Self::new(Kind::Packages, SYSTEM_PACKAGES)
    }

    /// Whether `directory` is one, and holds this at any depth.
    pub fn is_below(&self, directory: &Self) -> bool {
        let rest = self.name.strip_prefix(&directory.name);
        directory.kind == Kind::Directory && rest.is_some_and(|rest| rest.starts_with('/'))
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.name)
    }
}

impl From<Id> for String {
    fn from(id: Id) -> Self {
        format!("{}:{}", id.kind, id.name)
    }
}

impl TryFrom<String> for Id {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (kind, name) = text.split_once(':').ok_or("a resource without a kind")?;
        let kind = serde_json::from_value(kind.into()).map_err(|error| error.to_string())?;
        Ok(Self::new(kind, name))
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Package {
    pub name: String,
    /// The package is not needed where this binary exists, whatever brought it.
    pub unless_binary: Option<&'static str>,
    /// The files that add its repository. The package lists are refreshed after one has changed.
    pub repository_files: Vec<Id>,
    /// The packages with the same one are installed in one run, and fail together.
    pub transaction: &'static str,
    /// A configuration file that the package adopts if it finds one.
    pub conffile: Option<&'static str>,
}

impl Package {
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            unless_binary: None,
            repository_files: Vec::new(),
            transaction: SYSTEM_PACKAGES,
            conffile: None,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Spec {
    /// One that exists, and gets `mode` if it is closed to its owner or open to all.
    Directory {
        path: String,
        mode: u32,
    },
    /// The text is a [`Secret`] because some files hold one.
    File {
        path: String,
        text: Secret,
        mode: u32,
    },
    Link {
        path: String,
        target: String,
    },
    /// A copy of the nodegraft binary at `source`, or else of the running one.
    Agent {
        path: String,
        digest: Digest,
        source: Option<String>,
    },
    Binary {
        path: String,
        download: Download,
    },
    /// The files directly in `folder` of a `.tar.gz`, put into `directory`.
    Archive {
        directory: String,
        download: Download,
        folder: &'static str,
        skip: &'static [&'static str],
    },
    Packages(Vec<Package>),
    /// A repository's signing key, which stays as it was first fetched.
    Key {
        path: String,
        url: String,
    },
    PackageSet(PackageSet),
    /// A driver is out of the initramfs, and its `modules` have been asked to leave the running kernel.
    ModuleBlacklist {
        name: &'static str,
        modules: &'static [&'static str],
        /// Why, for the plan.
        reason: &'static str,
    },
    /// A binary that stays as its package has it, if a package has that path.
    PackagedBinary(&'static str),
    Account(String),
    Module(String),
    Sysctl {
        key: String,
        value: String,
    },
    SwapOff,
    SwapLinesOff {
        path: String,
    },
    /// Unless the owner has a rule for just these ports.
    OpenPort {
        firewall: Firewall,
        ports: PortRange,
    },
    Chains(Chains),
    Tunnel(Tunnel),
    Image {
        name: String,
        /// Its registry is known to ask for no credentials.
        is_public: bool,
        /// `spec.containerd.registries` says how to get it, so only containerd pulls it.
        has_registry_entry: bool,
    },
    Autostart(String),
    /// `file` is the unit file that systemd must have loaded, where it is ours.
    Running {
        unit: String,
        file: Option<String>,
    },
    Label {
        key: String,
        value: String,
    },
}

impl Spec {
    pub fn id(&self) -> Id {
        match self {
            Self::File { path, .. }
            | Self::Link { path, .. }
            | Self::Agent { path, .. }
            | Self::Key { path, .. }
            | Self::Binary { path, .. } => Id::file(path),
            Self::PackageSet(set) => Id::new(Kind::PackageSet, set.name),
            Self::ModuleBlacklist { name, .. } => Id::new(Kind::ModuleBlacklist, *name),
            Self::Archive { download, .. } => Id::new(Kind::Archive, &download.name),
            Self::Packages(packages) => Id::new(
                Kind::Packages,
                packages.first().map_or(SYSTEM_PACKAGES, |first| first.transaction),
            ),
            Self::PackagedBinary(path) => Id::new(Kind::PackagedBinary, *path),
            Self::Account(name) => Id::new(Kind::Account, name),
            Self::Module(name) => Id::new(Kind::Module, name),
            Self::Sysctl { key, .. } => Id::new(Kind::Sysctl, key),
            Self::SwapOff => Id::new(Kind::Swap, "all"),
            Self::SwapLinesOff { path } => Id::new(Kind::SwapLines, path),
            Self::OpenPort { firewall, ports } => {
                Id::new(Kind::FirewallRule, format!("{}/{ports}", firewall.name()))
            }
            Self::Directory { path, .. } => Id::new(Kind::Directory, path),
            Self::Chains(_) => Id::chains(),
            Self::Tunnel(_) => Id::new(Kind::Tunnel, crate::paths::INTERFACE),
            Self::Image { name, .. } => Id::new(Kind::Image, name),
            Self::Autostart(unit) => Id::new(Kind::Autostart, unit),
            Self::Running { unit, .. } => Id::unit(unit),
            Self::Label { key, .. } => Id::new(Kind::Label, key),
        }
    }

    pub fn download(&self) -> Option<&Download> {
        match self {
            Self::Binary { download, .. } | Self::Archive { download, .. } => Some(download),
            _ => None,
        }
    }
}

/// A [`Spec`] with its position in the order of work, and with what is special about it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Resource {
    pub spec: Spec,
    pub component: &'static str,
    /// What must be in place first.
    pub needs: Vec<Id>,
    /// What must wait for this.
    pub before: Vec<Id>,
    /// The unit that reads this at its start, and so restarts when it changes.
    pub restarts: Option<&'static str>,
    /// The other units that run this binary, and so restart when it becomes another build.
    pub run_by: &'static [&'static str],
    /// Everything that is not also first waits for this.
    pub first: bool,
    /// Set where the machine is a node without this, to the feature that it would then lack.
    pub optional: Option<&'static str>,
    /// While a change of this has to wait, so does the rest of its component.
    pub holds_component: bool,
    /// For a unit, how to tell that it does its job.
    pub probe: Option<Probe>,
    /// For a unit, that the daemon runs in it and would not outlive its restart.
    pub is_daemon: bool,
    /// For a file, what must accept its text before that is put in place.
    pub validator: Option<Validator>,
    pub before_change: Vec<Hook>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Validator {
    /// The container runtime reads it as its configuration.
    RuntimeConfig,
    /// It is a `hosts.toml`, and the CA files that it names can be used.
    RegistryHosts,
}

impl Validator {
    pub fn is_installed(self, facts: &Facts) -> bool {
        match self {
            Self::RuntimeConfig => facts.containerd.is_some(),
            Self::RegistryHosts => true,
        }
    }
}

/// What is done just before a resource is changed. If it fails, so does the change.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Hook {
    /// Fails on a node that has been removed from its cluster.
    RefuseIfRetired,
    /// Removes the link to a certificate that `ca` has not signed.
    UnlinkCertificateOfOtherCa {
        link: &'static str,
        ca: String,
    },
    /// Has the pods recreated whose addresses are outside this CIDR.
    RecreatePodsOutside(Option<Ipv4Net>),
    /// Keeps the frames of bridges in general out of iptables, unless other software needs them there.
    StopFilteringBridges,
    /// kubelet does not start on a checkpoint of another CPU or memory policy than these settings have.
    RemoveCheckpointsOfOtherPolicies {
        root: std::path::PathBuf,
        kubelet: Box<Kubelet>,
    },
    SetAsideIfTorn(Vec<RebuildableState>),
    /// Gives these paths, and nothing below them, the labels of SELinux's policy.
    RestoreLabels(&'static [&'static str]),
}

/// A health check of a running service.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Probe {
    /// Its health port, wherever these settings put that, and the Node that it registers.
    Kubelet(Box<Kubelet>),
    Cri,
    OverlaySocket,
    FirewallSocket,
}

impl From<Spec> for Resource {
    fn from(spec: Spec) -> Self {
        Self {
            spec,
            component: "",
            needs: Vec::new(),
            before: Vec::new(),
            restarts: None,
            run_by: &[],
            first: false,
            optional: None,
            holds_component: false,
            probe: None,
            is_daemon: false,
            validator: None,
            before_change: Vec::new(),
        }
    }
}

impl Resource {
    pub fn file(path: impl Into<String>, text: impl Into<String>) -> Self {
        Spec::File { path: path.into(), text: Secret::new(text), mode: 0o644 }.into()
    }

    pub fn private_file(path: impl Into<String>, text: Secret) -> Self {
        Spec::File { path: path.into(), text, mode: 0o600 }.into()
    }

    pub fn id(&self) -> Id {
        self.spec.id()
    }

    #[must_use]
    pub fn needs(mut self, id: Id) -> Self {
        self.needs.push(id);
        self
    }

    #[must_use]
    pub fn before(mut self, id: Id) -> Self {
        self.before.push(id);
        self
    }

    #[must_use]
    pub fn run_by(mut self, units: &'static [&'static str]) -> Self {
        self.before.extend(units.iter().copied().map(Id::unit));
        Self { run_by: units, ..self }
    }

    #[must_use]
    pub fn probed_by(self, probe: Probe) -> Self {
        Self { probe: Some(probe), ..self }
    }

    #[must_use]
    pub fn validated_by(self, validator: Validator) -> Self {
        Self { validator: Some(validator), ..self }
    }

    #[must_use]
    pub fn before_change(mut self, hook: Hook) -> Self {
        self.before_change.push(hook);
        self
    }

    #[must_use]
    pub fn holding_component(self) -> Self {
        Self { holds_component: true, ..self }
    }

    #[must_use]
    pub fn restarts(self, unit: &'static str) -> Self {
        Self { restarts: Some(unit), ..self }
    }
}

/// What is there now.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Observed {
    Absent,
    /// For resources that are either there or not.
    Present,
    File {
        digest: Digest,
        mode: u32,
        owner: u32,
    },
    Link(String),
    Directory {
        mode: u32,
    },
    /// A device or a socket, or a file that the disk cannot read.
    Obstacle,
    /// A unit that runs but does not do its job, with the sign of that.
    Unhealthy(String),
    /// What stands at each path that the ledger lists for an archive.
    Members(BTreeMap<String, Observed>),
    Value(String),
    /// What is out of place: missing packages, swap areas in use, or lost routes.
    Outstanding(Vec<String>),
}

impl Observed {
    pub fn present_if(is_present: bool) -> Self {
        if is_present { Self::Present } else { Self::Absent }
    }
}
