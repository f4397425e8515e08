//! The flags of the commands that run on a workstation.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args};

use super::flags::{ConfigSource, KubeconfigFlags, NodeFlags, Ssh, limit};
use super::node::{Init, Uninstall};

#[derive(Args)]
#[command(group(ArgGroup::new("where").required(true).multiple(true).args(["hosts", "hosts_file"])))]
pub struct Add {
    #[command(flatten)]
    pub ssh: Ssh,

    /// A static nodegraft to send, one for each architecture [default: this one, or one beside it]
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
#[command(group(ArgGroup::new("retiring").multiple(true).args(["kubeconfig", "context", "profile", "region"]).conflicts_with("machines")))]
pub struct Remove {
    /// The Node of a machine that is dead or stolen
    #[arg(long, value_name = "NAME",
        conflicts_with_all = ["machines", "drain", "timeout", "names", "force", "dry_run", "output_format"])]
    pub node: Option<String>,

    #[command(flatten)]
    pub cluster: KubeconfigFlags,

    /// The AWS profile [default: keys in the environment, else $AWS_PROFILE]
    #[arg(long, value_name = "NAME")]
    pub profile: Option<String>,

    /// The AWS region of its SSM instance [default: the one that the Node names]
    #[arg(long)]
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
pub struct CloudInit {
    #[command(flatten)]
    pub source: ConfigSource,

    /// Where the machine downloads nodegraft
    #[arg(long)]
    pub url: String,

    /// The SHA-256 of that file [default: that of this binary]
    #[arg(long, value_name = "HEX")]
    pub sha256: Option<String>,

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
