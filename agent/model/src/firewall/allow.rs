//! Allow lists: a node's own, and the security groups of a hub.

use std::collections::BTreeMap;
use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::pool::Term;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    Tcp,
    Udp,
    Sctp,
}

impl Transport {
    pub fn parse(name: &str) -> Option<Self> {
        serde_json::from_value(name.to_ascii_lowercase().into()).ok()
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Written like `53/udp` or `30000-32767/tcp`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct PortRange {
    pub transport: Transport,
    pub first: u16,
    pub last: u16,
}

impl PortRange {
    pub const fn tcp(port: u16) -> Self {
        Self { transport: Transport::Tcp, first: port, last: port }
    }

    pub const fn udp(port: u16) -> Self {
        Self { transport: Transport::Udp, first: port, last: port }
    }

    pub fn contains(&self, other: &Self) -> bool {
        self.transport == other.transport && self.first <= other.first && other.last <= self.last
    }

    /// Without the protocol.
    pub fn numbers(&self, separator: char) -> String {
        let Self { first, last, .. } = self;
        if first == last { first.to_string() } else { format!("{first}{separator}{last}") }
    }
}

impl FromStr for PortRange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let (numbers, transport) = text.split_once('/')?;
            let (first, last) = numbers.split_once(['-', ':']).unwrap_or((numbers, numbers));
            let range = Self {
                transport: Transport::parse(transport.trim())?,
                first: first.trim().parse().ok()?,
                last: last.trim().parse().ok()?,
            };
            (1..=range.last).contains(&range.first).then_some(range)
        };
        parse().ok_or_else(|| format!("{text:?} is not a port or a range with its protocol"))
    }
}

impl fmt::Display for PortRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.numbers('-'), self.transport)
    }
}

impl From<PortRange> for String {
    fn from(range: PortRange) -> Self {
        range.to_string()
    }
}

impl TryFrom<String> for PortRange {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AllowRule {
    /// With none, every port of every protocol.
    pub ports: Vec<PortRange>,
    /// Of the far end. With none, every address.
    pub networks: Vec<Ipv4Net>,
}

impl AllowRule {
    pub fn admits(&self, peer: Ipv4Addr, port: PortRange) -> bool {
        (self.ports.is_empty() || self.ports.iter().any(|range| range.contains(&port)))
            && (self.networks.is_empty() || self.networks.iter().any(|cidr| cidr.contains(&peer)))
    }
}

/// As an item of `spec.firewall.allow`.
impl fmt::Display for AllowRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ports = Vec::from_iter(self.ports.iter().map(PortRange::to_string));
        let networks = Vec::from_iter(self.networks.iter().map(Ipv4Net::to_string));
        let mut fields = Vec::new();
        match &ports[..] {
            [] => {}
            [only] => fields.push(format!("ports: {only}")),
            _ => fields.push(format!("ports: [{}]", ports.join(", "))),
        }
        if !networks.is_empty() {
            fields.push(format!("from: [{}]", networks.join(", ")));
        }
        write!(f, "{{{}}}", fields.join(", "))
    }
}

/// A hub sends these and a node saves them, so the form may only gain fields.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SecurityGroup {
    pub id: String,
    pub name: String,
    pub tags: BTreeMap<String, String>,
    pub allow: Vec<AllowRule>,
    pub egress: Vec<AllowRule>,
}

/// Those that meet any of the terms.
pub fn selected<'a>(
    groups: &'a [SecurityGroup],
    terms: &'a [Term],
) -> impl Iterator<Item = &'a SecurityGroup> {
    groups.iter().filter(|group| {
        terms.iter().any(|term| term.matches(&group.id, Some(&group.name), &group.tags))
    })
}
