//! Lets a new connection skip the policies that cannot allow its port.

use std::collections::{BTreeMap, BTreeSet};

use crate::Name;
use crate::pod::Protocol;
use crate::policy::{Allow, Ports};
use crate::rules::GroupId;

/// With fewer policies than this, going through them all is as fast as a lookup.
const MIN_INDEXED: usize = 5;

#[derive(Default)]
pub struct PortIndex<'a> {
    pub by_port: BTreeMap<Protocol, BTreeMap<u16, Vec<&'a Name>>>,
    /// Those that every connection goes through.
    pub others: Vec<&'a Name>,
}

/// `None` if a rule has a range, a named port or no port.
fn single_ports(allowed: &[Allow<GroupId>]) -> Option<BTreeSet<(Protocol, u16)>> {
    let mut ports = BTreeSet::new();
    for allow in allowed {
        let Ports::Numbers(protocol, ranges) = &allow.ports else { return None };
        for range in ranges {
            if range.start() != range.end() {
                return None;
            }
            ports.insert((*protocol, *range.start()));
        }
    }
    Some(ports)
}

impl<'a> PortIndex<'a> {
    pub fn new(policies: Vec<&'a Name>, rules_of: impl Fn(&Name) -> &'a [Allow<GroupId>]) -> Self {
        if policies.len() < MIN_INDEXED {
            return Self { others: policies, ..Self::default() };
        }
        let mut index = Self::default();
        for policy in policies {
            let Some(ports) = single_ports(rules_of(policy)) else {
                index.others.push(policy);
                continue;
            };
            for (protocol, port) in ports {
                index.by_port.entry(protocol).or_default().entry(port).or_default().push(policy);
            }
        }
        index
    }
}
