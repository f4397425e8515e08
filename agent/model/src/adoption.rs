//! What nodeadm has put on a machine, and how that becomes nodegraft's.

use serde::Deserialize;

use crate::config::Config;
use crate::facts::Facts;
use crate::resource::{Id, Kind};
use crate::runtime::{self, Offers, Runtime, Source};
use crate::skips::Skip;
use crate::{Minor, Problem, Result, paths};

/// nodeadm's list of what it has installed.
pub const TRACKER: &str = "/opt/nodeadm/tracker";
/// The component of the ledger's entries that were taken over. No plan desires or removes them.
pub const COMPONENT: &str = "nodeadm";
/// nodeadm's copy of `spec.containerd.config`.
pub const FRAGMENT: &str = "/etc/containerd/config.d/00-nodeadm.toml";
/// It writes the credentials file, which is now nodegraft's job.
pub const HELPER_UNIT: &str = "aws_signing_helper_update.service";

const SETTINGS: [&str; 10] = [
    TRACKER,
    paths::KUBELET_CONFIG,
    paths::CLUSTER_CA,
    "/etc/kubernetes/kubelet/config.json.d/00-nodeadm.conf",
    paths::KUBELET_ENVIRONMENT,
    "/etc/eks/image-credential-provider/config.json",
    "/etc/modules-load.d/containerd.conf",
    "/etc/sysctl.d/99-nodeadm.conf",
    "/etc/systemd/system/kubelet.service",
    "/var/lib/kubelet/kubeconfig",
];

/// An uninstall removes each only if it is empty by then.
pub const DIRECTORIES: [&str; 16] = [
    "/eks-hybrid",
    "/etc/aws",
    "/etc/aws/hybrid",
    "/etc/eks",
    "/etc/eks/image-credential-provider",
    "/etc/eks/kubelet",
    "/etc/kubernetes",
    "/etc/kubernetes/kubelet",
    "/etc/kubernetes/kubelet/config.json.d",
    "/etc/kubernetes/pki",
    "/opt/cni",
    "/opt/cni/bin",
    "/opt/cni/plugins",
    "/opt/nodeadm",
    "/opt/ssm",
    paths::KUBELET_DIR,
];

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Tracker {
    containerd: String,
    pub cni_plugins: bool,
    iam_authenticator: bool,
    iam_roles_anywhere: bool,
    image_credential_provider: bool,
    kubectl: bool,
    kubelet: bool,
    pub ssm: bool,
}

impl Tracker {
    pub fn parse(text: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct File {
            artifacts: Tracker,
        }
        serde_yaml::from_slice(text).map(|file: File| file.artifacts).map_err(|error| {
            Problem::new(
                format!("cannot read {TRACKER}, which lists what nodeadm has installed"),
                error.to_string(),
                "Move it away. nodegraft then takes what it finds for the machine's own.",
            )
        })
    }

    fn package(&self) -> Option<(Source, &'static str)> {
        match Source::parse(&self.containerd)? {
            Source::Distro => Some((Source::Distro, "containerd")),
            Source::Docker => Some((Source::Docker, "containerd.io")),
            Source::Upstream | Source::None => None,
        }
    }

    /// The containerd that is there stays, whatever its version, because pods run on it.
    pub fn runtime(&self, facts: &Facts) -> Option<Runtime> {
        facts.containerd.as_ref().filter(|found| found.has_unit)?;
        let source = self.package().map_or(Source::None, |(source, _)| source);
        let runtime = runtime::choose(Some(source), facts, Minor(1, 0), &Offers::default());
        // nodeadm upgrades a containerd that it has installed, so a later upgrade may replace it.
        let asked = if source == Source::None { Some(source) } else { None };
        Some(Runtime { asked, ..runtime })
    }

    /// They can be downloaded again, so no copies are kept.
    pub fn binaries(&self) -> impl Iterator<Item = &'static str> {
        let all = [
            (self.kubelet, paths::KUBELET),
            (self.kubectl, "/usr/local/bin/kubectl"),
            (self.iam_authenticator, "/usr/local/bin/aws-iam-authenticator"),
            (self.iam_roles_anywhere, "/usr/local/bin/aws_signing_helper"),
            (
                self.image_credential_provider,
                "/etc/eks/image-credential-provider/ecr-credential-provider",
            ),
            (self.cni_plugins, "/opt/cni/plugins/cni-plugins.tgz"),
            (self.ssm, "/opt/ssm/ssm-setup-cli"),
        ];
        all.into_iter().filter(|(is_listed, _)| *is_listed).map(|(_, path)| path)
    }

    /// The files that nodeadm may have written for this configuration.
    pub fn settings(&self, config: &Config) -> Vec<String> {
        let mut all: Vec<String> = SETTINGS.map(Into::into).into();
        all.push(paths::unit_file(HELPER_UNIT));
        if self.iam_roles_anywhere {
            all.extend(config.aws_config_path().map(Into::into));
        }
        if supersedes_fragment(config) {
            all.push(FRAGMENT.into());
        }
        if self.package().is_some() {
            all.push(paths::CONTAINERD_CONFIG.into());
        }
        all
    }

    pub fn packages(&self) -> Option<Id> {
        self.package().map(|(_, name)| Id::new(Kind::Package, name))
    }
}

/// Whether nodeadm would rewrite [`FRAGMENT`]. If not, it would leave the file in force, and so does
/// nodegraft.
pub fn supersedes_fragment(config: &Config) -> bool {
    !config.containerd.config.is_empty() && !config.skips.contains(&Skip::Config)
}
