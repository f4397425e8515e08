//! The flags that several commands share.

use std::num::{NonZeroU16, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use clap::{ArgGroup, Args};
use fleet::access::ClusterChoice;
use fleet::rollout::Selection;
use fleet::ssh::{SshOptions, Target};
use model::Secret;
use model::config::{KubeadmJoin, Overrides};
use model::drain::Deletions;

use crate::output::Format;

#[derive(Args)]
pub struct ConfigSource {
    /// A path, file://PATH, - for standard input, or imds://user-data
    /// [default: the configuration that the last init saved]
    #[arg(short, long, value_name = "SOURCE")]
    pub config_source: Option<String>,
}

#[derive(Args)]
pub struct NodeFlags {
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

    /// A hub of the overlay, from which the node learns the others; may be repeated
    #[arg(long = "hub", value_name = "HOST[:PORT]", value_parser = hub_address)]
    pub hubs: Vec<String>,

    /// Install NVIDIA's driver and container toolkit where missing, and offer the GPUs to pods
    #[arg(long)]
    pub install_nvidia_drivers: bool,

    /// The API server of a cluster that is not EKS, as `kubeadm join` takes it
    #[arg(value_name = "HOST:PORT", requires = "token", value_parser = not_a_file)]
    pub endpoint: Option<String>,

    /// A bootstrap token. Others on the machine can see arguments; a configuration file hides it
    #[arg(long, alias = "discovery-token")]
    pub token: Option<String>,

    /// The hash of that cluster's CA; may be repeated
    #[arg(long = "discovery-token-ca-cert-hash", value_name = "sha256:HEX", value_delimiter = ',')]
    pub ca_hashes: Vec<String>,

    /// The node's name, with a bootstrap token [default: the host name]
    #[arg(long, value_name = "NAME")]
    pub node_name: Option<String>,
}

pub fn hub_address(text: &str) -> Result<String, String> {
    model::config::hub_address(text.trim())
        .map_err(|error| format!("it {}. {}", error.cause, error.fix))
}

fn not_a_file(text: &str) -> Result<String, String> {
    let is_file = [".yaml", ".yml", ".json"].iter().any(|end| text.ends_with(end))
        || ["/", ".", "file:", "imds:"].iter().any(|start| text.starts_with(start));
    if is_file {
        return Err(format!(
            "an API server's HOST:PORT is expected here. For a file, write -c {text}"
        ));
    }
    Ok(text.to_owned())
}

impl NodeFlags {
    pub fn overrides(self) -> Overrides {
        let Self { region, zone, labels, taints, hubs, endpoint, ca_hashes, node_name, .. } = self;
        let token = self.token.map(Secret::new);
        let install_nvidia = self.install_nvidia_drivers;
        let join = KubeadmJoin { endpoint, token, ca_hashes, node_name };
        Overrides {
            region,
            zone,
            labels,
            taints,
            install_nvidia,
            hubs,
            join,
            ..Overrides::default()
        }
    }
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

/// A longer one could not be added to the time of day.
pub fn limit(text: &str) -> Result<Duration, humantime::DurationError> {
    humantime::parse_duration(text).map(|limit| limit.min(Duration::from_secs(1 << 32)))
}

#[derive(Args)]
pub struct OutputFlags {
    /// How to print the result
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    pub output_format: Format,
}

#[derive(Args)]
pub struct KubeconfigFlags {
    /// The kubeconfig [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<String>,

    /// The context in it [default: the current one]
    #[arg(long, value_name = "NAME")]
    pub context: Option<String>,
}

/// An EKS cluster by its name, or any cluster by a kubeconfig.
#[derive(Args)]
pub struct ClusterFlags {
    /// The name or ARN of an EKS cluster, which is then reached with your AWS credentials
    #[arg(long, value_name = "NAME", conflicts_with_all = ["kubeconfig", "context"])]
    pub cluster: Option<String>,

    /// The AWS profile [default: keys in the environment, else $AWS_PROFILE]
    #[arg(long, value_name = "NAME")]
    pub profile: Option<String>,

    /// The cluster's AWS region [default: the ARN's, else $AWS_REGION or the profile's]
    #[arg(long, value_name = "REGION")]
    pub aws_region: Option<String>,

    #[command(flatten)]
    pub kubeconfig: KubeconfigFlags,
}

impl ClusterFlags {
    pub fn choice(&self) -> ClusterChoice {
        ClusterChoice {
            cluster: self.cluster.clone(),
            profile: self.profile.clone(),
            region: self.aws_region.clone(),
            kubeconfig: self.kubeconfig.kubeconfig.clone(),
            context: self.kubeconfig.context.clone(),
        }
    }
}

/// The nodes to ask through the cluster.
#[derive(Args)]
#[command(group(ArgGroup::new("selection").args(["selector", "nodes"])))]
#[command(group(ArgGroup::new("remote").multiple(true).requires("selection")
    .args(["max_unavailable", "cancel", "cluster", "profile", "aws_region", "kubeconfig", "context"])))]
pub struct RolloutFlags {
    /// From a workstation, the Nodes that have these labels
    #[arg(short = 'l', long, value_name = "LABELS", value_parser = NonEmptyStringValueParser::new())]
    pub selector: Option<String>,

    /// From a workstation, the Node with this name or host name; may be repeated
    #[arg(long = "node", value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    pub nodes: Vec<String>,

    /// How many of them at a time [default: 1]
    #[arg(long, value_name = "N")]
    pub max_unavailable: Option<NonZeroUsize>,

    /// Call off the upgrade or reboot that a command has asked of them
    #[arg(long, conflicts_with = "dry_run")]
    pub cancel: bool,

    #[command(flatten)]
    pub cluster: ClusterFlags,
}

impl RolloutFlags {
    pub fn selection(&self) -> Option<Selection<'_>> {
        let named = (!self.nodes.is_empty()).then_some(Selection::Names(&self.nodes));
        self.selector.as_deref().map(Selection::Labels).or(named)
    }
}

#[derive(Args)]
#[command(group(ArgGroup::new("machines").multiple(true).args(["hosts", "hosts_file"])))]
pub struct Ssh {
    /// A machine to reach over SSH; may be repeated
    #[arg(long = "host", value_name = "[USER@]HOST[:PORT]")]
    pub hosts: Vec<String>,

    /// A file with one such machine on each line
    #[arg(long, value_name = "FILE")]
    pub hosts_file: Option<PathBuf>,

    /// Who to log in as; others than root need sudo [default: from ssh's config, else root]
    #[arg(long, value_name = "USER", requires = "machines")]
    pub ssh_username: Option<String>,

    /// The private key [default: the agent's keys, and those of ssh's config]
    #[arg(long, value_name = "FILE", requires = "machines")]
    pub ssh_key: Option<PathBuf>,

    /// [default: from ssh's config, else 22]
    #[arg(long, value_name = "PORT", requires = "machines")]
    pub ssh_port: Option<NonZeroU16>,

    /// Trust and record unknown host keys without asking; a changed key is still refused
    #[arg(long, requires = "machines")]
    pub accept_new_host_keys: bool,
}

impl Ssh {
    pub fn is_used(&self) -> bool {
        !self.hosts.is_empty() || self.hosts_file.is_some()
    }

    pub fn targets(&self) -> model::Result<Vec<Target>> {
        Target::all(&SshOptions {
            hosts: self.hosts.clone(),
            hosts_file: self.hosts_file.clone(),
            username: self.ssh_username.clone(),
            key: self.ssh_key.clone(),
            port: self.ssh_port,
            accept_new_host_keys: self.accept_new_host_keys,
        })
    }
}
