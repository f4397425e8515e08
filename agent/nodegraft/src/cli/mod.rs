//! The command line.

pub mod nodeadm;
mod workstation;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{NonEmptyStringValueParser, PossibleValuesParser};
use clap::{ArgGroup, Args, Parser, Subcommand};
use model::Secret;
use model::config::{KubeadmJoin, Overrides};
use model::drain::Deletions;
use model::runtime::Source;

pub use self::nodeadm::{Mirror, Skips};
pub use self::workstation::{Add, Bundle, CloudInit, Login, Remove, Ssh, SyncArtifacts};
use crate::output::Format;

/// Turns a Linux machine into a Kubernetes node.
#[derive(Parser)]
#[command(name = "nodegraft", version, max_term_width = 100)]
pub struct Cli {
    /// Also log each program that is run, and each retry
    #[arg(short, long, global = true)]
    pub verbose: bool,

    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Install what is missing, join the cluster and wait until the node is Ready
    #[command(alias = "join")]
    Init(Init),
    /// Install the software only, as in an image build
    Install(Install),
    /// Show the node's health and drift; exit with 1 if something is wrong
    Status(Printed),
    /// Put back what is out of place, now
    Repair(Repair),
    /// Check everything that the node depends on, and say how to fix what fails
    Debug(Debug),
    /// Drain, move to another Kubernetes version, and roll back if that is not healthy
    Upgrade(Upgrade),
    /// Leave the cluster, and undo what nodegraft did to this machine
    Uninstall(Uninstall),
    /// From a workstation, join machines over SSH
    Add(Add),
    /// From a workstation, uninstall over SSH, or retire a machine that is dead or stolen
    Remove(Remove),
    /// Print user data that joins a machine at its first boot
    CloudInit(CloudInit),
    /// Pack everything that a join would download into one file
    Bundle(Bundle),
    /// Copy a release into your own S3 bucket, and write its manifest
    SyncArtifacts(SyncArtifacts),
    /// Work with a configuration
    #[command(subcommand)]
    Config(ConfigCommand),
    /// Look at the overlay from this node
    #[command(subcommand)]
    Overlay(OverlayCommand),
    /// Run or manage the overlay's hub
    Hub {
        /// The HubConfig: a path, file://PATH, or - for standard input
        #[arg(short, long, value_name = "SOURCE", global = true, default_value = model::paths::HUB_CONFIG)]
        config_source: String,
        #[command(subcommand)]
        command: HubCommand,
    },
    /// Print the node's Kubernetes credential, as an ExecCredential
    Token,
    /// Print the node's AWS credentials, in the format of credential_process
    Credentials,
    /// Print a script that completes nodegraft's commands in a shell
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a directory (the packages' build runs this)
    #[command(hide = true)]
    ManPages { directory: PathBuf },
    /// Take back an unfinished `upgrade --agent` (nodegraft-rollback.service runs this)
    #[command(hide = true)]
    RestoreAgent,
    /// Fail if the node's identity was made on another machine (kubelet.service runs this)
    #[command(hide = true)]
    CheckClone,
    /// Watch the GPUs and offer them to kubelet (nodegraft-gpu.service runs this)
    #[command(hide = true)]
    GpuService,
    /// Answer kubelet's request for an ECR login
    #[command(hide = true)]
    ImageCredentials,
    /// Join, repair and renew credentials (nodegraft.service runs this)
    Daemon {
        /// Run one round for the service, which gives the Node on standard input
        #[arg(long, hide = true)]
        round: bool,
    },
}

#[derive(Subcommand)]
pub enum ConfigCommand {
    /// Report every mistake in a configuration, with its line and field
    Check {
        #[command(flatten)]
        source: ConfigSource,
    },
}

#[derive(Args)]
pub struct ConfigSource {
    /// A path, file://PATH, - for standard input, or imds://user-data
    /// [default: the configuration that the last init saved]
    #[arg(short, long, value_name = "SOURCE")]
    pub config_source: Option<String>,
}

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
    pub place: Place,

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
pub struct Place {
    /// Where the machine stands, for the label topology.kubernetes.io/region (not the AWS region)
    #[arg(long)]
    pub region: Option<String>,

    /// The value of the label topology.kubernetes.io/zone
    #[arg(long)]
    pub zone: Option<String>,

    /// A label for the node, or KEY- to take an earlier one away; may be repeated
    #[arg(long = "label", value_name = "KEY=VALUE")]
    pub labels: Vec<String>,

    /// A taint that the node registers with, or KEY- to take an earlier one away; may be repeated
    #[arg(long = "taint", value_name = "KEY=VALUE:EFFECT")]
    pub taints: Vec<String>,

    /// Install NVIDIA's driver and container toolkit where missing, and offer the GPUs to pods
    #[arg(long)]
    pub install_nvidia_drivers: bool,

    /// The API server of a cluster that is not EKS, as `kubeadm join` takes it
    #[arg(value_name = "HOST:PORT", requires = "token", value_parser = not_a_file)]
    pub endpoint: Option<String>,

    /// A bootstrap token. Others on the machine can see arguments; a configuration file hides it
    #[arg(long)]
    pub token: Option<String>,

    /// The hash of that cluster's authority; may be repeated
    #[arg(long = "discovery-token-ca-cert-hash", value_name = "sha256:HEX", value_delimiter = ',')]
    pub ca_hashes: Vec<String>,

    /// The node's name, with a bootstrap token [default: the host name]
    #[arg(long, value_name = "NAME")]
    pub node_name: Option<String>,
}

fn not_a_file(text: &str) -> Result<String, String> {
    let is_file = [".yaml", ".yml", ".json"].iter().any(|end| text.ends_with(end))
        || ["/", ".", "file:", "imds:"].iter().any(|start| text.starts_with(start));
    match is_file {
        true => Err(format!("this is the place of an API server. For a file, write -c {text}")),
        false => Ok(text.to_owned()),
    }
}

impl Place {
    pub fn overrides(self) -> Overrides {
        let Self { region, zone, labels, taints, endpoint, ca_hashes, node_name, .. } = self;
        let (token, install_nvidia) = (self.token.map(Secret::new), self.install_nvidia_drivers);
        let join = KubeadmJoin { endpoint, token, ca_hashes, node_name };
        Overrides { region, zone, labels, taints, install_nvidia, join, ..Overrides::default() }
    }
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

    /// Keep the service from repairing for this long
    #[arg(long, value_name = "DURATION", group = "instead", value_parser = humantime::parse_duration)]
    pub pause: Option<Duration>,

    /// End a pause
    #[arg(long, group = "instead")]
    pub resume: bool,

    #[command(flatten)]
    pub to: Printed,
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
    pub to: Printed,
}

#[derive(Args)]
#[command(group(ArgGroup::new("remote").multiple(true).args(["max_unavailable", "kubeconfig", "context"]).requires("selector")))]
pub struct Upgrade {
    /// The Kubernetes version: 1.34 for its newest patch, or 1.34.3
    #[arg(id = "kubernetes", value_name = "VERSION", required_unless_present = "agent")]
    pub version: Option<String>,

    /// Replace nodegraft itself with this program, a path or a URL
    #[arg(long, value_name = "BINARY", value_parser = NonEmptyStringValueParser::new(),
        conflicts_with_all = ["kubernetes", "config_source", "names", "timeout", "allow_downgrade", "selector", "machines", "manifest", "private_mode", "dry_run", "delete_emptydir_data", "delete_unmanaged_pods"])]
    pub agent: Option<String>,

    /// That program's SHA-256 [default: its line in the SHA256SUMS beside it]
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

    /// From a workstation, upgrade the Nodes that have these labels
    #[arg(short = 'l', long, value_name = "LABELS", value_parser = NonEmptyStringValueParser::new(),
        conflicts_with_all = ["config_source", "names", "wait_timeout", "allow_downgrade", "machines", "manifest", "private_mode"])]
    pub selector: Option<String>,

    /// How many of them at a time [default: 1]
    #[arg(long, value_name = "N")]
    pub max_unavailable: Option<NonZeroUsize>,

    #[command(flatten)]
    pub login: Login,

    #[command(flatten)]
    pub ssh: Ssh,

    #[command(flatten)]
    pub to: Printed,
}

#[derive(Args)]
pub struct DrainDeletions {
    /// Let the drain evict pods with emptyDir or ephemeral volumes, whose data is then lost
    #[arg(long)]
    pub delete_emptydir_data: bool,

    /// Let the drain evict pods that no controller would replace
    #[arg(long)]
    pub delete_unmanaged_pods: bool,
}

impl DrainDeletions {
    pub fn allowed(&self) -> Deletions {
        Deletions {
            empty_dir_data: self.delete_emptydir_data,
            unmanaged_pods: self.delete_unmanaged_pods,
        }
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
    pub to: Printed,
}

/// A longer one could not be added to the time of day.
fn limit(text: &str) -> Result<Duration, humantime::DurationError> {
    humantime::parse_duration(text).map(|limit| limit.min(Duration::from_secs(1 << 32)))
}

#[derive(Args)]
pub struct Printed {
    /// How to print the result
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    pub output_format: Format,
}

#[derive(Subcommand)]
pub enum OverlayCommand {
    /// List the peers, with the path to each and the reason for it
    Status(Printed),
    /// Probe one peer now
    Ping {
        /// Its name or overlay address
        peer: String,
        #[command(flatten)]
        to: Printed,
    },
    /// Find out what this machine's network allows
    Netcheck(Printed),
    /// Make the interface, routes and rules (nodegraft-overlay.service runs this)
    #[command(hide = true)]
    Prepare,
    /// Carry the overlay's traffic (nodegraft-overlay.service runs this)
    #[command(hide = true)]
    Run,
}

#[derive(Subcommand)]
pub enum HubCommand {
    /// Enrol nodes, relay for them, and forward between them and this network
    Run,
    /// Check the hub's login, rights, route tables, interface and ranges
    Check(Printed),
    /// Print the custom resources and RBAC rules that a hub needs
    Manifest,
    /// Show who is connected to the hub on this machine
    Status(Printed),
    /// List the enrolled nodes and hubs
    Peers(Printed),
    /// Cut a node off, and keep its name from enrolling again
    Revoke { name: String },
    /// Let a revoked name enrol again
    Allow { name: String },
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    /// A line for each way to name a command, and for each argument.
    fn surface(command: &clap::Command, above: &str, lines: &mut Vec<String>) {
        let name = format!("{above}{}", command.get_name());
        lines.push(name.clone());
        lines.extend(command.get_all_aliases().map(|alias| format!("{above}{alias}")));
        for argument in command.get_arguments() {
            let longs = argument
                .get_long()
                .into_iter()
                .chain(argument.get_all_aliases().unwrap_or_default());
            let mut words: Vec<_> = longs.map(|long| format!("--{long}")).collect();
            words.extend(argument.get_short().map(|short| format!("-{short}")));
            words.extend(argument.get_action().takes_values().then(|| "VALUE".into()));
            words.extend(argument.is_required_set().then(|| "required".into()));
            words.extend(
                argument.get_default_values().iter().map(|one| format!("={}", one.display())),
            );
            lines.push(format!("{name} {}", words.join(" ")));
        }
        command.get_subcommands().for_each(|inner| surface(inner, &format!("{name} "), lines));
    }

    /// Scripts rely on these. A change may add to them, and take nothing away.
    #[test]
    fn commands_and_flags() {
        let mut lines = Vec::new();
        surface(&super::Cli::command(), "", &mut lines);
        insta::assert_snapshot!(lines.join("\n"));
    }
}
