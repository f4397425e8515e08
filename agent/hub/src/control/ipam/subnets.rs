//! Which subnets a peer may draw from.

use std::fmt;

use ipnet::Ipv4Net;
use model::config::HubConfig;
use model::pool::AllocationRequest;
use model::pool::Subnet;
use model::{Problem, Result};

use crate::control::denial::denied;

#[derive(Clone, Copy)]
pub enum SubnetUse {
    Node,
    Pod,
}

impl fmt::Display for SubnetUse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Node => "node",
            Self::Pod => "pod",
        })
    }
}

pub struct SubnetSelection {
    usage: SubnetUse,
    pub(super) subnets: Vec<Subnet>,
}

impl SubnetSelection {
    pub(super) fn contains(&self, block: &Ipv4Net) -> bool {
        self.subnets.iter().any(|subnet| subnet.cidr.contains(block))
    }

    pub(super) fn exhausted(&self) -> Problem {
        denied(
            format!("the overlay's {} subnet {} is full", self.usage, describe_all(&self.subnets)),
            "Add a subnet to the hub's configuration, or remove machines that are gone and let their quarantine end.",
        )
    }
}

/// A hub has no `request`, and takes any. The subnet of the block `kept` is always among them.
pub fn select_subnets(
    config: &HubConfig,
    usage: SubnetUse,
    request: Option<&AllocationRequest>,
    kept: Option<Ipv4Net>,
) -> Result<SubnetSelection> {
    let all = match usage {
        SubnetUse::Node => &config.node_subnets,
        SubnetUse::Pod => &config.pod_subnets,
    };
    let Some(request) = request else { return Ok(SubnetSelection { usage, subnets: all.clone() }) };
    let mut subnets = match usage {
        SubnetUse::Node => request.subnets(all, &config.pools, |pool| &pool.node_subnets),
        SubnetUse::Pod => request.subnets(all, &config.pools, |pool| &pool.pod_subnets),
    };
    if let Some(block) = kept {
        subnets.extend(all.iter().filter(|subnet| subnet.cidr.contains(&block)).cloned());
    }
    if subnets.is_empty() {
        return Err(denied(
            format!(
                "no {usage} subnet matches the node's pool ({}) and zone ({}); the candidates are {}",
                request.pool_name().unwrap_or("none"),
                request.zone.as_deref().unwrap_or("none"),
                describe_all(all)
            ),
            "Correct the NodeClass's selector or the zone, or the subnets and pools of the hub.",
        ));
    }
    Ok(SubnetSelection { usage, subnets })
}

fn describe_all(subnets: &[Subnet]) -> String {
    subnets.iter().map(describe).collect::<Vec<_>>().join(", ")
}

fn describe(Subnet { id, cidr, zone, tags, .. }: &Subnet) -> String {
    let cidr = cidr.to_string();
    let mut details = Vec::new();
    if *id != cidr {
        details.push(id.clone());
    }
    details.extend(zone.iter().map(|zone| format!("in {zone}")));
    details.extend(tags.iter().map(|(key, value)| format!("{key}={value}")));
    if details.is_empty() { cidr } else { format!("{cidr} ({})", details.join(", ")) }
}
