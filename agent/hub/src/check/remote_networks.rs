//! The check `remote-networks`: whether EKS knows the hub's subnets, and which lists it would take.

use std::iter::successors;

use ipnet::IpNet;
use model::config::{EksCluster, HubConfig};
use model::pool::Subnet;
use model::remote_networks::{self as rules, MAX_CIDRS};
use model::{Problem, Result};
use serde_json::json;

pub const NAME: &str = "remote-networks";

/// The two lists are the cluster's remote node networks and its remote pod networks. `reserved` has
/// what they may not overlap.
pub fn remote_networks(
    cluster: &EksCluster,
    [mut nodes, mut pods]: [Vec<IpNet>; 2],
    reserved: &[(IpNet, &str)],
    config: &HubConfig,
) -> Result<String> {
    let missing =
        [extend(&mut nodes, &config.node_subnets), extend(&mut pods, &config.pod_subnets)];
    let missing = Vec::from_iter(missing.iter().flatten().map(IpNet::to_string));
    if missing.is_empty() {
        return Ok("the hub's subnets lie in the cluster's remote networks".into());
    }
    let what = "the control plane cannot reach all nodes and pods";
    let mut cause = format!("the cluster's remote networks lack {}", missing.join(", "));
    if nodes.len().max(pods.len()) > MAX_CIDRS {
        cause += &format!(", and a list takes only {MAX_CIDRS}, so wider ranges must cover some");
        shorten(&mut nodes, &pods, reserved);
        shorten(&mut pods, &nodes, reserved);
    }
    if let Err(refusal) = rules::check(&nodes, &pods, reserved) {
        let cause = format!("{cause}; EKS would refuse them, since {}", refusal.cause);
        return Err(Problem::new(what, cause, format!("Change spec.subnets. {}", refusal.fix)));
    }
    let mut wanted = json!({"remoteNodeNetworks": [{"cidrs": nodes}]});
    if !pods.is_empty() {
        wanted["remotePodNetworks"] = json!([{"cidrs": pods}]);
    }
    let EksCluster { name, region } = cluster;
    let fix = format!(
        "Run `aws eks update-cluster-config --region {region} --name {name} --remote-network-config '{wanted}'`."
    );
    Err(Problem::new(what, cause, fix))
}

/// EKS allows no overlap, so what the range covers goes.
fn cover(list: &mut Vec<IpNet>, range: IpNet) {
    list.retain(|listed| !range.contains(listed));
    list.push(range);
}

/// Adds the subnets that the list lacks, and gives those.
fn extend(list: &mut Vec<IpNet>, subnets: &[Subnet]) -> Vec<IpNet> {
    let wanted = Vec::from_iter(subnets.iter().map(|subnet| subnet.cidr));
    let missing = Vec::from_iter(rules::missing(list, &wanted).into_iter().map(IpNet::V4));
    missing.iter().for_each(|&cidr| cover(list, cidr));
    missing
}

/// Joins the closest neighbours until the list is short enough, or none can be joined.
fn shorten(list: &mut Vec<IpNet>, other_list: &[IpNet], reserved: &[(IpNet, &str)]) {
    let is_free = |&range: &IpNet| {
        let mut taken = other_list.iter().chain(reserved.iter().map(|(cidr, _)| cidr));
        rules::is_allowed(range) && !taken.any(|&cidr| model::cidr::overlap(cidr, range))
    };
    let covering = |pair: &[IpNet]| {
        successors(Some(pair[0]), IpNet::supernet).find(|range| range.contains(&pair[1]))
    };
    while list.len() > MAX_CIDRS {
        list.sort();
        let ranges = list.windows(2).filter_map(covering).filter(is_free);
        let Some(narrowest) = ranges.max_by_key(IpNet::prefix_len) else { return };
        cover(list, narrowest);
    }
}
