//! The flags of the commands that run on a workstation.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args};

use super::flags::{ClusterFlags, ConfigSource, NodeFlags, OutputFlags, Ssh, limit};
use super::node::{Init, Uninstall};

const SETTINGS_HELP: &str = "A path, file://PATH, or - for standard input. With --cluster, --kubeconfig \
    or --context it only adds settings [default: this node's own, else none with the current kubeconfig]";

/// The cluster that new nodes are to join, for which the command then makes their credentials.
#[derive(Args)]
#[command(group(ArgGroup::new("issuing").multiple(true).args(["cluster", "kubeconfig", "context"])
    .conflicts_with_all(["endpoint", "token", "ca_hashes"])))]
#[command(group(ArgGroup::new("account").multiple(true).args(["profile", "aws_region"]).requires("cluster")))]
pub struct JoinFlags {
    #[command(flatten)]
    pub cluster: ClusterFlags,

    /// For a first join: 1.34 for its newest patch, or 1.34.3 [default: the cluster's version]
    #[arg(long, value_name = "VERSION")]
    pub kubernetes_version: Option<String>,
}

#[derive(Args)]
#[command(mut_arg("config_source", |argument| argument.help(SETTINGS_HELP)))]
#[command(group(ArgGroup::new("where").required(true).multiple(true).args(["hosts", "hosts_file"])))]
pub struct Add {
    #[command(flatten)]
    pub ssh: Ssh,

    #[command(flatten)]
    pub join: JoinFlags,

    /// A static nodegraft to send, one for each architecture [default: this one, one beside it, or
    /// the one that setup has stored]
    #[arg(long = "binary", value_name = "FILE")]
    pub binaries: Vec<PathBuf>,

    /// How many machines at a time
    #[arg(long, value_name = "N", default_value = "16")]
    pub parallel: NonZeroUsize,

    #[command(flatten)]
    pub init: Init,
}

#[derive(Args)]
#[command(group(ArgGroup::new("which").required(true).multiple(true).args(["node", "hosts", "hosts_file"])))]
pub struct Remove {
    /// The Node of a machine that is dead or stolen
    #[arg(long, value_name = "NAME",
        conflicts_with_all = ["machines", "drain", "timeout", "names", "force", "dry_run", "output_format"])]
    pub node: Option<String>,

    #[command(flatten)]
    pub cluster: ClusterFlags,

    /// The same as --aws-region [default: the one that the Node names]
    #[arg(long, conflicts_with = "aws_region")]
    pub region: Option<String>,

    #[command(flatten)]
    pub ssh: Ssh,

    /// As for add; sent only to a machine whose join failed before it had nodegraft
    #[arg(long = "binary", value_name = "FILE", requires = "machines")]
    pub binaries: Vec<PathBuf>,

    #[command(flatten)]
    pub uninstall: Uninstall,
}

#[derive(Args)]
#[command(mut_arg("config_source", |argument| argument.help(SETTINGS_HELP)))]
pub struct CloudInit {
    #[command(flatten)]
    pub source: ConfigSource,

    #[command(flatten)]
    pub join: JoinFlags,

    /// How many machines may join with the new activation [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1000))]
    pub count: Option<u16>,

    /// How long the new activation or bootstrap token lasts [default: 24h]
    #[arg(long, value_name = "DURATION", value_parser = limit)]
    pub expires: Option<Duration>,

    /// Where the machine downloads nodegraft [default: with --cluster, what setup has stored]
    #[arg(long, required_unless_present = "cluster")]
    pub url: Option<String>,

    /// The SHA-256 of that file [default: that of this binary]
    #[arg(long, value_name = "HEX", requires = "url")]
    pub sha256: Option<String>,

    /// Which of the stored builds the machines get [default: that for this machine; on a Mac, amd64]
    #[arg(long, value_parser = ["amd64", "arm64"], conflicts_with = "url")]
    pub arch: Option<String>,

    #[command(flatten)]
    pub node: NodeFlags,
}

#[derive(Args)]
pub struct Bundle {
    /// The Kubernetes version: 1.34 for its newest patch, or 1.34.3
    #[arg(id = "kubernetes", value_name = "VERSION")]
    pub version: String,

    /// The nodes' architecture [default: this machine's, but amd64 on macOS]
    #[arg(long, value_parser = ["amd64", "arm64"])]
    pub arch: Option<String>,

    /// The file to write
    #[arg(short, long, value_name = "FILE")]
    pub output: PathBuf,

    /// The AWS region, which picks the manifest of releases
    #[arg(short, long, default_value = "us-west-2")]
    pub region: String,

    /// Another manifest of releases
    #[arg(long, value_name = "URL", conflicts_with = "region")]
    pub manifest: Option<String>,

    /// The pause image, from a registry that needs no credentials
    #[arg(long, value_name = "IMAGE", default_value = model::bundle::PAUSE_IMAGE)]
    pub pause_image: String,

    /// The static nodegraft to pack [default: this one, or one beside it]
    #[arg(long, value_name = "FILE")]
    pub binary: Option<PathBuf>,

    /// Leave out iptables and the other packages of this machine's distribution
    #[arg(long)]
    pub no_packages: bool,
}

#[derive(Args)]
pub struct SyncArtifacts {
    /// The Kubernetes version: 1.34 for its newest patch, or 1.34.3
    #[arg(id = "kubernetes", value_name = "VERSION")]
    pub version: String,

    /// The nodes' architecture [default: this machine's, but amd64 on macOS]
    #[arg(short, long, value_parser = ["amd64", "arm64"])]
    pub arch: Option<String>,

    /// The AWS region of the bucket and the cluster
    #[arg(short, long, default_value = "us-west-2")]
    pub region: String,

    /// The bucket, which must exist
    #[arg(long, value_name = "NAME")]
    pub s3_bucket: String,

    /// The folder in it
    #[arg(long, value_name = "PREFIX")]
    pub s3_prefix: String,

    /// Let anyone read the files, by their ACL
    #[arg(long)]
    pub public_read: bool,

    /// The AWS profile [default: keys in the environment, else $AWS_PROFILE]
    #[arg(long, value_name = "NAME")]
    pub profile: Option<String>,

    /// Another manifest to copy from: an https:// URL, file://PATH or a path
    #[arg(short, long = "manifest-override", value_name = "MANIFEST")]
    pub manifest: Option<String>,

    /// How long it all may take
    #[arg(short, long, value_name = "DURATION", default_value = "30m", value_parser = limit)]
    pub timeout: Duration,
}

#[derive(Args)]
pub struct Nodes {
    /// Show this Node's findings and its peers' paths; a host name will do
    #[arg(value_name = "NAME", conflicts_with = "selector")]
    pub name: Option<String>,

    /// Only the Nodes that have these labels
    #[arg(short = 'l', long, value_name = "LABELS")]
    pub selector: Option<String>,

    #[command(flatten)]
    pub cluster: ClusterFlags,

    #[command(flatten)]
    pub printing: OutputFlags,
}
