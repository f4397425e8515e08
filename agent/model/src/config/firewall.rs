//! A node's `firewall` block, and a hub's `securityGroups`.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

use super::reader::Field;
use super::settings::HostFirewall;
use super::values::{CIDR_FIX, cidr, one_of, one_or_more, tags};
use crate::diagnostic::FieldError;
use crate::firewall::allow::{AllowRule, PortRange, SecurityGroup};

const PORTS_FIX: &str = "Write it like 22/tcp or 8000-8100/udp.";
/// The most ports and networks that one list may name. Each node's kernel goes through them in turn.
const MAX_SIZE: usize = 1000;

pub fn read(field: &Field<'_>, has_overlay: bool) -> HostFirewall {
    let section = field.section(&["allow", "podMetadata"]);
    if field.node().is_some() && !has_overlay {
        field.warn(FieldError::new("has no effect without the overlay", "It can stay."));
    }
    let allow = section.get("allow");
    let metadata = section.get("podMetadata").optional(one_of(&["allow", "deny"]));
    HostFirewall {
        allow: allow.node().map(|_| rules(&allow, "from")),
        pods_reach_metadata: metadata.as_deref() == Some("allow"),
    }
}

fn port_range(text: &str) -> Result<PortRange, FieldError> {
    text.parse().map_err(|cause| FieldError::new(cause, PORTS_FIX))
}

fn network(text: &str) -> Result<Ipv4Net, FieldError> {
    text.parse::<Ipv4Addr>().map(Ipv4Net::from).or_else(|_| cidr(text))
}

/// `peers` is the key for the far end.
fn rules(field: &Field<'_>, peers: &'static str) -> Vec<AllowRule> {
    let rule = |item: &Field<'_>| {
        let keys = ["ports", peers];
        let section = item.section(&keys);
        // A key whose value a template has left blank must not open everything.
        let stated = |key: &&str| item.node().and_then(|node| node.get(key)).is_some();
        for key in keys.into_iter().filter(stated) {
            if section.get(key).node().is_none() {
                section
                    .get(key)
                    .report(FieldError::new("has no value", "Fill it in, or remove the key."));
            }
        }
        if !keys.iter().any(stated) {
            let fix = format!("Write it like {{ports: 22/tcp, {peers}: [10.0.0.0/16]}}.");
            section.report_none_of(&keys, FieldError::new("is empty", fix));
        }
        AllowRule {
            ports: one_or_more(&section.get("ports"), PORTS_FIX, port_range),
            networks: one_or_more(&section.get(peers), CIDR_FIX, network),
        }
    };
    let rules = Vec::from_iter(field.items().iter().map(rule));
    if rules.iter().map(|rule| rule.ports.len() + rule.networks.len()).sum::<usize>() > MAX_SIZE {
        let cause = format!("names over {MAX_SIZE} ports and networks");
        field.report(FieldError::new(cause, "Use ranges and wider networks."));
    }
    rules
}

pub fn read_security_groups(field: &Field<'_>) -> Vec<SecurityGroup> {
    let mut ids = BTreeSet::new();
    let mut names = BTreeSet::new();
    let mut groups = Vec::new();
    for item in field.items() {
        let section = item.section(&["id", "name", "tags", "allow", "egress"]);
        let text = |key| section.get(key).optional(|text| Ok(text.to_owned()));
        let tags = tags(&section.get("tags"));
        let allow = rules(&section.get("allow"), "from");
        let egress = section.get("egress");
        let egress =
            if egress.node().is_some() { rules(&egress, "to") } else { vec![AllowRule::default()] };
        let id = text("id");
        let Some(name) = text("name").or(id.clone()) else {
            section.report_none_of(
                &["id", "name"],
                FieldError::new("has no name", "Give name or id."),
            );
            continue;
        };
        let id = id.unwrap_or(name.clone());
        if !(ids.insert(id.clone()) && names.insert(name.clone())) {
            item.report(FieldError::new(
                "has the ID or the name of another group",
                "Keep them apart.",
            ));
        }
        groups.push(SecurityGroup { id, name, tags, allow, egress });
    }
    groups
}
