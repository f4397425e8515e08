//! The flags of `setup`.

use std::path::PathBuf;

use clap::{ArgGroup, Args};
use fleet::setup::SetupFlags;
use fleet::ssh::{SshOptions, Target};
use ipnet::Ipv4Net;

use super::flags::{ClusterFlags, hub_address};

const CONSENT: &str = "What widens access or cannot be undone (--yes implies none of these)";
const EKS: &str = "With --cluster";
const OTHER: &str = "For any other cluster, which the kubeconfig names";

#[derive(Args)]
#[command(group(ArgGroup::new("target").required(true).args(["cluster", "hub_host"])))]
#[command(group(ArgGroup::new("account").multiple(true).args(["profile", "aws_region"]).conflicts_with("hub_host")))]
#[command(mut_arg("aws_region", |flag| flag.alias("region")))]
pub struct Setup {
    #[command(flatten)]
    pub cluster: ClusterFlags,

    /// Do not ask before carrying out the plan
    #[arg(short, long)]
    pub yes: bool,

    /// Show the plan, and change nothing
    #[arg(long)]
    pub dry_run: bool,

    /// Remove what setup has made
    #[arg(long, conflicts_with_all = ["Ranges", "EksFlags", "print_template", "enrolment_passthrough", "advertise"])]
    pub remove: bool,

    /// A static nodegraft for the hubs and the nodes, one for each architecture [default: this one, or one beside it]
    #[arg(long = "binary", value_name = "FILE")]
    pub binaries: Vec<PathBuf>,

    #[command(flatten)]
    pub ranges: Ranges,

    /// Let nodes enrol through the hubs, which opens the API server's port to whoever reaches those
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true,
        default_missing_value = "true", help_heading = CONSENT)]
    pub enrolment_passthrough: Option<bool>,

    #[command(flatten)]
    pub hub_host: HubHostFlags,

    /// With --dry-run, print the CloudFormation template in place of the plan
    #[arg(long, requires = "dry_run", conflicts_with = "hub_host", help_heading = EKS)]
    pub print_template: bool,

    /// Do not ask IAM's policy simulator whether you have the permissions
    #[arg(long, conflicts_with = "hub_host", help_heading = EKS)]
    pub skip_permission_check: bool,

    #[command(flatten)]
    pub eks: EksFlags,
}

#[derive(Args)]
#[group(conflicts_with = "cluster")]
pub struct HubHostFlags {
    /// Install a hub on this machine, over SSH
    #[arg(long, value_name = "[USER@]HOST[:PORT]", help_heading = OTHER)]
    hub_host: Option<String>,

    /// Where nodes dial that hub [default: the address by which ssh reaches it, and port 443]
    #[arg(long, value_name = "HOST[:PORT]", value_parser = hub_address, help_heading = OTHER)]
    pub advertise: Option<String>,

    /// The private key [default: the agent's keys, and those of ssh's config]
    #[arg(long, value_name = "FILE", help_heading = OTHER)]
    ssh_key: Option<PathBuf>,

    /// Trust and record an unknown host key without asking; a changed key is still refused
    #[arg(long, help_heading = OTHER)]
    accept_new_host_keys: bool,
}

impl HubHostFlags {
    /// `None` without `--hub-host`.
    pub fn target(&self) -> model::Result<Option<Target>> {
        let Some(host) = &self.hub_host else { return Ok(None) };
        let options = SshOptions {
            hosts: vec![host.clone()],
            key: self.ssh_key.clone(),
            accept_new_host_keys: self.accept_new_host_keys,
            ..SshOptions::default()
        };
        Ok(Target::all(&options)?.pop())
    }
}

#[derive(Args)]
pub struct Ranges {
    /// A range for the nodes' addresses; may be repeated [default: a free one]
    #[arg(long = "node-cidr", value_name = "CIDR", value_delimiter = ',', value_parser = cidr)]
    pub node_cidrs: Vec<Ipv4Net>,

    /// A range for the pods' addresses; may be repeated [default: a free one]
    #[arg(long = "pod-cidr", value_name = "CIDR", value_delimiter = ',', value_parser = cidr)]
    pub pod_cidrs: Vec<Ipv4Net>,

    /// A network that nodes reach through the hubs; may be repeated [default: the VPC's, or with --hub-host those of the cluster's machines and pods]
    #[arg(long = "gateway-network", value_name = "CIDR", value_delimiter = ',', value_parser = cidr)]
    pub gateway_networks: Vec<Ipv4Net>,
}

#[derive(Args)]
#[group(conflicts_with = "hub_host")]
#[command(next_help_heading = EKS)]
pub struct EksFlags {
    /// Start no hubs, for sites that have a route to the VPC; --node-cidr and --pod-cidr are theirs
    #[arg(long)]
    no_overlay: bool,

    /// A route table that gets routes to the nodes; may be repeated [default: each that a subnet follows]
    #[arg(long = "route-table", value_name = "ID", value_delimiter = ',', value_parser = id("rtb"))]
    route_tables: Vec<String>,

    /// A public subnet for a hub; may be given twice [default: two in different zones]
    #[arg(long = "subnet", value_name = "ID", value_delimiter = ',', value_parser = id("subnet"))]
    subnets: Vec<String>,

    /// The public addresses from which nodes may reach the hubs; may be repeated [default: 0.0.0.0/0]
    #[arg(long = "site-cidr", value_name = "CIDR", value_delimiter = ',', value_parser = cidr)]
    site_cidrs: Vec<Ipv4Net>,

    /// The hubs' instance type [default: t3.small, or t4g.small with only an arm64 binary]
    #[arg(long, value_name = "TYPE", value_parser = instance_type)]
    instance_type: Option<String>,

    /// The hubs' image, with cloud-init and curl [default: the newest Amazon Linux 2023, then pinned]
    #[arg(long, value_name = "ID", value_parser = id("ami"))]
    ami: Option<String>,

    /// Move the hubs to the newest Amazon Linux 2023
    #[arg(long, conflicts_with = "ami")]
    update_ami: bool,

    /// Replace the hubs although nothing has changed
    #[arg(long)]
    replace_hubs: bool,

    /// A security group of cloud nodes that are not in the cluster's own; may be repeated
    #[arg(long = "node-security-group", value_name = "ID", value_delimiter = ',', value_parser = id("sg"))]
    node_security_groups: Vec<String>,

    /// Do not add kube-proxy and CoreDNS where they are missing
    #[arg(long)]
    no_addons: bool,

    /// Let the nodes and their pods reach every port of the cloud nodes, and not only DNS
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true,
        default_missing_value = "true", help_heading = CONSENT)]
    open_cloud_nodes: Option<bool>,

    /// Serve the hubs' metrics, with those of the NodeGroups, to the VPC and the overlay
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true,
        default_missing_value = "true", help_heading = CONSENT)]
    hub_metrics: Option<bool>,

    /// Change the cluster's authentication mode from CONFIG_MAP to API_AND_CONFIG_MAP, for good
    #[arg(long, help_heading = CONSENT)]
    change_authentication_mode: bool,

    /// Keep the VPC CNI from masquerading what cloud pods send to the pod range; its pods restart
    #[arg(long, help_heading = CONSENT)]
    edit_aws_node: bool,

    /// Make yourself an administrator of the cluster, if you are not one
    #[arg(long, help_heading = CONSENT)]
    grant_admin: bool,
}

impl EksFlags {
    pub fn flags(self, ranges: Ranges, passthrough: Option<bool>) -> SetupFlags {
        SetupFlags {
            no_overlay: self.no_overlay,
            node_cidrs: ranges.node_cidrs,
            pod_cidrs: ranges.pod_cidrs,
            route_tables: self.route_tables,
            gateway_networks: ranges.gateway_networks,
            subnets: self.subnets,
            site_cidrs: self.site_cidrs,
            instance_type: self.instance_type,
            ami: self.ami,
            update_ami: self.update_ami,
            replace_hubs: self.replace_hubs,
            node_security_groups: self.node_security_groups,
            no_addons: self.no_addons,
            passthrough,
            hub_metrics: self.hub_metrics,
            open_cloud_nodes: self.open_cloud_nodes,
            change_authentication_mode: self.change_authentication_mode,
            edit_aws_node: self.edit_aws_node,
            grant_admin: self.grant_admin,
        }
    }
}

fn cidr(text: &str) -> Result<Ipv4Net, String> {
    let cidr: Ipv4Net =
        text.trim().parse().map_err(|_| "write an IPv4 range like 10.200.0.0/20")?;
    if cidr != cidr.trunc() {
        return Err(format!("that is an address inside a range; the range is {}", cidr.trunc()));
    }
    Ok(cidr)
}

fn id(kind: &'static str) -> impl Fn(&str) -> Result<String, String> + Clone {
    move |text| {
        let is_one = model::names::is_ec2_id(kind, text.trim());
        is_one.then(|| text.trim().into()).ok_or(format!("write it like {kind}-0123456789abcdef0"))
    }
}

fn instance_type(text: &str) -> Result<String, &'static str> {
    let is_word = |word: &str| {
        !word.is_empty() && word.bytes().all(|b| matches!(b, b'a'..=b'z' | b'0'..=b'9' | b'-'))
    };
    let is_one =
        text.split_once('.').is_some_and(|(family, size)| is_word(family) && is_word(size));
    is_one.then(|| text.into()).ok_or("write it like c6i.large")
}
