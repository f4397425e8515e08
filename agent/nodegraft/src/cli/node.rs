//! The flags of the commands that run on a node.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{NonEmptyStringValueParser, PossibleValuesParser};
use clap::{ArgGroup, Args};
use model::runtime::Source;

use super::flags::{
    ConfigSource, DrainDeletions, NodeFlags, OutputFlags, RolloutFlags, Ssh, limit,
};
use super::kubeadm::KubeadmFlags;
use super::nodeadm::{Mirror, Skips};
use crate::output::Format;

#[derive(Args)]
pub struct Init {
    #[command(flatten)]
    pub source: ConfigSource,

    /// Print what would change, and change nothing
    #[arg(long)]
    pub dry_run: bool,

    /// Return once kubelet has been started
    #[arg(long)]
    pub no_wait: bool,

    /// How long to wait for Ready, and for a package manager that is busy
    #[arg(long, value_name = "DURATION", default_value = "3m", value_parser = humantime::parse_duration)]
    pub wait_timeout: Duration,

    /// How to print the result
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    pub output_format: Format,

    #[command(flatten)]
    pub node: NodeFlags,

    #[command(flatten)]
    pub kubeadm: KubeadmFlags,

    /// Forget the flags and proxy variables of earlier runs
    #[arg(long)]
    pub reset_flags: bool,

    /// Replace a newer nodegraft on the machine with this one
    #[arg(long)]
    pub allow_downgrade: bool,

    /// Go on with the saved identity although the machine ID has changed
    #[arg(long, conflicts_with = "new_identity")]
    pub keep_identity: bool,

    /// Join as a new node, as a cloned machine must
    #[arg(long)]
    pub new_identity: bool,

    #[command(flatten)]
    pub skip: Skips,

    #[command(flatten)]
    pub mirror: Mirror,
}

#[derive(Args)]
pub struct Install {
    /// The Kubernetes version: 1.34 for its newest patch, or 1.34.3
    #[arg(id = "kubernetes", value_name = "VERSION")]
    pub version: String,

    /// How the node will join; with token, the software is Kubernetes' own and not AWS's
    #[arg(short = 'p', long, value_name = "PROVIDER", value_parser = ["ssm", "iam-ra", "token"])]
    pub credential_provider: Option<String>,

    /// Where containerd comes from [default: one that is there, else distro, else upstream]
    #[arg(short = 's', long, value_name = "SOURCE", value_parser = PossibleValuesParser::new(Source::NAMES))]
    pub containerd_source: Option<String>,

    /// The AWS region, which picks the manifest of releases
    #[arg(short, long, default_value = "us-west-2")]
    pub region: String,

    /// Take the software from a file that `nodegraft bundle` has made
    #[arg(long, value_name = "FILE", conflicts_with = "manifest")]
    pub bundle: Option<String>,

    #[command(flatten)]
    pub mirror: Mirror,

    /// How long the whole install may take
    #[arg(short, long, value_name = "DURATION", default_value = "20m", value_parser = humantime::parse_duration)]
    pub timeout: Duration,
}

#[derive(Args)]
pub struct Repair {
    /// Print what would change, and change nothing
    #[arg(long, group = "instead")]
    pub dry_run: bool,

    /// Keep the daemon from repairing for this long
    #[arg(long, value_name = "DURATION", group = "instead", value_parser = humantime::parse_duration)]
    pub pause: Option<Duration>,

    /// End a pause
    #[arg(long, group = "instead")]
    pub resume: bool,

    #[command(flatten)]
    pub printing: OutputFlags,
}

#[derive(Args)]
pub struct Debug {
    #[command(flatten)]
    pub source: ConfigSource,

    /// Also pack logs and state, without secrets [default: nodegraft-debug-TIME.tar.gz]
    #[arg(long, value_name = "FILE")]
    pub bundle: Option<Option<PathBuf>>,

    /// Accepted for nodeadm's sake; the output has no colour
    #[arg(long)]
    pub no_color: bool,

    #[command(flatten)]
    pub printing: OutputFlags,
}

#[derive(Args)]
#[command(group(ArgGroup::new("not_through_the_cluster").multiple(true).conflicts_with_all(["selection", "remote"])
    .args(["agent", "config_source", "names", "wait_timeout", "allow_downgrade", "hosts", "hosts_file", "manifest", "private_mode"])))]
pub struct Upgrade {
    /// The Kubernetes version: 1.34 for its newest patch, or 1.34.3
    #[arg(id = "kubernetes", value_name = "VERSION", required_unless_present_any = ["agent", "cancel"])]
    pub version: Option<String>,

    /// Replace nodegraft itself with this binary, a path or a URL; with --host, a path is one here
    #[arg(long, value_name = "BINARY", value_parser = NonEmptyStringValueParser::new(),
        conflicts_with_all = ["kubernetes", "config_source", "names", "timeout", "allow_downgrade", "manifest", "private_mode", "dry_run", "cancel", "delete_emptydir_data", "delete_unmanaged_pods"])]
    pub agent: Option<String>,

    /// That binary's SHA-256 [default: its line in the SHA256SUMS beside it]
    #[arg(long, value_name = "HEX", requires = "agent", conflicts_with = "kubernetes")]
    pub sha256: Option<String>,

    #[command(flatten)]
    pub source: ConfigSource,

    #[command(flatten)]
    pub skip: Skips,

    #[command(flatten)]
    pub mirror: Mirror,

    #[command(flatten)]
    pub deletions: DrainDeletions,

    /// Print what would change and which pods would be evicted, and change nothing
    #[arg(long)]
    pub dry_run: bool,

    /// How long each node's downloads and drain may take
    #[arg(short, long, value_name = "DURATION", default_value = "20m", value_parser = limit)]
    pub timeout: Duration,

    /// How long the new version has to become Ready
    #[arg(long, value_name = "DURATION", default_value = "3m", value_parser = limit)]
    pub wait_timeout: Duration,

    /// Allow an earlier minor version
    #[arg(long)]
    pub allow_downgrade: bool,

    #[command(flatten)]
    pub rollout: RolloutFlags,

    #[command(flatten)]
    pub ssh: Ssh,

    #[command(flatten)]
    pub printing: OutputFlags,
}

impl Upgrade {
    /// It is for other machines, and so a workstation's command.
    pub fn is_remote(&self) -> bool {
        self.rollout.selection().is_some() || self.ssh.is_used()
    }
}

#[derive(Args)]
pub struct Reboot {
    /// Only if a newer kernel, the system's own flag or a GPU driver calls for it
    #[arg(long)]
    pub if_needed: bool,

    #[command(flatten)]
    pub deletions: DrainDeletions,

    /// Print which pods would be evicted, and change nothing
    #[arg(long)]
    pub dry_run: bool,

    /// How long each node's drain may take
    #[arg(short, long, value_name = "DURATION", default_value = "20m", value_parser = limit)]
    pub timeout: Duration,

    /// How long the node has to become Ready after the boot
    #[arg(long, value_name = "DURATION", default_value = "3m", value_parser = limit, conflicts_with_all = ["selection", "remote"])]
    pub wait_timeout: Duration,

    #[command(flatten)]
    pub rollout: RolloutFlags,

    #[command(flatten)]
    pub printing: OutputFlags,
}

impl Reboot {
    /// It is for other machines, and so a workstation's command.
    pub fn is_remote(&self) -> bool {
        self.rollout.selection().is_some()
    }
}

#[derive(Args)]
#[command(group(ArgGroup::new("deleting").multiple(true).args(["delete_emptydir_data", "delete_unmanaged_pods"]).requires("drain")))]
pub struct Uninstall {
    /// Cordon the node and evict its pods first
    #[arg(long)]
    pub drain: bool,

    #[command(flatten)]
    pub deletions: DrainDeletions,

    /// How long the drain may take
    #[arg(short, long, value_name = "DURATION", default_value = "20m", value_parser = limit)]
    pub timeout: Duration,

    #[command(flatten)]
    pub skip: Skips,

    /// Also remove CNI state, pods' logs and the images of a containerd that nodegraft brought
    #[arg(short, long)]
    pub force: bool,

    /// Print what would change, and change nothing
    #[arg(long)]
    pub dry_run: bool,

    #[command(flatten)]
    pub printing: OutputFlags,
}
