//! What the service is asked on its socket, which only root can reach.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use jiff::Timestamp;
use model::{Problem, Result, paths};
use netpol::Name;
use netpol::policy::Direction;
use netpol::rules::PodId;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::sandbox::Sandbox;

#[derive(Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "lowercase")]
pub(crate) enum Request {
    Status,
    /// The answer is the address for the pod's new sandbox.
    Reserve {
        pod: PodId,
        cidr: Ipv4Net,
    },
    /// The answer comes once the pod's rules are in the kernel.
    Connect {
        pod: PodId,
        address: Ipv4Addr,
        sandbox: Sandbox,
    },
    Disconnect {
        sandbox: String,
    },
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Status {
    pub hub: HubLink,
    /// A hub has sent them, now or earlier.
    pub has_rules: bool,
    /// None have come yet or the saved ones could not be read, so every pod is closed until a hub answers.
    pub rules_are_unknown: bool,
    /// Why the kernel does not have the rules as they are.
    pub failure: Option<Problem>,
    pub pods: Vec<PodStatus>,
    /// In use on the bridge by pods that cannot be named, and which are therefore closed.
    pub unidentified_pods: Vec<Ipv4Addr>,
    pub oversized_policies: Vec<Name>,
    /// Packets, since the service has started.
    pub denied: BTreeMap<Direction, u64>,
    /// The latest comes first.
    pub denials: Vec<Denial>,
    pub default_deny: bool,
    /// The names of the class's selectors that match no security group.
    pub unmatched_selectors: Vec<String>,
    /// Why the host is more closed than it should be.
    pub host_failure: Option<Problem>,
    /// Packets that were kept from the host or from a cloud's metadata, since the service has started.
    pub refused: u64,
    /// The latest comes first.
    pub refusals: Vec<Refusal>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "lowercase")]
pub enum HubLink {
    #[default]
    Connecting,
    /// The node has another CNI and no security group.
    Unneeded,
    Following {
        address: String,
    },
    /// Every hub has been tried.
    Failed(Problem),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PodStatus {
    pub name: Name,
    pub address: Ipv4Addr,
    /// Where it is isolated. With no policies, it is closed until a hub has judged it.
    pub isolated_by: BTreeMap<Direction, Vec<Name>>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counted<F> {
    pub last_seen: Timestamp,
    pub packets: u64,
    #[serde(flatten)]
    pub flow: F,
}

pub type Denial = Counted<DeniedFlow>;
pub type Refusal = Counted<RefusedFlow>;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RefusedFlow {
    pub source: Ipv4Addr,
    pub target: RefusedTarget,
    /// Its name, or else its number.
    pub protocol: String,
    pub port: Option<u16>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RefusedTarget {
    Host,
    /// By Docker's or the owner's DNAT, to this address.
    Forwarded(Ipv4Addr),
    Metadata(Ipv4Addr),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeniedFlow {
    /// Whose policies have denied it. `None` for an address that no pod has.
    pub pod: Option<Name>,
    pub direction: Direction,
    pub source: Ipv4Addr,
    pub destination: Ipv4Addr,
    /// Its name, or else its number.
    pub protocol: String,
    pub port: Option<u16>,
}

impl DeniedFlow {
    /// Like `10.0.0.5:53/udp`.
    pub fn called(&self) -> String {
        let port = self.port.map_or_else(String::new, |port| format!(":{port}"));
        format!("{}{port}/{}", self.destination, self.protocol)
    }
}

impl Status {
    pub fn is_enforcing(&self) -> bool {
        self.has_rules && self.failure.is_none()
    }
}

pub(crate) async fn ask<T: DeserializeOwned>(request: &Request) -> Result<T> {
    let absent =
        "Only a node on the overlay has it. There, check `systemctl status nodegraft-firewall`.";
    overlay::control::ask(paths::FIREWALL_SOCKET, request, absent).await
}

pub async fn status() -> Result<Status> {
    ask(&Request::Status).await
}

#[cfg(test)]
mod tests {
    #[test]
    fn what_another_release_has_written_is_read_whole() {
        test_support::formats::assert_kept::<super::Request>("2/socket-firewall-requests.json");
        test_support::formats::assert_kept::<super::Status>("2/socket-firewall-status.json");
    }
}
