//! The hub's `HubConfig`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ipnet::Ipv4Net;

use super::document::first_of_kind;
use super::overlay::{hub_address, port};
use super::reader::{Field, Notes};
use super::values::{CIDR_FIX, cidr, credential_path, name_and_region, one_of, tags};
use super::{firewall, pools};
use crate::diagnostic::{Diagnostic, FieldError};
use crate::firewall::allow::SecurityGroup;
use crate::pool::{HubPool, Subnet};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HubConfig {
    /// Without one, the hub authenticates with its IAM role if it has `eks`, and otherwise with
    /// its pod's service account.
    pub kubeconfig: Option<String>,
    pub eks: Option<EksCluster>,
    pub tcp_port: u16,
    pub udp_port: u16,
    pub advertise: Option<String>,
    pub builtin_pod_network: bool,
    pub node_subnets: Vec<Subnet>,
    pub pod_subnets: Vec<Subnet>,
    pub pools: Vec<HubPool>,
    pub security_groups: Vec<SecurityGroup>,
    pub gateway_networks: Vec<Ipv4Net>,
    pub route_tables: Vec<String>,
    /// The target of the routes. Without one, the instance's first interface.
    pub interface: Option<String>,
    pub passthrough: bool,
    pub certificate_lifetime: Duration,
    pub quarantine: Duration,
    pub metrics: Option<std::net::SocketAddr>,
}

impl HubConfig {
    pub fn cidrs(&self) -> Vec<Ipv4Net> {
        self.node_subnets.iter().chain(&self.pod_subnets).map(|subnet| subnet.cidr).collect()
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct EksCluster {
    pub name: String,
    pub region: String,
}

/// Whether the text is meant for a hub: it has no `NodeConfig`, and says so by kind or API group.
pub fn is_hub_config(bytes: &[u8]) -> bool {
    let says = |kind, key, start| {
        first_of_kind(kind, bytes, &Notes::default()).is_ok_and(|node| {
            node.get(key).and_then(|value| value.text()).is_some_and(|text| text.starts_with(start))
        })
    };
    !says("NodeConfig", "kind", "NodeConfig")
        && (says("HubConfig", "kind", "HubConfig")
            || says("HubConfig", "apiVersion", "nodegraft.io/"))
}

pub fn read_hub(bytes: &[u8]) -> Result<HubConfig, Vec<Diagnostic>> {
    let notes = Notes::default();
    let root = first_of_kind("HubConfig", bytes, &notes).map_err(|error| vec![error])?;
    let config = hub(&Field::root(&root, &notes));
    let mut errors = notes.errors.take();
    errors.sort_by_key(|error| error.line);
    if errors.is_empty() { Ok(config) } else { Err(errors) }
}

fn hub(root: &Field<'_>) -> HubConfig {
    let top = root.section(&["apiVersion", "kind", "metadata", "spec"]);
    top.get("apiVersion")
        .required("Use nodegraft.io/v1alpha1.", one_of(&["nodegraft.io/v1alpha1"]));
    top.get("kind").required("Use HubConfig.", one_of(&["HubConfig"]));
    let spec = top.get("spec").section(&[
        "cluster",
        "listen",
        "advertise",
        "podNetwork",
        "subnets",
        "pools",
        "securityGroups",
        "gateway",
        "certificateLifetime",
        "quarantine",
        "metrics",
    ]);
    let listen = spec.get("listen").section(&["tcp", "udp"]);
    let port = |key, default| listen.get(key).optional(port).unwrap_or(default);
    let builtin_pod_network =
        spec.get("podNetwork").optional(one_of(&["builtin", "external"])).as_deref()
            != Some("external");
    let (node_subnets, pod_subnets) = subnets(&spec.get("subnets"), builtin_pod_network);
    let gateway = spec.get("gateway").section(&[
        "networks",
        "routeTableIds",
        "networkInterfaceId",
        "enrolmentPassthrough",
    ]);
    let networks = gateway.get("networks").items();
    let tables = gateway.get("routeTableIds").items();
    let cluster = spec.get("cluster").section(&["kubeconfig", "name", "region"]);
    let in_aws = !tables.is_empty()
        || ["name", "region"].iter().any(|key| cluster.get(key).node().is_some());
    let eks = if in_aws { name_and_region(&cluster) } else { None };
    let mut route_tables: Vec<_> = (tables.iter())
        .filter_map(|item| item.required("Give a route table's ID.", ec2_id("rtb")))
        .collect();
    route_tables.sort();
    route_tables.dedup();
    let period = |key, least, default| {
        spec.get(key).optional(|text| duration(text, least)).unwrap_or(default)
    };
    HubConfig {
        kubeconfig: cluster.get("kubeconfig").optional(credential_path),
        eks: eks.map(|(name, region)| EksCluster { name, region }),
        tcp_port: port("tcp", 443),
        udp_port: port("udp", 3478),
        advertise: spec.get("advertise").optional(hub_address),
        builtin_pod_network,
        pools: pools::read_hub_pools(
            &spec.get("pools"),
            &[&node_subnets[..], &pod_subnets].concat(),
        ),
        security_groups: firewall::read_security_groups(&spec.get("securityGroups")),
        node_subnets,
        pod_subnets,
        gateway_networks: networks
            .iter()
            .filter_map(|item| item.required(CIDR_FIX, cidr))
            .collect(),
        route_tables,
        interface: gateway.get("networkInterfaceId").optional(ec2_id("eni")),
        passthrough: gateway.get("enrolmentPassthrough").boolean(),
        certificate_lifetime: period("certificateLifetime", Duration::from_secs(30), 365 * DAY),
        quarantine: period("quarantine", Duration::ZERO, DAY),
        metrics: super::metrics::of_hub(&spec.get("metrics")),
    }
}

const DAY: Duration = Duration::from_secs(86_400);

fn duration(text: &str, least: Duration) -> Result<Duration, FieldError> {
    match humantime::parse_duration(text) {
        Ok(length) if (least..=3650 * DAY).contains(&length) => Ok(length),
        Ok(_) => Err(FieldError::new(
            format!("{text} is out of range"),
            format!("Give from {}s to 3650d.", least.as_secs()),
        )),
        Err(_) => Err(FieldError::new(format!("{text:?} is not a duration"), "Write it like 24h.")),
    }
}

fn ec2_id(kind: &str) -> impl Fn(&str) -> Result<String, FieldError> {
    move |text| {
        if !crate::names::is_ec2_id(kind, text) {
            let fix = format!("Write it like {kind}-0123456789abcdef0.");
            return Err(FieldError::new(format!("{text:?} is not that kind of ID"), fix));
        }
        Ok(text.to_owned())
    }
}

/// The subnets so far that are apart from each other.
#[derive(Default)]
struct DisjointSubnets {
    ids: BTreeSet<String>,
    by_cidr: BTreeMap<Ipv4Net, String>,
}

impl DisjointSubnets {
    /// Fails with the ID of the subnet that is in the way.
    fn insert<'a>(&'a mut self, id: &'a str, cidr: Ipv4Net) -> Result<(), &'a str> {
        if self.ids.contains(id) {
            return Err(id);
        }
        let before_end = self.by_cidr.range(..=Ipv4Net::from(cidr.broadcast())).next_back();
        if let Some(other) = before_end.map(|(other, _)| *other)
            && other.broadcast() >= cidr.network()
        {
            return Err(&self.by_cidr[&other]);
        }
        self.ids.insert(id.to_owned());
        self.by_cidr.insert(cidr, id.to_owned());
        Ok(())
    }
}

fn subnets(field: &Field<'_>, builtin_pod_network: bool) -> (Vec<Subnet>, Vec<Subnet>) {
    let mut disjoint = DisjointSubnets::default();
    let mut nodes = Vec::new();
    let mut pods = Vec::new();
    let mut all_parsed = true;
    for item in field.items() {
        let section = item.section(&["id", "cidr", "use", "nodePrefix", "zone", "tags"]);
        let network = section.get("cidr").required(CIDR_FIX, cidr);
        let purpose = section.get("use").required("Use node or pod.", one_of(&["node", "pod"]));
        let prefix = section.get("nodePrefix").optional(|text| {
            let length = text.parse().ok().filter(|length| (8..=29).contains(length));
            length.ok_or_else(|| {
                FieldError::new("is not a prefix length from 8 to 29", "24 gives a node 253 pods.")
            })
        });
        let Some((cidr, purpose)) = network.zip(purpose) else {
            all_parsed = false;
            continue;
        };
        let block_prefix = if purpose == "node" { 32 } else { prefix.unwrap_or(24) };
        let id = section.get("id").text().map_or_else(|| cidr.to_string(), str::to_owned);
        if let Err(other) = disjoint.insert(&id, cidr) {
            item.report(FieldError::new(
                format!("overlaps or has the ID of the subnet {other:.80}"),
                "Keep subnets apart.",
            ));
        } else if !(8..=block_prefix).contains(&cidr.prefix_len()) {
            section.get("cidr").report(FieldError::new(
                format!("must be from /8 to /{block_prefix}"),
                "Resize it, or change nodePrefix.",
            ));
        }
        let list = if purpose == "node" { &mut nodes } else { &mut pods };
        list.push(Subnet {
            id,
            cidr,
            block_prefix,
            zone: section.get("zone").text().map(str::to_owned),
            tags: tags(&section.get("tags")),
        });
    }
    if all_parsed && (nodes.is_empty() || (pods.is_empty() && builtin_pod_network)) {
        let purpose = if nodes.is_empty() { "node" } else { "pod" };
        field.report_missing(FieldError::new(
            format!("has no {purpose} subnet"),
            format!("Add {{cidr: CIDR, use: {purpose}}}."),
        ));
    }
    (nodes, pods)
}
